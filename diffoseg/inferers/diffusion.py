"""Drawing masks for one normalised image, by slice and by tile, where a lesion can be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.inferers.tiling import (
    centre_view,
    overlap,
    round_up,
    shifted,
    tiles,
    window_around,
)
from diffoseg.networks.base import MultiRaterNetwork, SamplingNoise
from diffoseg.transforms.resampling import Box, labels_on_own_grid, network_input, pad_to
from diffoseg.utils.devices import advising_on_memory
from diffoseg.utils.rng import seeded, uniform


@dataclass(frozen=True)
class Given:
    """One rater's classes on the working grid, and that rater's prompt: zeros for a stranger."""

    mask: Tensor
    reference_rater: Tensor


@dataclass(frozen=True)
class Request:
    """What to draw.

    Attributes:
        prompt: (M,) weights over the raters, or None for the panel.
        key: Decides all randomness.
        spread: Cover the range evenly, which estimates averages better than independent draws.
    """

    num_samples: int
    prompt: Tensor | None
    levels: Sequence[float]
    key: object
    spread: bool = False
    given: Given | None = None


@dataclass(frozen=True)
class _Reader:
    """Samples that share a prompt, with the leaning of each."""

    samples: Tensor
    prompt: Tensor | None
    quantile: Tensor


@dataclass(frozen=True)
class _Window:
    """Where a lesion can be: a box of the working grid, with the features in it."""

    box: Box
    features: Tensor


def draw(
    network: MultiRaterNetwork,
    spec: ModelSpec,
    image: Tensor,
    own_shape: tuple[int, ...],
    request: Request,
) -> Tensor:
    """(C, *S) on the working grid -> (N, *own_shape) uint8 on the CPU."""
    dims = spec.dims
    working, own = image.shape[-dims:], own_shape[-dims:]
    planes = image.reshape(len(image), -1, *working).unbind(1)
    given = None if request.given is None else request.given.mask.reshape(-1, *working)
    parts = list(tiles(working))
    readers = _readers(network, spec, request, whole=len(planes) * len(parts) == 1)
    fix = "Lower the number of samples, or give --device cpu."
    with advising_on_memory(device_of(network), fix), torch.inference_mode():
        # NumPy's zeros take no memory until written, and most of a volume never is.
        drawn = np.zeros((request.num_samples, len(planes), *own), np.uint8)
        masks = torch.from_numpy(drawn)
        for (index, plane), (tile, seen) in product(enumerate(planes), parts):
            known = None if given is None else given[index]
            window = _find_window(network, spec, plane, known, seen, request)
            if window is None or (kept := overlap(window.box, tile)) is None:
                continue
            for samples, probabilities in _sample_window(network, window, readers, request):
                box, labels = labels_on_own_grid(probabilities, window.box, kept, working, own)
                masks[:, index][:, *box][samples] = labels.cpu()
    # Wrapped anew, because a caller could not change a tensor made in inference mode.
    return torch.from_numpy(drawn).view(request.num_samples, *own_shape)


def device_of(network: MultiRaterNetwork) -> torch.device:
    return next(network.parameters()).device


def encode_box(
    network: MultiRaterNetwork, spec: ModelSpec, plane: Tensor, box: Box
) -> tuple[Tensor, Tensor]:
    """The network's input for a box of one plane, and its features, each as a batch of one."""
    size = [round_up(side.stop - side.start, network.size_multiple) for side in box]
    inputs = network_input(plane, box, size, spec).unsqueeze(0).to(device_of(network))
    return inputs, network.encode(inputs)


def _find_window(
    network: MultiRaterNetwork,
    spec: ModelSpec,
    plane: Tensor,
    known: Tensor | None,
    seen: Box,
    request: Request,
) -> _Window | None:
    """A centred model looks at the middle first, and at all of `seen` if the lesion may not fit."""
    views = [seen]
    if spec.config.input.position == "centre":
        middle = centre_view(plane.shape[1:], derived(spec.config.train.patch_size))
        holds_known = known is None or known[middle].count_nonzero() == known.count_nonzero()
        if middle != seen and overlap(middle, seen) == middle and holds_known:
            views.insert(0, middle)
    for view in views:
        inputs, features = encode_box(network, spec, plane, view)
        if known is not None and request.given is not None:
            mask = pad_to(known[view], inputs.shape[2:]).unsqueeze(0).to(inputs.device)
            reference_rater, prompt = (
                _batch_of(p, inputs) for p in (request.given.reference_rater, request.prompt)
            )
            features = network.condition_on_mask(features, mask, reference_rater, prompt)
        box = window_around(network.candidates(features)[0])
        if box is None:
            return None
        sides = zip(box[-2:], features.shape[-2:], strict=True)
        if view == seen or all(side.start > 0 and side.stop < length for side, length in sides):
            return _Window(shifted(box, view), features[:, :, *box])
    return None


def _batch_of(prompt: Tensor | None, like: Tensor) -> Any:
    return None if prompt is None else prompt.unsqueeze(0).to(like.device)


def _readers(
    network: MultiRaterNetwork, spec: ModelSpec, request: Request, *, whole: bool
) -> list[_Reader]:
    """Fix each sample's habits before any part is drawn, so that it reads as one rater.

    Parts drawn independently would average out, and understate the spread of the volume.
    """
    samples = torch.arange(request.num_samples)
    if request.spread:
        return [_Reader(samples, request.prompt, (samples + 0.5) / len(samples))]
    generator = seeded(request.key, "habits")
    quantile, uniforms = uniform((2, len(samples)), generator, samples.device)
    if whole or request.given or request.prompt is not None or network.prompt_block is None:
        return [_Reader(samples, request.prompt, quantile)]
    prompts = torch.eye(len(spec.fingerprint.raters))
    rater = (uniforms * len(prompts)).long()
    return [
        _Reader(samples[rater == m], prompts[m], quantile[rater == m])
        for m in rater.unique().tolist()
    ]


def _sample_window(
    network: MultiRaterNetwork, window: _Window, readers: list[_Reader], request: Request
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the numbers of samples that may not be empty with their last p(x_0), a few at once."""
    features, device = window.features, window.features.device
    # Every part starts from the same key. Parts of one shape then share their noise, which is
    # what holds the slices of a sample together for a network that ignores leanings.
    generator = seeded(request.key, "noise", device=device)
    at_once = max(network.pixels_at_once // math.prod(features.shape[2:]), 1)
    for reader in readers:
        prompt = _batch_of(reader.prompt, features)
        marked = (reader.quantile >= network.empty_below(features, prompt).cpu()).nonzero()[:, 0]
        for group in marked.split(at_once) if len(marked) else ():
            quantile = reader.quantile[group].to(device)
            chance = SamplingNoise(quantile, request.levels, generator, request.spread)
            yield reader.samples[group], network.draw(features, prompt, chance)
