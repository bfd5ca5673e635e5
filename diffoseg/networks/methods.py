"""Methods by name, their settings, and making a network from plain values, as bundles do."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from diffoseg.networks.backbones import is_users, stored_form
from diffoseg.networks.base import MethodSection, MultiRaterNetwork, NetworkOptions
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.settings import AUTO, SpatialDims, checked_arguments, explained_arguments

Method = TypeVar("Method", bound=type[MultiRaterNetwork])

METHODS: dict[str, type[MultiRaterNetwork]] = {}

_SECTIONS = {"network": "Settings", "prompts": "PromptSettings"}
_SIZES = ("spatial_dims", "in_channels", "num_classes", "num_raters")
# Stored bundles give these to every method.
_GIVEN_TO_ALL = {
    "width",
    "readings",
    "field_rho",
    "field_sigma",
    "class_fields",
    "edits",
    "conditioning",
    "spotter",
    "given",
}


def register_method(name: str) -> Callable[[Method], Method]:
    """A class decorator that makes `name` a preset, and a value of `network.kind`.

    Example:
        >>> from diffoseg.networks import EncoderNetwork, build_network, register_method, setting
        >>> @register_method("mine")
        ... class Mine(EncoderNetwork):
        ...     class Settings(EncoderNetwork.Settings):
        ...         rank: int = setting(4, "The rank of the covariance", ge=1)
        >>> sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0}
        >>> build_network(kind="mine", rank=8, **sizes).options.rank
        8
    """
    if is_built_in(name) or not (name[:1].isalnum() and name.replace("-", "_").isidentifier()):
        taken = ", ".join(sorted(filter(is_built_in, METHODS)))
        raise DiffosegError(
            f"a method cannot be called {name!r}.",
            f"Use letters, digits and hyphens, and none of: {taken}.",
        )

    def register(method: Method) -> Method:
        base = EncoderNetwork if issubclass(method, EncoderNetwork) else MultiRaterNetwork
        if not issubclass(method.Settings, base.Settings):
            fix = f"Write: class Settings({base.__name__}.Settings)."
            raise DiffosegError(f"{method.__name__}.Settings lacks the usual settings.", fix)
        fields = method.Settings.model_fields | method.PromptSettings.model_fields
        for key, field in fields.items():
            if key in (*_SIZES, "seed", "user_backbone") or field.is_required():
                fix = "Give it a default, and a name that is no argument of build_network."
                raise DiffosegError(f"{method.__name__} cannot have the setting {key}.", fix)
        METHODS[name] = method
        return method

    return register


def is_built_in(kind: str) -> bool:
    return kind in METHODS and METHODS[kind].__module__.startswith(f"{__package__}.")


def method_named(kind: str) -> type[MultiRaterNetwork]:
    if kind not in METHODS:
        raise DiffosegError(
            f"{kind!r} is not a kind of network.",
            f"{suggest(kind, METHODS)} For your own, import the file that registers it.",
        )
    return METHODS[kind]


def _section(kind: str, section: str) -> type[MethodSection]:
    return getattr(METHODS.get(kind, MultiRaterNetwork), _SECTIONS[section])


def method_keys() -> dict[str, list[str]]:
    """The key of every method's every setting, with the methods that have it."""
    keys: dict[str, list[str]] = {}
    for section in _SECTIONS:
        for kind in METHODS:
            for name in _section(kind, section).model_fields:
                keys.setdefault(f"{section}.{name}", []).append(kind)
    return keys


def method_settings(kind: str, section: str, values: dict[str, Any]) -> Any:
    """A method's settings. Another method's are left out if they ask for nothing, and else kept."""
    own, values = _section(kind, section), dict(values)
    # A record can be read before the file that registers its method is imported.
    for name in values.keys() - own.model_fields.keys() if kind in METHODS else ():
        owners = [_section(each, section) for each in method_keys().get(f"{section}.{name}", ())]
        if not owners:
            raise ValueError(f"{name} is not a setting of {kind}")
        values[name] = value = getattr(owners[0].model_validate({name: values[name]}), name)
        if value == AUTO or all(value == each.declaration(name).default for each in owners):
            del values[name]
    return own.model_validate(values)


@checked_arguments
def build_network(
    *,
    kind: str,
    spatial_dims: SpatialDims,
    in_channels: PositiveInt,
    num_classes: Annotated[int, Field(ge=2)],
    num_raters: NonNegativeInt,
    seed: int = 0,
    backbone: Any = None,
    backbone_args: dict[str, Any] | None = None,
    **settings: Any,
) -> MultiRaterNetwork:
    """An untrained network. With `num_raters` of 0 it has no prompt block.

    Args:
        backbone: The name of one of MONAI's networks, or what `train` takes as one.
        settings: The method's own `network.` and `prompts.` settings, by their last names.

    Example:
        >>> from diffoseg.networks import build_network
        >>> sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 4}
        >>> build_network(kind="unet", width=8, **sizes).width
        8
    """
    method = method_named(kind)
    name, bound = (None, {}) if backbone is None else stored_form(backbone)
    if name is None and backbone_args:
        raise DiffosegError("network.backbone_args is set, but no backbone is.", "Name one.")
    if name is not None and not issubclass(method, EncoderNetwork):
        raise DiffosegError(
            f"the {kind} network has no encoder for a backbone to replace.",
            "Leave the backbone out, or choose another preset.",
        )
    settings |= {"kind": kind, "backbone": name, "backbone_args": bound | (backbone_args or {})}
    options = NetworkOptions(
        **_completed(kind, settings),
        **dict(zip(_SIZES, (spatial_dims, in_channels, num_classes, num_raters), strict=True)),
        user_backbone=backbone if is_users(name) and callable(backbone) else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = method(options)
        if num_raters:
            network.add_prompts(num_raters)
    return network


def _completed(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with defaults for those that are not given."""
    keys, own = method_keys(), {}
    names = dict.fromkeys(key.partition(".")[2] for key in keys)
    for name in given.keys() - names:
        raise DiffosegError(f"build_network has no argument {name!r}.", suggest(name, names))
    for section in _SECTIONS:
        values = {name: value for name, value in given.items() if f"{section}.{name}" in keys}
        with explained_arguments("build_network"):
            checked = method_settings(kind, section, values)
        for name in checked.model_extra.keys() - _GIVEN_TO_ALL:
            raise DiffosegError(f"{kind} has no setting {name}.", "Leave it out.")
        own[section] = checked.own().without_data()
    return {"local": own["network"].local, **dict(own["network"]), **dict(own["prompts"])}
