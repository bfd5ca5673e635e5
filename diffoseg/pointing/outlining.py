"""Drawing the one lesion at a point, in a small box of the scan."""

from functools import cache

import numpy as np
from scipy import ndimage

from diffoseg.boxes import bounding_box
from diffoseg.data.case import Case
from diffoseg.errors import DiffosegError
from diffoseg.inference.best_mask import best_expected_dice
from diffoseg.inference.drawing import Request, draw
from diffoseg.inference.grids import Box
from diffoseg.inference.model import Model, Rater
from diffoseg.inference.preparing import prepare_image
from diffoseg.pointing.crops import Centre, Crops
from diffoseg.pointing.locating import Locator
from diffoseg.pointing.points import Point, index_in

_SPREAD_SAMPLES = 16
# Finding the lesion needs only rough outlines.
_LOOK_STEPS = 1


def check_takes_points(model: Model) -> None:
    if model.config.input.position != "centre":
        raise DiffosegError(
            "this model was trained on whole images, not on crops centred on a lesion.",
            "Leave --at out: it outlines everything that it finds in the image.",
            model.path,
        )
    if model.description.dims != 2:
        raise DiffosegError(
            "--at follows a lesion from slice to slice, but this model is 3-D.",
            "Use a 2-D model, or give this one a block centred on the lesion, without --at.",
            model.path,
        )


class Outliner:
    """Finds the lesion at a point once, and then draws it as often as asked.

    Attributes:
        index: The point's fractional (slice, row, column) in the scan.
        lesion: None if there is none at the point. All masks are then empty.
    """

    def __init__(self, model: Model, scan: Case, point: Point) -> None:
        check_takes_points(model)
        self._model, self._scan = model, scan
        self.index = index_in(scan, point)
        self._crops = Crops(scan, model.description)
        locator = Locator(self._crops, cache(self._look))
        self.lesion = locator.find(self._crops.working_index(self.index))

    def sample(
        self, num_samples: int, rater: Rater, steps: int, seed: int, representative: bool
    ) -> tuple[Box, np.ndarray]:
        """A (slice, row, column) box of the scan, and (N, *box) masks of one piece each."""
        if self.lesion is None:
            voxel = tuple(slice(at, at + 1) for at in np.rint(self.index).astype(int).tolist())
            return voxel, np.zeros((num_samples, 1, 1, 1), np.uint8)
        slices, centre = self.lesion.slices, self.lesion.centre
        stack = self._crops.cut(slices, centre)
        masks = self._draw(stack, num_samples, rater, steps, seed, representative)
        corner = np.array([slices.start, *self._crops.corner(centre)])
        typical = np.zeros(masks.shape[1:], np.uint8)
        typical[*(self.lesion.pixels - corner).T] = 1
        used = bounding_box(masks.any(0) | typical)
        box, placed = self._crops.on_scan(
            np.concatenate([typical[None], masks])[:, *used], corner + [side.start for side in used]
        )
        return box, np.stack([whole_lesion(mask, placed[0]) for mask in placed[1:]])

    def segment(self, rater: Rater, steps: int, seed: int) -> tuple[Box, np.ndarray]:
        """As `Model.segment`: the mask with the best expected Dice."""
        box, samples = self.sample(_SPREAD_SAMPLES, rater, steps, seed, representative=True)
        best = best_expected_dice(samples, len(self._model.labels))
        return box, _one_piece(best, best > 0)

    def _look(self, index: int, centre: Centre) -> tuple[np.ndarray, float]:
        crop = self._crops.cut(range(index, index + 1), centre)[:, 0]
        masks = self._draw(crop, _SPREAD_SAMPLES, None, _LOOK_STEPS, 0, representative=True)
        chance = self._model.lesion_chance(crop[None])
        return (masks > 0).mean(0), 1.0 if chance is None else float(chance)

    def _draw(
        self,
        image: np.ndarray,
        num_samples: int,
        rater: Rater,
        steps: int,
        seed: int,
        representative: bool,
    ) -> np.ndarray:
        model, description = self._model, self._model.description
        spacing = self._crops.spacing[1 - image.ndim :].tolist()
        prepared = prepare_image(image, spacing, description, self._scan.path)
        # The key holds no hash of the crop, so that sample 3 is the same reader for any click.
        levels = description.schedule.levels(steps)
        request = Request(num_samples, model.prompt_for(rater), levels, seed, representative)
        return draw(model.network, description, prepared, image.shape[1:], request).numpy()


def whole_lesion(mask: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """`mask` as a reader would leave it: in one piece, and with no slice skipped between its ends.

    Args:
        typical: The lesion's typical outline, as 0 and 1. It fills the skipped slices.
    """
    marked = mask.any((1, 2))
    skipped = ndimage.binary_fill_holes(marked) & ~marked
    if skipped.any():
        label = mask.dtype.type(np.bincount(mask[mask > 0]).argmax())
        mask = np.where(skipped[:, None, None], label * typical, mask)
    return _one_piece(mask, typical > 0)


def _one_piece(mask: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """The connected piece of `mask` that shares most with `lesion`, or nothing if none touches."""
    pieces, count = ndimage.label(mask)
    shared = np.bincount(pieces[lesion], minlength=count + 1)
    shared[0] = 0
    return mask * (pieces == shared.argmax())
