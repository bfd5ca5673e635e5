"""Encoding images part by part, and finding the windows in them where a lesion can be."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import cast

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from torch import Tensor

from diffoseg.inferers.regions import Region, regions_around, standard_size, window_around
from diffoseg.inferers.tiling import AROUND_PATCH, centre_view, pad_to, tiles
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.networks.fast.local import LocalFastNetwork
from diffoseg.utils.boxes import Box, box_shape, intersection, round_up, shifted, whole_box
from diffoseg.utils.devices import batch_factor, in_few_sizes, sent

_PATCHES_AT_ONCE = 4
_PIXELS_AT_ONCE = 2**19
_MOST_CACHED_BYTES = 2**28
# In training patches: the longest side of a window that is drawn as one.
_LONGEST_WINDOW = 1.5


@dataclass(frozen=True)
class ReferenceMask:
    """One rater's classes on the input's grid, and that rater's (M,) weights: zeros if unknown."""

    mask: Tensor
    rater: Tensor


@dataclass(frozen=True)
class Part:
    """A tile of one plane of one image, and the larger box around it that the network may see."""

    image: int
    plane: int
    tile: Box
    seen: Box


@dataclass(frozen=True)
class Windows:
    """Regions of one shape, in their planes' coordinates, and their (B, D, *S) features."""

    parts: Sequence[Part]
    regions: Sequence[Region]
    features: Tensor


@dataclass
class WindowCache:
    """The windows of one batch of images, so that it is encoded once for all raters."""

    windows: list[Windows] | None = None

    def through(self, found: Iterable[Windows]) -> Iterator[Windows]:
        if self.windows is not None:
            yield from self.windows
            return
        kept: list[Windows] = []
        size = 0
        for windows in found:
            size += windows.features.nbytes
            kept.append(windows)
            if size > _MOST_CACHED_BYTES:
                kept.clear()
            yield windows
        self.windows = kept if size <= _MOST_CACHED_BYTES else None


def encode_planes(
    network: MultiRaterNetwork,
    planes: Tensor,
    patch: Sequence[int] | None = None,
    extend: bool = False,
) -> tuple[Tensor, Tensor]:
    """The network's input for (B, C, *S) planes, and its features.

    Args:
        extend: Repeat the edge, along the axes on which training patches needed no padding. Zeros
            beside a dark image would be outlined as a bright line.
    """
    sides = planes.shape[2:]
    size = [round_up(side, network.size_multiple) for side in sides]
    inputs = sent(planes.float(), next(network.parameters(), planes).device)
    if extend and patch is not None:
        full = [
            new if old >= own else old for old, new, own in zip(sides, size, patch, strict=False)
        ]
        inputs = pad_to(inputs, full, "replicate")
    inputs = pad_to(inputs, size)
    if patch is None or not network.normalises_per_image:
        return inputs, network.encode(in_few_sizes(inputs))[: len(inputs)]
    # Over more than a training patch, such a network would meet statistics that it never saw.
    windows: dict = {"sw_batch_size": _PATCHES_AT_ONCE, "overlap": 0.5, "mode": "gaussian"}
    features = sliding_window_inference(inputs, patch, predictor=network.encode, **windows)
    return inputs, cast(Tensor, features)


@dataclass
class WindowFinder:
    """Works through (B, C, planes, *S) images in bounded memory, waiting once for each batch.

    Attributes:
        centred: Try the middle of a plane first, and all of it if that is too small.
        batched: Give windows one of a few sizes.
        extend: As for `encode_planes`.
        reference, prompt: A given mask and whom to draw from it, for a batch of one.
        encoded: What `encode_planes` gave the caller. It is used if the same input comes up.
    """

    network: MultiRaterNetwork
    images: Tensor
    patch: Sequence[int] | None
    centred: bool
    batched: bool
    extend: bool
    reference: ReferenceMask | None = None
    prompt: Tensor | None = None
    encoded: tuple[Tensor, Tensor] | None = None
    tiles: list[tuple[Box, Box]] = field(init=False)

    def __post_init__(self) -> None:
        self._shape = self.images.shape[3:]
        whole = whole_box(self._shape)
        self.tiles = list(tiles(self._shape)) if self.network.tiled else [(whole, whole)]

    def __iter__(self) -> Iterator[Windows]:
        places = list(product(range(len(self.images)), range(self.images.shape[2])))
        for tile, seen in self.tiles:
            waiting = [Part(image, plane, tile, seen) for image, plane in places]
            for view in self._views(seen):
                left: list[Part] = []
                parts: list[Part] = []
                for part in waiting:
                    fits = view == seen or self._holds_reference(part, view)
                    (parts if fits else left).append(part)
                yield from self._search(parts, view, too_large=left)
                waiting = left

    def _views(self, seen: Box) -> list[Box]:
        """Ever more of a tile, ending with all of it."""
        middles = []
        if self.centred and self.patch is not None:
            margins = AROUND_PATCH if self.batched else AROUND_PATCH[:1]
            middles = [centre_view(self._shape, self.patch, margin) for margin in margins]
        inside = [view for view in middles if view != seen and intersection(view, seen) == view]
        return [*inside, seen]

    def _holds_reference(self, part: Part, view: Box) -> bool:
        if self.reference is None:
            return True
        mask = self.reference.mask.reshape(-1, *self._shape)[part.plane]
        return bool(mask[view].count_nonzero() == mask.count_nonzero())

    def _search(self, parts: list[Part], view: Box, too_large: list[Part]) -> Iterator[Windows]:
        device = next(self.network.parameters(), self.images).device
        at_once = max(batch_factor(device) * _PIXELS_AT_ONCE // math.prod(box_shape(view)), 1)
        for start in range(0, len(parts), at_once):
            some = parts[start : start + at_once]
            features = self._encoded(some, view)
            candidates = self.network.candidates(features).cpu().numpy()
            by_shape = defaultdict(list)
            for row, (part, marked) in enumerate(zip(some, candidates, strict=True)):
                if view != part.seen and _reaches_edge(marked, self._grid):
                    too_large.append(part)
                    continue
                for region in self._regions(marked):
                    if intersection(shifted(region.box, view), part.tile):
                        by_shape[box_shape(region.box)].append((row, region))
            for found in by_shape.values():
                yield Windows(
                    [some[row] for row, _ in found],
                    [replace(region, box=shifted(region.box, view)) for _, region in found],
                    _cut(features, [(row, region.box) for row, region in found]),
                )
            del features

    def _encoded(self, parts: list[Part], view: Box) -> Tensor:
        images, planes = ([part.image for part in parts], [part.plane for part in parts])
        seen = self.images[:, :, :, *view][images, :, planes]
        if self.encoded and torch.equal(self.encoded[0], seen.to(self.encoded[0])):
            inputs, features = self.encoded
        else:
            inputs, features = encode_planes(self.network, seen, self.patch, self.extend)
        if (reference := self.reference) is None:
            return features

        def for_each(weights: Tensor) -> Tensor:
            return sent(weights, inputs.device).expand(len(parts), -1)

        masks = pad_to(reference.mask.reshape(-1, *self._shape)[:, *view][planes], inputs.shape[2:])
        prompt = None if self.prompt is None else for_each(self.prompt)
        return self.network.condition_on_mask(
            features, sent(masks, inputs.device), for_each(reference.rater), prompt
        )

    @property
    def _grid(self) -> int:
        return self.network.size_multiple if self.network.pools_features else 2

    def _regions(self, candidates: np.ndarray) -> list[Region]:
        if isinstance(self.network, LocalFastNetwork):
            return regions_around(candidates, self._grid)
        # A standard size mostly adds to the margin.
        if (box := window_around(candidates, self._grid, 1 if self.batched else 2)) is None:
            return []
        if not self.batched:
            return [Region(box)]
        # A window is summed up as a whole, so only what no training patch could hold is parted.
        apart = self.patch and any(np.divide(box_shape(box), self.patch) > _LONGEST_WINDOW)
        if apart and not self.centred:
            return regions_around(candidates, self.network.size_multiple)
        return [Region(standard_size(box, candidates.shape))]


def _reaches_edge(candidates: np.ndarray, grid: int) -> bool:
    box = window_around(candidates, grid)
    sides = zip((box or ())[-2:], candidates.shape[-2:], strict=False)
    return any(side.start == 0 or side.stop == length for side, length in sides)


def _cut(features: Tensor, boxes: Sequence[tuple[int, Box]]) -> Tensor:
    """Boxes of one shape, each from a row of (B, D, *S), in one operation however many they are."""
    if len(boxes) == 1:
        row, box = boxes[0]
        return features[row : row + 1, :, *box].clone()
    corners = np.array([[row, *(side.start for side in box)] for row, box in boxes])
    every_box = features.movedim(1, -1)
    for axis, side in enumerate(box_shape(boxes[0][1]), start=1):
        every_box = every_box.unfold(axis, side, 1)
    return every_box[*sent(torch.from_numpy(corners.T), features.device)]
