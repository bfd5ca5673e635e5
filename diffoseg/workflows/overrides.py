"""Making sure that every override of a bundle's config takes effect, or is an error.

MONAI accepts any key and ignores those that nothing reads. Its command line hands over `false`
and `null` as text, and buries an error's message in a traceback.
"""

import gc
import sys
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from os import PathLike
from types import TracebackType
from typing import Any

from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ReferenceResolver
from pydantic import TypeAdapter, ValidationError

from diffoseg.utils.errors import BAD_INPUT, DiffosegError, unwrapped

_READ_BY_MONAI = {"_meta_", "_desc_", "imports", "initialize", "run", "finalize"}
_TRACKING: Any = DEFAULT_MLFLOW_SETTINGS["configs"]
_PATHS = ("bundle_root", "dataset_dir", "output_dir", "init")
_FLAGS = ("force", "resume", "representative")


def initialize() -> None:
    """Under `python -m monai.bundle`, report bad input as the `diffoseg` command does."""
    started = getattr(sys.modules["__main__"], "__spec__", None)
    if started is not None and started.name == "monai.bundle.__main__":
        sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    cause = unwrapped(error)
    if isinstance(cause, ModuleNotFoundError) and "Cannot locate" in str(cause):
        fix = "Give module.name, for a module that Python can import from the working folder."
        cause = DiffosegError(str(cause), fix)
    mistyped = isinstance(cause, TypeError) and "Failed to instantiate" in str(error)
    if not (mistyped or isinstance(cause, DiffosegError | OSError)):
        return sys.__excepthook__(kind, error, trace)
    print(f"Error: {cause}", file=sys.stderr)
    sys.exit(BAD_INPUT)


def typed(key: str, value: Any) -> Any:
    """The value that the user meant for one of a config's own keys."""
    if key in _FLAGS:
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise DiffosegError(f"{key} is {value!r}.", "Write true or false.") from None
    if key not in _PATHS[:3] and (value is None or (isinstance(value, str) and value == "null")):
        return None
    if key in _PATHS and not isinstance(value, str | PathLike):
        # Turning it back into text would be a guess: 2024_01_05 arrives as 20240105.
        cause = f"MONAI read {key} as {value!r}, which is not a path."
        raise DiffosegError(cause, "Give one path. Start the path with ./ if it is a number.")
    if key == "overrides" and not isinstance(value, dict):
        raise DiffosegError(f"overrides is {value!r}.", "Write it as \"{'data.task': 1}\".")
    if key == "rater" and isinstance(value, list | tuple):
        return [typed(key, each) for each in value]
    # Raters are often called 1, 2 and 3, which arrive as numbers.
    return str(value) if key == "rater" and isinstance(value, int) else value


def unknown_key(key: str, known: Collection[str]) -> DiffosegError:
    by_last_part = {name.rpartition("#")[2]: name for name in known} | {n: n for n in known}
    nearest = by_last_part[get_close_matches(key, by_last_part, n=1, cutoff=0)[0]]
    return DiffosegError(
        f"{key!r} is not a key of this bundle config.",
        f"The nearest known key is {nearest!r}. Choose from: {', '.join(sorted(known))}.",
    )


def refuse_unread_keys(engine: object, own: Mapping[str, Any]) -> None:
    """Raise if the config that made `engine` has a key that is neither read nor in `own`."""
    resolver = _resolver_of(engine)
    if resolver is None:
        return
    known = {*own, *(f"train#{key}" for key in own.get("train", ()))}
    read = {key.replace("::", "#") for key in resolver.resolved_content}
    for key in (key.replace("::", "#") for key in resolver.items):
        is_section = key.count("#") == (1 if key.startswith("train#") else 0)
        is_used = any(name == key or name.startswith(f"{key}#") for name in read)
        if key and is_section and not is_used and key not in {*known, *_READ_BY_MONAI, *_TRACKING}:
            raise unknown_key(key, known)


def _resolver_of(engine: object) -> ReferenceResolver | None:
    """A config cannot pass its own keys to a component, so ask which resolver holds this one."""
    holders = [holder for holder in gc.get_referrers(engine) if isinstance(holder, dict)]
    resolvers = (each for each in gc.get_objects() if type(each) is ReferenceResolver)
    return next((r for r in resolvers if any(r.resolved_content is h for h in holders)), None)
