"""Typed settings, dotted overrides, and errors that name the nearest known key."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import wraps
from typing import Any, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError, validate_call

from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath

Overrides = Mapping[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Settings(BaseModel):
    """A frozen group of settings. A field that is itself `Settings` is a section."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def updated(self, overrides: Overrides | None, *, source: StrPath | None = None) -> Self:
        """A copy with `overrides` applied, given as dotted keys or as nested sections."""
        values = self.model_dump()
        known = self.flat()
        sections = {key.rpartition(".")[0] for key in known}
        given: dict[str, Any] = {}
        for key, value in _dotted(overrides or {}, sections):
            if source is not None and given.setdefault(key, value) != value:
                raise DiffosegError(f"gives {key} two values.", "Remove one.", source)
            if key not in known:
                raise DiffosegError(
                    f"{key!r} is not a setting.",
                    f"The nearest known key is {_nearest(key, list(known))!r}.",
                    source,
                )
            *parents, name = key.split(".")
            section = values
            for parent in parents:
                section = section[parent]
            section[name] = value
        try:
            return self.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"])
            key = next((k for k in known if f"{place}.".startswith(f"{k}.")), place)
            # A setting that takes several kinds of value fails once for each kind.
            parts = tuple(key.split("."))
            reasons = [e["msg"] for e in error.errors() if e["loc"][: len(parts)] == parts]
            raise DiffosegError(
                f"the setting {key} cannot be {first['input']!r}.",
                ". Or: ".join(dict.fromkeys(reasons)) + ".",
                source,
            ) from None

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Settings):
                values |= {f"{name}.{key}": inner for key, inner in value.flat().items()}
            else:
                values[name] = value
        return values


def checked_arguments(function: Function) -> Function:
    """Check and convert a function's arguments by their annotations, as settings are.

    MONAI's command line hands a bundle's parts `false` and `null` as text.
    """
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    names = list(inspect.signature(function).parameters)
    owner = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def checked(*values: Any, **named: Any) -> Any:
        for name in named.keys() - names:
            known = [name for name in names if name != "self"]
            raise DiffosegError(f"{owner} has no argument {name!r}.", suggest(name, known))
        named = {k: None if isinstance(v, str) and v == "null" else v for k, v in named.items()}
        try:
            return validated(*values, **named)
        except ValidationError as error:
            first = error.errors()[0]
            place = first["loc"][0]
            name = names[min(place, len(names) - 1)] if isinstance(place, int) else place
            missing = first["type"].startswith("missing")
            cause = f"needs {name}" if missing else f"cannot take {first['input']!r} as {name}"
            raise DiffosegError(f"{owner} {cause}.", f"{first['msg']}.") from None

    return cast(Function, checked)


def _dotted(values: Overrides, sections: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in sections and isinstance(value, Mapping):
            yield from _dotted(value, sections, f"{key}.")
        else:
            yield key, value


def _nearest(key: str, known: list[str]) -> str:
    # People often leave the section out, so the last part counts on its own too.
    by_name = {k.rpartition(".")[2]: k for k in known}
    spellings = {**by_name, **{k: k for k in known}}
    return spellings[get_close_matches(key, spellings, n=1, cutoff=0)[0]]
