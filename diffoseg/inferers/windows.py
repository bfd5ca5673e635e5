"""Encoding a part of an image, and finding the window in it where a lesion can be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from monai.inferers import sliding_window_inference
from torch import Tensor

from diffoseg.inferers.tiling import centre_view, pad_to, window_around
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.boxes import Box, intersection, round_up, shifted

_PATCHES_AT_ONCE = 4


@dataclass(frozen=True)
class ReferenceMask:
    """One rater's classes on the input's grid, and that rater's (M,) weights: zeros if unknown."""

    mask: Tensor
    rater: Tensor


@dataclass(frozen=True)
class Window:
    box: Box
    features: Tensor


def encode_box(
    network: MultiRaterNetwork, plane: Tensor, box: Box, patch: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """The network's input for a box of one (C, *S) plane, and its features, as batches of one."""
    size = [round_up(side.stop - side.start, network.size_multiple) for side in box]
    device = next(network.parameters(), plane).device
    inputs = pad_to(plane[:, *box].float(), size).unsqueeze(0).to(device)
    if patch is None or not network.normalises_per_image:
        return inputs, network.encode(inputs)
    # Over more than a training patch, such a network would meet statistics that it never saw.
    windows: dict = {"sw_batch_size": _PATCHES_AT_ONCE, "overlap": 0.5, "mode": "gaussian"}
    features = sliding_window_inference(inputs, patch, predictor=network.encode, **windows)
    return inputs, cast(Tensor, features)


def find_window(
    network: MultiRaterNetwork,
    plane: Tensor,
    seen: Box,
    prompt: Tensor | None,
    reference: ReferenceMask | None,
    patch: Sequence[int] | None,
    *,
    centred: bool,
) -> Window | None:
    """For a `centred` lesion, try the middle first, and all of `seen` if that is too small."""
    views = [seen]
    if centred and patch is not None:
        middle = centre_view(plane.shape[1:], patch)
        holds_reference = reference is None or (
            reference.mask[middle].count_nonzero() == reference.mask.count_nonzero()
        )
        if middle != seen and intersection(middle, seen) == middle and holds_reference:
            views.insert(0, middle)
    grid = network.size_multiple if network.pools_features else 2
    for view in views:
        inputs, features = encode_box(network, plane, view, patch)
        if reference is not None:
            mask = pad_to(reference.mask[view], inputs.shape[2:])[None].to(inputs.device)
            rater = reference.rater[None].to(inputs.device)
            features = network.condition_on_mask(features, mask, rater, batch_of(prompt, inputs))
        box = window_around(network.candidates(features)[0], grid)
        if box is None:
            return None
        sides = zip(box[-2:], features.shape[-2:], strict=True)
        if view == seen or all(side.start > 0 and side.stop < length for side, length in sides):
            return Window(shifted(box, view), features[:, :, *box])
    return None


def batch_of(prompt: Tensor | None, like: Tensor) -> Tensor | None:
    return None if prompt is None else prompt.unsqueeze(0).to(like.device)
