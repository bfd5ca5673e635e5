"""A digest of a user's transform or network, by which a resume notices that it has changed."""

import inspect
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from diffoseg.data.digests import digest_of

_VALUES = (str, bytes, int, float, PurePath, np.generic, np.ndarray)
_NAMESPACES = (Namespace, SimpleNamespace)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_digest(part: Any, *, deep: bool = True) -> str:
    """Of the code and of every value that it reaches: arguments, closures, globals, attributes.

    Args:
        deep: Without it, only code and plain arguments count. The rest may rightly differ on a
            resume, as a script's own options do.
    """
    return digest_of(*_walk(part, {}, deep))


def _walk(part: Any, seen: dict[int, Any], deep: bool) -> Iterator[Any]:
    if part is None or isinstance(part, _VALUES):
        yield part
    elif isinstance(part, Tensor):
        yield part.double().numpy(force=True)
    elif isinstance(part, set | frozenset):
        yield sorted(map(code_digest, part))
    elif id(part) not in seen:
        seen[id(part)] = part  # Held, so that no other object takes its id.
        # Ours may be renamed by any release.
        is_ours = str(getattr(part, "__module__", "")).startswith("diffoseg.")
        if (inspect.isroutine(part) or isinstance(part, type)) and not is_ours:
            yield part.__name__
        for inner in _reached(part, deep):
            yield from _walk(inner, seen, deep)


def _reached(part: Any, deep: bool) -> Iterable[Any]:
    if isinstance(part, list | tuple):
        return part
    if isinstance(part, dict):
        return part.items() if deep else ()
    if isinstance(part, partial):
        return part.func, part.args, list(part.keywords.items())
    if isinstance(part, CodeType):
        return part.co_code, part.co_consts, part.co_names
    if isinstance(part, property):
        return [part.fget]
    if inspect.ismethod(part):
        return part.__func__, part.__self__
    if isinstance(part, staticmethod | classmethod):
        return [part.__func__]
    if inspect.isfunction(part):
        if not deep:
            return [part.__code__] * _is_users(part)
        closure = [cell.cell_contents for cell in part.__closure__ or ()]
        if not _is_users(part):
            return closure
        read = _named(part.__globals__, _names(part.__code__))
        return part.__code__, part.__defaults__, part.__kwdefaults__, closure, read
    if isinstance(part, type):
        own = (item for base in part.__mro__ if _is_users(base) for item in vars(base).items())
        return [(key, value) for key, value in own if callable(value) or not key.startswith("__")]
    if isinstance(part, ModuleType):
        return [part.__name__]
    kept = getattr(part, "__dict__", {}).items()
    if not kept or (deep and (_is_users(type(part)) or isinstance(part, _NAMESPACES))):
        return type(part), list(kept)
    # The other attributes of MONAI's transforms are the state of their last call.
    arguments = inspect.signature(type(part).__init__).parameters
    return type(part), [(key, value) for key, value in kept if key in arguments or callable(value)]


def _names(code: CodeType) -> list[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in nested for name in _names(each))]


def _named(space: dict[str, Any], names: list[str]) -> list[Any]:
    """The values with these names, also within modules and options, as `settings.STRENGTH`."""
    found = [space[name] for name in names if name in space]
    inner = [vars(each) for each in found if _holds_names(each)]
    found = [each for each in found if not _holds_names(each)]
    return found + [own[name] for own in inner for name in names if name in own]


def _holds_names(part: Any) -> bool:
    return isinstance(part, _NAMESPACES) or (isinstance(part, ModuleType) and _is_users(part))


def _is_users(part: Any) -> bool:
    """A library's part counts by its name and arguments alone."""
    name = part.__name__ if isinstance(part, ModuleType) else part.__module__ or ""
    if name.partition(".")[0] in ("diffoseg", *sys.stdlib_module_names):
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)
