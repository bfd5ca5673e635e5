"""Features of an ImageNet ResNet, from weights as timm and torchvision store them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from monai.networks.nets import ResNet
from monai.utils import optional_import
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.layers import conv, padded, zeroed
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.tensors import load_tensors

Depth = Literal[18, 34, 50]

# The blocks in each of the first three stages. The fourth sees further than any patch reaches.
_BLOCKS: dict[Depth, tuple[int, ...]] = {18: (2, 2, 2), 34: (3, 4, 6), 50: (3, 4, 6)}
_STRIDE = 16
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# A run keeps no path. This tells its file's name from one in the working folder.
_STORED = "local:"
_KNOWN_WEIGHT = "layer1.0.conv1.weight"
_FIX = "Give a ResNet-18, 34 or 50 of timm or torchvision, such as timm/resnet18.a1_in1k."


class ResNetFeatures(nn.Module):
    """What a frozen ResNet adds to an encoder at a half, a quarter and an eighth of the size.

    It starts at zero, so the encoder learns as it would alone, and takes what helps.
    """

    def __init__(self, depth: Depth, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        block, wider = ("bottleneck", 4) if depth == 50 else ("basic", 1)
        sizes = ([*_BLOCKS[depth], 1], [64, 128, 256, 1], 2, in_channels)
        self.resnet = ResNet(block, *sizes, conv1_t_stride=2, bias_downsample=False)
        del self.resnet.layer4, self.resnet.fc
        self.resnet.requires_grad_(False)
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(own, affine=False), zeroed(conv(2, own, width, 1)))
            for own, width in zip([64, 64 * wider, 384 * wider], widths, strict=True)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        net = self.resnet
        half = net.act(net.bn1(net.conv1(padded(image, _STRIDE, "replicate"))))
        quarter = net.layer1(net.maxpool(half))
        eighth = net.layer2(quarter)
        context = functional.interpolate(net.layer3(eighth), scale_factor=2)
        levels = zip(self.narrow, (half, quarter, torch.cat([eighth, context], 1)), strict=True)
        return [
            narrow(maps)[:, :, : image.shape[2] // step, : image.shape[3] // step]
            for (narrow, maps), step in zip(levels, (2, 4, 8), strict=True)
        ]


def stored_name(source: str) -> str:
    return _STORED + Path(source.removeprefix(_STORED)).name if _is_file(source) else source


def _is_file(source: str) -> bool:
    return source.endswith(_FILES) or not _HUB_NAME.fullmatch(source) or Path(source).exists()


def pretrained_weights(source: str) -> dict[str, Tensor]:
    """Of a file, or of a model on the Hugging Face Hub. No code is run from either."""
    if source.startswith(_STORED):
        cause = f"network.pretrained is {source}, since a run keeps only the name of its file."
        raise DiffosegError(cause, "Give its path with --set network.pretrained=FILE.")
    content = _content(source)
    # A checkpoint holds them under a key, and a wrapper puts its own name before theirs.
    found = [
        (part, name.removesuffix(_KNOWN_WEIGHT))
        for part in (content, *content.values())
        if isinstance(part, Mapping)
        for name in map(str, part)
        if name.endswith(_KNOWN_WEIGHT)
    ]
    if len(found) != 1:
        fix = "Save the state dict of the one that you mean." if found else _FIX
        raise DiffosegError(f"holds {len(found) or 'no'} ResNets.", fix, source)
    part, prefix = found[0]
    named = {str(name): own for name, own in part.items() if str(name).startswith(prefix)}
    return {name.removeprefix(prefix): own for name, own in named.items()}


def _content(source: str) -> dict[str, Any]:
    hub, has_hub = optional_import("huggingface_hub")
    safetensors, has_safetensors = optional_import("safetensors.torch")
    path = Path(source).expanduser()
    if _is_file(source) and path.suffix != ".safetensors":
        return load_tensors(path, _FIX)
    if not (has_hub and has_safetensors):
        fix = 'Run pip install "diffoseg[pretrained]".'
        raise DiffosegError("network.pretrained needs huggingface_hub and safetensors.", fix)
    try:
        file = path if _is_file(source) else hub.hf_hub_download(source, "model.safetensors")
        return safetensors.load_file(file)
    except Exception as error:  # These libraries' errors share no other base.
        reason = str(error).partition("\n")[0]
        fix = f"{_FIX} With no network, give the path of its model.safetensors."
        raise DiffosegError(f"cannot be loaded ({reason}).", fix, source) from None


def depth_of(source: str) -> Depth:
    names = pretrained_weights(source)
    return (
        50 if "layer1.0.conv3.weight" in names else 34 if "layer1.2.conv1.weight" in names else 18
    )


def starting_weights(source: str, resnet: nn.Module, image_channels: int) -> dict[str, Tensor]:
    """The state of `resnet`. Its input's further channels, such as positions, start unseen."""
    stored, own = pretrained_weights(source), resnet.state_dict()
    own = {name: each for name, each in own.items() if each.is_floating_point()}
    for name, tensor in own.items():
        shape, wanted = getattr(stored.get(name), "shape", ()), tensor.shape
        if shape != ((wanted[0], *shape[1:2], *wanted[2:]) if name == "conv1.weight" else wanted):
            raise DiffosegError(f"has no weight {name} of such a ResNet.", _FIX, source)
        if not stored[name].isfinite().all() or ("running_var" in name and stored[name].min() < 0):
            raise DiffosegError(f"has impossible values in {name}.", "Give a sound copy.", source)
    if deeper := [n for n in stored if re.match(r"layer[123]\..*weight", n) and n not in own]:
        raise DiffosegError(f"has the weight {deeper[0]}, which such a ResNet lacks.", _FIX, source)
    colours, first = stored["conv1.weight"].float(), torch.zeros_like(own["conv1.weight"])
    # Channels that are all alike then give what a grey picture gave.
    grey = colours.sum(1, keepdim=True) / image_channels
    first[:, :image_channels] = colours if image_channels == colours.shape[1] else grey
    return {name: stored[name] for name in own} | {"conv1.weight": first}
