"""The one exception for input that a user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from os import PathLike

# The exit status of a command that was given bad input.
BAD_INPUT = 2


class DiffosegError(ValueError):
    """Bad input. The message names the file, the cause and the fix.

    Example:
        >>> print(diffoseg.DiffosegError("is empty.", "Export it again.", "ana.nii.gz"))
        ana.nii.gz: is empty.
        Export it again.
    """

    def __init__(self, cause: str, fix: str = "", path: str | PathLike[str] | None = None) -> None:
        super().__init__(cause, fix, path)
        self.cause = cause
        self.fix = fix
        self.path = path

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path is not None else ""
        return f"{where}{self.cause}\n{self.fix}".rstrip()


def unwrapped(error: BaseException) -> BaseException:
    """What went wrong inside the RuntimeErrors in which MONAI wraps a part's error."""
    while isinstance(error, RuntimeError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def suggest(name: str, known: Iterable[str]) -> str:
    """A fix for a mistyped name: the nearest known one, then all of them."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(choices)}."


def whole_number(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise DiffosegError(f"{name} is {value!r}.", f"Give a whole number of {least} or more.")
    return int(value)
