"""Typed settings, dotted overrides, and errors that name the nearest known key."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

Overrides = Mapping[str, Any]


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
        for key, value in _dotted(overrides or {}, sections):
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
