"""Another network in place of the default encoder: one of MONAI's by name, or the user's own."""

import copy
import inspect
import json
import math
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from monai.networks import nets
from torch import Tensor, nn

from diffoseg.networks.base import NetworkOptions
from diffoseg.networks.layers import padded
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.rng import global_seed

BackboneFactory = Callable[..., nn.Module]

# Marks a stored name as one for messages only. Nothing is ever imported by it.
USER_PREFIX = "user:"

_ARGUMENTS = ("spatial_dims", "in_channels", "out_channels")
_CONTRACT = (
    "backbone(spatial_dims=, in_channels=, out_channels=) must return a module that maps "
    "(B, in_channels, *S) to one tensor (B, out_channels, *S), at the input's own size."
)
_SIZE_MULTIPLES = (8, 16, 32, 64)
# Tested examples. Any other of MONAI's networks that keeps the contract will do.
SUGGESTED = ("SegResNet", "BasicUNet", "HighResNet", "UNet", "AttentionUnet")
_PROBE_VALUES, _PROBE_TOLERANCE = 61, 1e-3
_PER_IMAGE_NORMS = (nn.GroupNorm, nn.InstanceNorm2d, nn.InstanceNorm3d)


def monai_backbones() -> dict[str, type[nn.Module]]:
    """MONAI's networks that take the three arguments of a backbone."""
    return {
        name: network
        for name, network in vars(nets).items()
        if isinstance(network, type)
        and issubclass(network, nn.Module)
        and set(_ARGUMENTS) <= set(inspect.signature(network).parameters)
    }


def is_users(name: str | None) -> bool:
    return name is not None and name.startswith(USER_PREFIX)


def stored_form(backbone: str | BackboneFactory) -> tuple[str, dict[str, Any]]:
    """The name and arguments under which a model keeps `backbone`."""
    if isinstance(backbone, str):
        return backbone, {}
    if isinstance(backbone, nn.Module) or not callable(backbone):
        raise DiffosegError(
            f"backbone is an instance of {type(backbone).__name__}.",
            f"Pass the class, or a functools.partial of it: {_CONTRACT}",
        )
    bound = backbone if isinstance(backbone, partial) else partial(backbone)
    name = getattr(bound.func, "__name__", type(bound.func).__name__)
    if monai_backbones().get(name) is bound.func and not bound.args:
        with suppress(TypeError):  # Arguments that are objects cannot be stored.
            arguments = json.loads(json.dumps(bound.keywords))
            return name, {key: value for key, value in arguments.items() if key not in _ARGUMENTS}
    return USER_PREFIX + name, {}


class Backbone(nn.Module):
    """Pads the input to a size that the wrapped network takes, and checks what it returns."""

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__()
        name, dims, in_channels = options.backbone, options.spatial_dims, options.in_channels
        self.name, self.out_channels = name.removeprefix(USER_PREFIX), options.width
        sizes = dict(zip(_ARGUMENTS, (dims, in_channels, options.width), strict=True))
        factory = backbone_factory(name, options.user_backbone)
        try:
            self.net = factory(**sizes, **options.backbone_args)
        except (TypeError, ValueError, AssertionError) as error:
            raise DiffosegError(
                f"the backbone {self.name} cannot be built ({error}).",
                f"Give its other arguments in network.backbone_args or a partial. {_CONTRACT}",
            ) from error
        if not isinstance(self.net, nn.Module):
            cause = f"the backbone {self.name} gave a {type(self.net).__name__}, not a module."
            raise DiffosegError(cause, _CONTRACT)
        self.normalises_per_image = any(isinstance(m, _PER_IMAGE_NORMS) for m in self.net.modules())
        self.multiple = self._size_multiple(dims, in_channels)
        if is_users(name):
            # Its code is not stored, and other code can have weights of the same shapes.
            shape = (1, in_channels, *[2 * self.multiple] * dims)
            self.register_buffer("probe", _probe(self.net, shape))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        own: Any = getattr(self, "probe", None)
        stored = state_dict.get(f"{prefix}probe")
        comparable = own is not None and stored is not None and stored.shape == own.shape
        if comparable and (own - stored.to(own)).norm() > _PROBE_TOLERANCE * own.norm():
            raise DiffosegError(
                "does not hold the weights of this backbone, which computes something else.",
                "Pass the backbone that it was trained with, with the same arguments.",
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, image: Tensor) -> Tensor:
        features = self._checked(padded(image, self.multiple, "constant", two_blocks=True))
        return features[:, :, *map(slice, image.shape[2:])]

    def _checked(self, image: Tensor) -> Tensor:
        features = self.net(image)
        expected = (image.shape[0], self.out_channels, *image.shape[2:])
        if not isinstance(features, Tensor) or features.shape != expected:
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise DiffosegError(
                f"the backbone {self.name} returned {got} for an input of {tuple(image.shape)}, "
                f"but {expected} was expected.",
                _CONTRACT,
            )
        return features

    @torch.no_grad()
    def _size_multiple(self, spatial_dims: int, in_channels: int) -> int:
        """Networks do not say how often they halve an image, so try them on a few sizes."""
        failures: list[Exception] = []
        self.eval()
        for multiple in _SIZE_MULTIPLES:
            try:
                for times in (2, 3):
                    self._checked(torch.zeros(1, in_channels, *[times * multiple] * spatial_dims))
            except (RuntimeError, ValueError, AssertionError) as error:
                failures.append(error)
            else:
                self.train()
                return multiple
        if isinstance(last := failures[-1], DiffosegError):
            raise last
        raise DiffosegError(
            f"the backbone {self.name} fails on images of every size that was tried ({last}).",
            f"It must take any size that is a multiple of {_SIZE_MULTIPLES[-1]}. {_CONTRACT}",
        ) from last


@torch.no_grad()
def _probe(net: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Some outputs for a fixed input and fixed weights, which tell architectures apart."""

    def pattern(size: torch.Size | tuple[int, ...]) -> Tensor:
        # Integer arithmetic, because a random generator may change between releases.
        count = torch.arange(math.prod(size))
        return ((count % 10007) ** 2 * 7919 % 10007 / 5003 - 1).view(size)

    net = copy.deepcopy(net).eval()
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensor.copy_(pattern(tensor.shape) * (6 / math.prod(tensor.shape[1:])) ** 0.5)
        elif tensor.is_floating_point():
            # Large offsets would drown the input, and variances must be positive.
            tensor.copy_(pattern(tensor.shape) / 10 + (not name.endswith(("bias", "mean"))))
    with global_seed("probe", device=torch.device("cpu")):
        output = net(pattern(shape)).flatten().nan_to_num(0, 0, 0)
    return output[torch.linspace(0, len(output) - 1, _PROBE_VALUES).long()].float()


def backbone_factory(name: str, user_backbone: BackboneFactory | None) -> BackboneFactory:
    if not is_users(name):
        if name not in (known := monai_backbones()):
            near = dict.fromkeys([*SUGGESTED, *get_close_matches(name, known, n=2)])
            raise DiffosegError(
                f"network.backbone is {name!r}, which is not one of MONAI's segmentation networks.",
                f"{suggest(name, near)} Pass a network of your own in Python, as backbone=.",
            )
        return known[name]
    if user_backbone is None:
        own = name.removeprefix(USER_PREFIX)
        raise DiffosegError(
            f"this model has a backbone of its user's own, {own}, whose code is not stored.",
            f"In Python, pass it as it was given to train: diffoseg.load(RUN, backbone={own}), "
            "with a partial if it had arguments. In a bundle, override network_def#backbone.",
        )
    return user_backbone
