"""The table of methods, and making a network from plain values, as bundle configs do."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from diffoseg.networks import own_settings
from diffoseg.networks.backbones import is_users, stored_form
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions
from diffoseg.networks.baselines.cm_pixel import ConfusionNetwork
from diffoseg.networks.baselines.d_persona import DPersona
from diffoseg.networks.baselines.phiseg import PHiSeg
from diffoseg.networks.baselines.pionono import Pionono
from diffoseg.networks.baselines.prob_unet import ProbabilisticUNet
from diffoseg.networks.baselines.ssn import StochasticSegmentationNetwork
from diffoseg.networks.baselines.unet import LevelSetUNet
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.fast.local import LocalFastNetwork
from diffoseg.networks.fast.network import FastNetwork
from diffoseg.networks.paper import PaperNetwork
from diffoseg.networks.settings import MethodSection, NetworkSettings
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.settings import AUTO, SpatialDims, checked_arguments

Method = TypeVar("Method", bound=type[MultiRaterNetwork])
_SECTIONS = {"network": "Settings", "prompts": "PromptSettings"}
# Stored bundles give these to every method.
_GIVEN_TO_ALL = (
    "width",
    "readings",
    "field_rho",
    "field_sigma",
    "conditioning",
    "spotter",
    "given",
)

METHODS: dict[str, type[MultiRaterNetwork]] = {
    "fast": FastNetwork,
    "paper": PaperNetwork,
    "unet": LevelSetUNet,
    "prob-unet": ProbabilisticUNet,
    "ssn": StochasticSegmentationNetwork,
    "phiseg": PHiSeg,
    "d-persona": DPersona,
    "pionono": Pionono,
    "cm-pixel": ConfusionNetwork,
}
_BUILT_IN = frozenset(METHODS)


def register_method(name: str) -> Callable[[Method], Method]:
    """A class decorator that makes `name` a preset, and a value of `network.kind`."""
    if name in _BUILT_IN or not (name[:1].isalnum() and name.replace("-", "_").isidentifier()):
        raise DiffosegError(
            f"a method cannot be called {name!r}.",
            f"Use letters, digits and hyphens, and none of: {', '.join(sorted(_BUILT_IN))}.",
        )

    def register(method: Method) -> Method:
        METHODS[name] = method
        return method

    return register


def is_built_in(kind: str) -> bool:
    return kind in _BUILT_IN


def method_named(kind: str) -> type[MultiRaterNetwork]:
    if kind not in METHODS:
        raise DiffosegError(
            f"{kind!r} is not a kind of network.",
            f"{suggest(kind, METHODS)} For your own, import the file that registers it.",
        )
    return METHODS[kind]


def _section(kind: str, section: str) -> type[MethodSection]:
    return own_settings.of(cast(Any, METHODS[kind]), kind, section)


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
    if kind not in METHODS:
        return (NetworkSettings if section == "network" else MethodSection).model_validate(values)
    own, values = _section(kind, section), dict(values)
    for name in values.keys() - own.model_fields.keys():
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
    options = NetworkOptions(
        *(kind, spatial_dims, in_channels, num_classes, num_raters),
        **dict[str, Any](width=16, readings=12) | _completed(kind, settings),
        backbone=name,
        backbone_args=bound | (backbone_args or {}),
        user_backbone=backbone if is_users(name) and callable(backbone) else None,
    )
    if method is FastNetwork and options.local:
        method = LocalFastNetwork
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = method(options)
        if num_raters:
            network.add_prompts(num_raters)
    return network


def _completed(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with defaults for those that are not given."""
    keys, settings = method_keys(), dict[str, Any]()
    names = dict.fromkeys(key.partition(".")[2] for key in keys)
    for name in given.keys() - names:
        raise DiffosegError(f"build_network has no argument {name!r}.", suggest(name, names))
    for section in _SECTIONS:
        values = {name: value for name, value in given.items() if f"{section}.{name}" in keys}
        try:
            checked = method_settings(kind, section, values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"build_network cannot take {first['input']!r} as {first['loc'][0]}."
            raise DiffosegError(cause, f"{first['msg']}.") from None
        for name in checked.model_extra.keys() - _GIVEN_TO_ALL:
            raise DiffosegError(f"{kind} has no setting {name}.", "Leave it out.")
        settings |= checked.own().without_data().model_dump(exclude={*NetworkSettings.model_fields})
    return settings
