"""The table of methods, and making a network from plain values, as bundle configs do."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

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
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.settings import checked_arguments

Method = TypeVar("Method", bound=type[MultiRaterNetwork])
Conditioning = Literal["auto", "one-hot", "block", "both"]
Latent = Literal["global", "local"]
Proportion = Annotated[float, Field(ge=0, le=1)]
Sigma = Annotated[float, Field(ge=1)]
LOCAL_KINDS = ("fast", "unet")
Width = Annotated[int, Field(ge=4)]
Components = Annotated[int, Field(ge=2)]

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


@checked_arguments
def build_network(
    *,
    kind: str,
    spatial_dims: Annotated[int, Field(ge=2, le=3)],
    in_channels: PositiveInt,
    num_classes: Annotated[int, Field(ge=2)],
    num_raters: NonNegativeInt,
    width: Width,
    readings: Components,
    seed: int = 0,
    spotter: bool = False,
    conditioning: Conditioning = "auto",
    given: bool = False,
    backbone: Any = None,
    backbone_args: dict[str, Any] | None = None,
    latent: Latent = "global",
    field_rho: Proportion = 1.0,
    field_sigma: Sigma = 16.0,
    loss_weight: NonNegativeFloat | None = None,
) -> MultiRaterNetwork:
    """An untrained network. With `num_raters` of 0 it has no prompt block.

    `backbone` is the name of one of MONAI's networks, or what `train` takes as one. The other
    arguments are the `network.` and `prompts.` settings of the same names.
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
        *(kind, spatial_dims, in_channels, num_classes, num_raters, width, readings),
        *(spotter, conditioning, given, name, bound | (backbone_args or {})),
        user_backbone=backbone if is_users(name) and callable(backbone) else None,
        latent=latent,
        field_rho=field_rho,
        field_sigma=field_sigma,
        loss_weight=loss_weight,
    )
    if options.local and kind not in LOCAL_KINDS:
        raise DiffosegError(f"{kind} has no local latent.", "Set network.latent=global.")
    if loss_weight is not None and method.default_loss_weight is None:
        raise DiffosegError(f"{kind} has no loss weight.", "Leave network.loss_weight out.")
    if method is FastNetwork and options.local:
        method = LocalFastNetwork
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = method(options)
        if num_raters:
            network.add_prompts(num_raters)
    return network
