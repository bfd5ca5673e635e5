"""`run`, which is the whole of a config that was written with a model of format 3 or earlier."""

import inspect
from typing import Any

import diffoseg
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.workflows.overrides import initialize, typed, unknown_key

_COMMANDS = ("predict", "evaluate", "train")
# The config key behind each argument that is a path. Other arguments are named as their keys.
_KEYS = {
    "model": "bundle_root",
    "config": "bundle_root",
    "inputs": "dataset_dir",
    "data": "dataset_dir",
    "out": "output_dir",
}


def run(command: str, **arguments: Any) -> Any:
    """Call `diffoseg.<command>(**arguments)`, with values as MONAI's command line gives them."""
    initialize()
    if command not in _COMMANDS:
        raise DiffosegError(f"a bundle cannot run {command!r}.", suggest(command, _COMMANDS))
    function = getattr(diffoseg, command)
    parameters = inspect.signature(function).parameters
    for name in arguments.keys() - parameters.keys():
        raise unknown_key(name, parameters)
    return function(**{name: typed(_KEYS.get(name, name), v) for name, v in arguments.items()})
