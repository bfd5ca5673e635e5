"""Gathering errors, so that users see all of them at once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError


class Problems(DiffosegError):
    """Several errors as one."""

    def __init__(self, problems: Sequence[DiffosegError]) -> None:
        listed = "\n\n".join(str(problem) for problem in problems)
        super().__init__(f"the data has {len(problems)} problems.\n\n{listed}")
        self.problems = list(problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problems, (self.problems,)


@contextmanager
def collect(problems: list[DiffosegError]) -> Iterator[None]:
    """Add what the block raises to `problems`, and carry on after it."""
    try:
        yield
    except DiffosegError as error:
        found = error.problems if isinstance(error, Problems) else [error]
        # Copies, because a traceback would keep the failed case's pixels alive.
        problems.extend(DiffosegError(each.cause, each.fix, each.path) for each in found)


def raise_all(problems: Sequence[DiffosegError]) -> None:
    distinct = list({str(problem): problem for problem in problems}.values())
    if distinct:
        raise distinct[0] if len(distinct) == 1 else Problems(distinct)


def warn_of(warnings: Iterable[DiffosegError]) -> list[str]:
    """Log one warning for all the files that share a cause, and return the warnings."""
    paths: dict[tuple[str, str], list[object]] = {}
    for warning in warnings:
        paths.setdefault((warning.cause, warning.fix), []).append(warning.path)
    texts = [f"{some(files, 3)}: {cause} {fix}" for (cause, fix), files in paths.items()]
    for text in texts:
        log.warning(text)
    return texts


def some(names: Sequence[object], limit: int = 8) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(str(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
