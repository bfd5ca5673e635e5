"""`run`, which bundle configs name: it checks their overrides, then calls diffoseg's API.

MONAI accepts any override and ignores those that nothing reads, and its command line hands over
`false` and `null` as text.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from difflib import get_close_matches
from os import PathLike
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver
from pydantic import TypeAdapter, ValidationError

import diffoseg
from diffoseg.cli.main import BAD_INPUT
from diffoseg.utils.errors import DiffosegError, suggest

_COMMANDS = ("predict", "evaluate", "train")
_READ_BY_MONAI = {"_meta_", "_desc_", "imports", "initialize", "run", "finalize", "network_def"}
# The config key behind each argument that is a path. Other arguments are named as their keys.
_PATH_KEYS = {
    "model": "bundle_root",
    "config": "bundle_root",
    "inputs": "dataset_dir",
    "data": "dataset_dir",
    "out": "output_dir",
}


def run(command: str, **arguments: Any) -> Any:
    """Call `diffoseg.<command>(**arguments)`, unless the config holds a key that nothing reads."""
    try:
        return _checked_call(command, arguments)
    except (DiffosegError, OSError) as error:
        if not _started_by_monai():
            raise
        # MONAI would bury the message in the middle of a traceback.
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def _checked_call(command: str, arguments: dict[str, Any]) -> Any:
    if command not in _COMMANDS:
        raise DiffosegError(f"a bundle cannot run {command!r}.", suggest(command, _COMMANDS))
    function = getattr(diffoseg, command)
    typed = {name: _typed(function, name, value) for name, value in arguments.items()}
    _refuse_unread_keys({"bundle_root", *(_PATH_KEYS.get(name, name) for name in arguments)})
    return function(**typed)


def _started_by_monai() -> bool:
    started = getattr(sys.modules["__main__"], "__spec__", None)
    return started is not None and started.name == "monai.bundle.__main__"


def _running_config() -> dict[str, Any]:
    """The config with its overrides. MONAI's syntax cannot pass it, so ask the calling parser."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(parser := frame.f_locals.get("self"), ConfigParser):
            return parser.get()
        frame = frame.f_back
    return {}


def _refuse_unread_keys(known: Collection[str]) -> None:
    config = _running_config()
    # A user's own key is fine if another one refers to it.
    references = ReferenceResolver.find_refs_in_config(config, id="")
    referred = {ReferenceResolver.split_id(reference)[0] for reference in references}
    for key in config:
        if key not in {*known, *referred, *_READ_BY_MONAI}:
            raise _unknown(key, known)


def _unknown(key: str, known: Collection[str]) -> DiffosegError:
    nearest = get_close_matches(key, known, n=1, cutoff=0)[0]
    return DiffosegError(
        f"{key!r} is not a key of this bundle config.",
        f"The nearest known key is {nearest!r}. Choose from: {', '.join(sorted(known))}.",
    )


def _typed(function: Callable[..., Any], name: str, value: Any) -> Any:
    parameters = inspect.signature(function).parameters
    if name not in parameters:
        raise _unknown(name, parameters)
    default = parameters[name].default
    if default is None and value in ("null", None):
        return None
    if isinstance(default, bool):
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise DiffosegError(f"{name} is {value!r}.", "Write true or false.") from None
    if name in _PATH_KEYS and not isinstance(value, str | PathLike):
        # Turning it back into text would be a guess: 2024_01_05 arrives as 20240105.
        raise DiffosegError(
            f"MONAI read {_PATH_KEYS[name]} as {value!r}, which is not a path.",
            "Start the path with ./",
        )
    if name == "overrides" and not isinstance(value, dict):
        raise DiffosegError(f"overrides is {value!r}.", "Write it as \"{'data.task': 1}\".")
    if name == "rater" and isinstance(value, list | tuple):
        return [_rater(each) for each in value]
    return _rater(value) if name == "rater" else value


def _rater(value: Any) -> Any:
    """Raters are often called 1, 2 and 3, which arrive as numbers."""
    return str(value) if isinstance(value, int) else value
