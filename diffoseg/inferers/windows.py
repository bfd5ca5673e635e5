"""Encoding images tile by tile, and cutting out the windows where a rater might mark something."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import cast

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from scipy import ndimage
from torch import Tensor

from diffoseg.inferers.tiling import (
    AROUND_PATCH,
    Region,
    centre_view,
    pad_to,
    regions_around,
    standard_size,
    tiles,
    window_around,
)
from diffoseg.networks.base import ClassifiesPresence, ConditionsOnMask, MultiRaterNetwork
from diffoseg.utils.boxes import (
    Box,
    box_shape,
    intersection,
    relative,
    round_up,
    shifted,
    whole_box,
)
from diffoseg.utils.devices import batch_factor, sent
from diffoseg.utils.labels import MISSING

_PATCHES_AT_ONCE = 4
_PIXELS_AT_ONCE = 2**19
_MOST_KEPT_BYTES = 2**28
# In training patches: the longest side of a window that is drawn as one.
_LONGEST_WINDOW = 1.5
_AROUND_CLICK = 6


@dataclass(frozen=True)
class GivenMasks:
    """One rater's (B, *S) classes on the inputs' grid, and their (M,) weights: zeros if unknown."""

    masks: Tensor
    rater: Tensor


@dataclass(frozen=True)
class Tile:
    """A box of one plane of one image, and the larger box around it that the network may see."""

    image: int
    plane: int
    box: Box
    seen: Box


@dataclass(frozen=True)
class Window:
    """A `Region` that was found in a tile, in the coordinates of the tile's plane."""

    tile: Tile
    box: Box
    own: np.ndarray | None

    def cut_from(self, clicks: np.ndarray) -> np.ndarray:
        """Its part of (images, planes, *S) clicks. Its padding has none."""
        own = clicks[self.tile.image, self.tile.plane][self.box]
        ends = np.subtract(box_shape(self.box), own.shape).tolist()
        return np.pad(own, [(0, end) for end in ends], constant_values=MISSING)


# Windows of one shape, and their (B, D, *S) features.
Found = tuple[Sequence[Window], Tensor]


@dataclass
class EncodedImages:
    """Works through (B, C, *S) images in bounded memory. A 2-D network takes a volume by slices.

    Attributes:
        patch: The size of the training patches.
        centred: Try the middle of a plane first, and all of it if that is too small.
        turned: Average the features over flips and quarter turns in plane.
        keep: Hold on to the windows if they are small, so that the images are encoded once for all
            raters. The network must not change meanwhile.
        fitted: Give each window the lesion's size, not a standard one, and pad with zeros.
    """

    network: MultiRaterNetwork
    images: Tensor
    patch: Sequence[int] | None
    centred: bool
    turned: bool = False
    keep: bool = False
    fitted: bool = False
    _kept: list[Found] | None = field(default=None, init=False)
    _widened: bool = field(default=False, init=False)
    _middles: tuple[Box, Tensor] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.shape = tuple(self.images.shape[-self.network.dims :])
        self.planes = self.images.reshape(*self.images.shape[:2], -1, *self.shape)
        self.device = next(self.network.parameters(), self.images).device
        whole = whole_box(self.shape)
        self.tiles = list(tiles(self.shape)) if self.network.tiled else [(whole, whole)]

    @torch.inference_mode()
    def presence(self) -> list[float]:
        """For each plane, the probability that anyone would mark a lesion at its centre.

        Samples cannot tell this: their network has met hardly a crop that nobody marked.
        """
        view = centre_view(self.shape, self.patch or self.shape)
        inputs = self._padded(self.planes[:, :, :, *view].transpose(1, 2).flatten(0, 1))
        self._middles = view, self._encode(inputs)  # Sampling looks there first too.
        network = cast(ClassifiesPresence, self.network)
        return network.presence_logit(self._middles[1], inputs).sigmoid().tolist()

    def windows(
        self,
        given: GivenMasks | None = None,
        prompt: Tensor | None = None,
        clicks: np.ndarray | None = None,
    ) -> Iterator[Found]:
        """With `given` masks, the features also depend on those and on the (B, M) `prompt`.

        The windows hold every pixel that (B, planes, *S) `clicks` mark.
        """
        marked = None if clicks is None else clicks > 0
        if given is None and self._kept is not None and _hold(self._kept, marked):
            yield from self._kept
            return
        kept, size = [], 0 if self.keep and given is None else math.inf
        self._widened = False
        for found in self._search(given, prompt, marked):
            size += found[1].nbytes
            kept.append(found)
            if size > _MOST_KEPT_BYTES:
                kept.clear()
            yield found
        # A later call must get the same windows, whichever clicks came before.
        if size <= _MOST_KEPT_BYTES and not self._widened:
            self._kept = kept

    def _search(
        self, given: GivenMasks | None, prompt: Tensor | None, marked: np.ndarray | None
    ) -> Iterator[Found]:
        places = list(product(range(len(self.planes)), range(self.planes.shape[2])))
        for box, seen in self.tiles:
            waiting = [Tile(image, plane, box, seen) for image, plane in places]
            for view in self._views(seen):
                too_large: list[Tile] = []
                fitting: list[Tile] = []
                for tile in waiting:
                    fits = view == seen or given is None or self._holds(given, tile, view)
                    if marked is not None and view != seen:
                        plane = marked[tile.image, tile.plane]
                        is_seen = plane[view].sum() == plane[seen].sum()
                        fits, self._widened = fits and is_seen, self._widened or not is_seen
                    (fitting if fits else too_large).append(tile)
                pixels = math.prod(box_shape(view))
                at_once = max(batch_factor(self.device) * _PIXELS_AT_ONCE // pixels, 1)
                for start in range(0, len(fitting), at_once):
                    some = fitting[start : start + at_once]
                    features = self._features(some, view, given, prompt)
                    yield from self._windows_in(features, some, view, too_large, marked)
                    del features
                waiting = too_large

    def _views(self, seen: Box) -> list[Box]:
        """Ever more of a tile, ending with all of it."""
        middles = []
        if self.centred and self.patch is not None:
            middles = [centre_view(self.shape, self.patch, margin) for margin in AROUND_PATCH]
        inside = [view for view in middles if view != seen and intersection(view, seen) == view]
        return [*inside, seen]

    def _holds(self, given: GivenMasks, tile: Tile, view: Box) -> bool:
        mask = given.masks[tile.image].reshape(-1, *self.shape)[tile.plane]
        return bool(mask[view].count_nonzero() == mask.count_nonzero())

    def _features(
        self, some: list[Tile], view: Box, given: GivenMasks | None, prompt: Tensor | None
    ) -> Tensor:
        images, planes = [tile.image for tile in some], [tile.plane for tile in some]
        if self._middles and self._middles[0] == view and len(self._middles[1]) == len(some):
            features = self._middles[1]
        else:
            features = self._encode(self._padded(self.planes[:, :, :, *view][images, :, planes]))
        if given is None:
            return features
        masks = given.masks.reshape(len(self.planes), -1, *self.shape)[:, :, *view][images, planes]
        return cast(ConditionsOnMask, self.network).condition_on_mask(
            features,
            sent(pad_to(masks, features.shape[2:]), self.device),
            sent(given.rater, self.device).expand(len(some), -1),
            None if prompt is None else sent(prompt[images], self.device),
        )

    def _padded(self, planes: Tensor) -> Tensor:
        """(B, C, *S) as the network's input."""
        sides = planes.shape[2:]
        size = [round_up(side, self.network.size_multiple) for side in sides]
        inputs = sent(planes.float(), self.device)
        if self.patch is not None and not self.fitted:
            # Zeros beside a dark image would be outlined as a bright line. So the edge is repeated,
            # along the axes on which training patches needed no padding.
            axes = zip(sides, size, self.patch, strict=False)
            inputs = pad_to(
                inputs, [new if old >= own else old for old, new, own in axes], "replicate"
            )
        return pad_to(inputs, size)

    def _encode(self, inputs: Tensor) -> Tensor:
        features = self._encode_once(inputs)
        if not self.turned:
            return features
        for swap, axes in list(product((False, True), ([], [-1], [-2], [-2, -1])))[1:]:
            view = self._encode_once((inputs.mT if swap else inputs).flip(axes)).flip(axes)
            features = features + (view.mT if swap else view)
        return features / 8

    def _encode_once(self, inputs: Tensor) -> Tensor:
        if self.patch is None or not self.network.normalises_per_image:
            return self.network.encode(inputs)
        # Over more than a training patch, such a network would meet statistics that it never saw.
        features = sliding_window_inference(
            inputs, self.patch, _PATCHES_AT_ONCE, self.network.encode, overlap=0.5, mode="gaussian"
        )
        return cast(Tensor, features)

    def _windows_in(
        self,
        features: Tensor,
        some: list[Tile],
        view: Box,
        too_large: list[Tile],
        clicked: np.ndarray | None,
    ) -> Iterator[Found]:
        """A tile whose candidates reach the edge of a smaller view is added to `too_large`."""
        candidates = self.network.candidates(features).cpu().numpy()
        by_shape, pixels = defaultdict(list), features.movedim(1, -1)  # To stay channels-last.
        for row, (tile, marked) in enumerate(zip(some, candidates, strict=True)):
            if clicked is not None:
                marked = self._with_clicks(marked, clicked[tile.image, tile.plane][view])
            if view != tile.seen and _reaches_edge(marked, self.network.window_multiple):
                too_large.append(tile)
                continue
            for box, own in self._regions(marked):
                window = Window(tile, shifted(box, view), own)
                if intersection(window.box, tile.box):
                    by_shape[box_shape(box)].append((window, pixels[row][box]))
        for found in by_shape.values():
            windows, cuts = zip(*found, strict=True)
            yield windows, torch.stack(cuts).movedim(-1, 1)

    def _with_clicks(self, candidates: np.ndarray, clicked: np.ndarray) -> np.ndarray:
        """With room around each marked pixel that their regions would leave out."""
        outside = np.zeros_like(candidates)
        outside[whole_box(clicked.shape)] = clicked
        for box, own in self._regions(candidates):
            outside[box] &= False if own is None else ~own
        if not outside.any():
            return candidates
        self._widened = True
        return candidates | ndimage.maximum_filter(outside, 2 * _AROUND_CLICK + 1)

    def _regions(self, candidates: np.ndarray) -> list[Region]:
        network, whole = self.network, whole_box(candidates.shape)
        if candidates.all():
            return [Region(whole)]
        if network.options.local:
            return regions_around(candidates, network.size_multiple)
        # A standard size mostly adds to the margin, so that may be narrow.
        box = window_around(candidates, network.window_multiple, cells=2 if self.fitted else 1)
        if box is None or self.fitted:
            return [Region(box)] if box else []
        # A window is summed up as a whole, so only what no training patch could hold is parted.
        apart = self.patch and any(np.divide(box_shape(box), self.patch) > _LONGEST_WINDOW)
        if apart and not self.centred:
            return regions_around(candidates, network.size_multiple)
        return [Region(standard_size(box, candidates.shape, network.window_multiple))]


def _hold(kept: Sequence[Found], marked: np.ndarray | None) -> bool:
    """Whether the windows draw all the `marked` of (images, planes, *S) pixels."""
    if marked is None:
        return True
    outside = marked.copy()
    for window in (window for windows, _ in kept for window in windows):
        if box := intersection(window.box, window.tile.box):
            drawn = True if window.own is None else window.own[relative(box, window.box)]
            outside[window.tile.image, window.tile.plane][box] &= np.logical_not(drawn)
    return not outside.any()


def _reaches_edge(candidates: np.ndarray, grid: int) -> bool:
    box = window_around(candidates, grid)
    sides = zip((box or ())[-2:], candidates.shape[-2:], strict=False)
    return any(side.start == 0 or side.stop == length for side, length in sides)
