"""Drawing the one lesion at a point, in a small box of the scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage
from torch import Tensor

from diffoseg.batches import Batch
from diffoseg.data.case import Case
from diffoseg.data.items import placed
from diffoseg.io.geometry import Geometry
from diffoseg.model import Model, Rater
from diffoseg.nodules.densities import Crowd
from diffoseg.nodules.locating import Lesion, Locator
from diffoseg.nodules.points import Point, index_in
from diffoseg.transforms.lesion_crops import Centre, Crops
from diffoseg.utils.boxes import Box, bounding_box

# Finding the lesion needs only rough outlines.
_LOOK_SAMPLES, _LOOK_SLICES = 16, 2
# Of 255. The preprocessing would take so dark a crop for one on another scale.
_ONLY_AIR = 16
_EVEN_STEPS: dict[str, Any] = {"stratified": True, "level_sets": True}


class Outliner:
    """Finds the lesion at a point once, and then draws it as often as asked.

    Attributes:
        index: The point's fractional (slice, row, column) in the scan.
        lesion: None if there is none at the point. All masks are then empty.
    """

    def __init__(self, model: Model, scan: Case, point: Point) -> None:
        self.model, self.scan, self.point = model, scan, point
        self.index = index_in(scan, point)
        self._crops = Crops(scan, model.spec.fingerprint)
        self._seen: dict[tuple[int, Centre], list[tuple[np.ndarray, float]]] = {}
        self.lesion = self._locate(self._crops.working_index(self.index))

    def panel(self, count: int) -> tuple[Box, np.ndarray]:
        """As `sample`, but from tight to generous in even steps, and with nothing random."""
        return self.sample(count, **_EVEN_STEPS)

    def sample(self, num_samples: int, **options: Any) -> tuple[Box, np.ndarray]:
        """A (slice, row, column) box of the scan, and (N, *box) masks of one piece each.

        The options are those of `Model.sample_case`.
        """
        draw = partial(self.model.sample_case, num_samples=num_samples, **options)
        return self._outline(draw, num_samples)

    def segment(self, rater: Rater, steps: int | None, seed: int) -> tuple[Box, np.ndarray]:
        """As `Model.segment`: the mask with the best expected Dice."""
        segment = partial(self.model.segment_case, rater=rater, steps=steps, seed=seed)
        box, (mask,) = self._outline(lambda image: segment(image)[None], 1)
        return box, mask

    def _locate(self, click: np.ndarray) -> Lesion | None:
        """The model may outline a neighbour too, or instead. That one is then painted over."""
        lesion, crowd = self._find(click)
        if crowd:
            # From the nodule's middle, so that what follows does not depend on the click.
            lesion, crowd = self._find(crowd.middle)
        if crowd:
            self._crops = self._crops.without(crowd.others, crowd.lung)
            self._seen.clear()
            lesion, _ = self._find(crowd.middle)
        self._seen.clear()
        return lesion

    def _find(self, click: np.ndarray) -> tuple[Lesion | None, Crowd | None]:
        lesion = Locator(self._crops, self._look).find(click)
        outlined = lesion.pixels if lesion else None
        return lesion, Crowd.at(self._crops, click, outlined) if self._crops.has_tissue else None

    def _outline(self, draw: Callable[[Batch], Tensor], count: int) -> tuple[Box, np.ndarray]:
        if self.lesion is None:
            voxel = tuple(slice(at, at + 1) for at in np.rint(self.index).astype(int).tolist())
            return voxel, np.zeros((count, 1, 1, 1), np.uint8)
        slices, centre = self.lesion.slices, self.lesion.centre
        masks = draw(self._prepared(self._crops.cut(slices, centre))).numpy()
        corner = np.array([slices.start, *self._crops.corner(centre)])
        typical = np.zeros(masks.shape[1:], np.uint8)
        typical[*(self.lesion.pixels - corner).T] = 1
        used = bounding_box(masks.any(0) | typical)
        box, on_scan = self._crops.on_scan(
            np.concatenate([typical[None], masks])[:, *used], corner + [side.start for side in used]
        )
        return box, np.stack([whole_lesion(mask, on_scan[0]) for mask in on_scan[1:]])

    def _look(self, index: int, centre: Centre) -> tuple[np.ndarray, float]:
        first = index - index % _LOOK_SLICES
        if (first, centre) not in self._seen:
            slices = range(first, min(first + _LOOK_SLICES, self._crops.slices))
            self._seen[first, centre] = self._votes(self._crops.cut(slices, centre))
        return self._seen[first, centre][index - first]

    def _votes(self, crop: np.ndarray) -> list[tuple[np.ndarray, float]]:
        model = self.model
        if model.profile.scans and crop.max() < _ONLY_AIR:
            return [(np.zeros(plane.shape), 0.0) for plane in crop[0]]
        image = self._prepared(crop)
        presence = model.presence(image) if model.network.options.spotter else [1.0] * crop.shape[1]
        masks = model.sample_case(image, num_samples=_LOOK_SAMPLES, **_EVEN_STEPS).numpy()
        return list(zip(np.count_nonzero(masks, 0) / _LOOK_SAMPLES, presence, strict=True))

    def _prepared(self, crop: np.ndarray) -> Batch:
        geometry = Geometry(tuple(self._crops.spacing[1 - crop.ndim :].tolist()), physical=True)
        # It gets no identity for its random draws, or another click would get other readers.
        return self.model.prepare(placed(crop, geometry), own_noise=False)


def whole_lesion(mask: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """`mask` as a reader would leave it: in one piece, and with no slice skipped between its ends.

    Args:
        typical: The lesion's typical outline, as 0 and 1. It fills the skipped slices, and the
            piece that shares most with it is kept.
    """
    marked = mask.any((1, 2))
    skipped = ndimage.binary_fill_holes(marked) & ~marked
    if skipped.any():
        label = mask.dtype.type(np.bincount(mask[mask > 0]).argmax())
        mask = np.where(skipped[:, None, None], label * typical, mask)
    pieces, count = ndimage.label(mask)
    shared = np.bincount(pieces[typical > 0], minlength=count + 1)
    shared[0] = 0
    return mask * (pieces == shared.argmax())
