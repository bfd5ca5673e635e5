"""Typed settings, dotted overrides, `auto`, and errors that name the nearest known key."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import wraps
from typing import Annotated, Any, NamedTuple, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    validate_call,
)

from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath

AUTO = "auto"

Overrides = Mapping[str, Any]
Proportion = Annotated[float, Field(ge=0, le=1)]
SpatialDims = Annotated[int, Field(ge=2, le=3)]
# (the training data's `DataSummary`, the `Config` so far) -> a value.
Rule = Callable[[Any, Any], Any]
# What a setting needs, in words, and whether a `Config` has that.
Need = tuple[str, Callable[[Any], bool]]
Function = TypeVar("Function", bound=Callable[..., Any])


class Settings(BaseModel):
    """A frozen group of settings. A field that is itself `Settings` is a section."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def updated(self, overrides: Overrides | None, *, source: StrPath | None = None) -> Self:
        """A copy with `overrides` applied, given as dotted keys or as nested sections."""
        values, known = self._stated(), self.known_keys()
        sections = {key.rpartition(".")[0] for key in known}
        given: dict[str, Any] = {}
        for key, value in _dotted(overrides or {}, sections):
            if source is not None and given.setdefault(key, value) != value:
                raise DiffosegError(f"gives {key} two values.", "Remove one.", source)
            if key not in known:
                raise DiffosegError(
                    f"{key!r} is not a setting.",
                    f"The nearest known key is {nearest_key(key, known)!r}.",
                    source,
                )
            *parents, name = key.split(".")
            section = values
            for parent in parents:
                section = section.setdefault(parent, {})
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

    def _stated(self) -> dict[str, Any]:
        """Without the defaults, because another method may have other ones."""
        fields = type(self).model_fields
        return {
            name: value._stated() if isinstance(value, Settings) else value
            for name, value in self
            if name not in fields or value != fields[name].default
        }

    def known_keys(self) -> list[str]:
        return list(self.flat())

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Settings):
                values |= {f"{name}.{key}": inner for key, inner in value.flat().items()}
            else:
                values[name] = value
        return values


class Declaration(NamedTuple):
    """What `setting` was told."""

    default: Any
    auto: Rule | None = None
    needs: Need | None = None
    only_with: str | None = None


def setting(
    default: Any,
    description: str,
    *,
    auto: Rule | None = None,
    needs: Need | None = None,
    only_with: str | None = None,
    **constraints: Any,
) -> Any:
    """Declare a setting, as the value of an annotated attribute of a method's `Settings`.

    Args:
        default: With a rule, the value where there is no data to ask: in `build_network`, and in
            a model that was stored before the setting existed. `...` stands for none.
        description: One line, for the manual.
        auto: `auto(data, config)` gives the value, unless the user does. `data` sums up the
            training cases. Rules run in the order of declaration, so `config` has the values of
            the settings above this one.
        needs: What it takes for the setting to act. Giving it without that is an error.
        only_with: For a switch whose rule says whether it can be on at all: what that takes.
        constraints: Those of pydantic's `Field`, such as `ge=1`.

    Example:
        >>> from diffoseg.networks import EncoderNetwork, setting
        >>> class Settings(EncoderNetwork.Settings):
        ...     rank: int = setting(4, "The rank.", ge=1, auto=lambda data, config: 2 * data.dims)
        >>> Settings().rank, Settings().updated({"rank": "8"}).rank
        ('auto', 8)
    """
    extra: Any = {"declared": Declaration(default, auto, needs, only_with)}
    asked = default if auto is None else AUTO
    return Field(asked, description=description, json_schema_extra=extra, **constraints)


class Section(Settings):
    """Settings that may have rules. Until its rule has run, a setting holds "auto"."""

    @classmethod
    def declaration(cls, name: str) -> Declaration:
        field: Any = cls.model_fields[name]
        return (field.json_schema_extra or {}).get("declared") or Declaration(field.default)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_auto(cls, value: Any, validate: Callable[[Any], Any], info: Any) -> Any:
        is_auto = isinstance(value, str) and value == AUTO
        return AUTO if is_auto and cls.declaration(info.field_name).auto else validate(value)

    @field_serializer("*", mode="wrap")
    def _write_auto(self, value: Any, write: Callable[[Any], Any]) -> Any:
        return value if value is AUTO else write(value)

    def without_data(self) -> Self:
        """With its default in place of each setting that still waits for its rule."""
        values = {}
        for name in type(self).model_fields:
            if getattr(self, name) == AUTO:
                values[name] = self.declaration(name).default
                if values[name] is ...:
                    raise ValueError(f"{name} has no value")
        return self.updated(values) if values else self

    def check(self, config: Any) -> None:
        """Refuse values that do not fit together. It is called once none of them is `auto`."""


def checked_arguments(function: Function) -> Function:
    """Check and convert a function's arguments by their annotations, as settings are.

    MONAI's command line hands a bundle's parts `false` and `null` as text.
    """
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    names = list(inspect.signature(function).parameters)
    takes_any = inspect.getfullargspec(function).varkw is not None
    owner = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def checked(*values: Any, **named: Any) -> Any:
        for name in () if takes_any else named.keys() - names:
            known = [name for name in names if name != "self"]
            raise DiffosegError(f"{owner} has no argument {name!r}.", suggest(name, known))
        named = {k: None if isinstance(v, str) and v == "null" else v for k, v in named.items()}
        with explained_arguments(owner, names):
            return validated(*values, **named)

    return cast(Function, checked)


@contextmanager
def explained_arguments(owner: str, names: Sequence[str] = ()) -> Iterator[None]:
    """Word pydantic's error for a call of `owner`, whose positional arguments have `names`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = first["loc"][0]
        name = names[min(place, len(names) - 1)] if isinstance(place, int) else place
        missing = first["type"].startswith("missing")
        cause = f"needs {name}" if missing else f"cannot take {first['input']!r} as {name}"
        raise DiffosegError(f"{owner} {cause}.", f"{first['msg']}.") from None


def _dotted(values: Overrides, sections: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in sections and isinstance(value, Mapping):
            yield from _dotted(value, sections, f"{key}.")
        else:
            yield key, value


def nearest_key(key: str, known: Collection[str], separator: str = ".") -> str:
    # People often leave the section out, so the last part counts on its own too.
    spellings = {k.rpartition(separator)[2]: k for k in known} | {k: k for k in known}
    return spellings[get_close_matches(key, spellings, n=1, cutoff=0)[0]]
