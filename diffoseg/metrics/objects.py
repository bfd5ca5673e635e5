"""Scores that count objects and centre lines, where Dice counts pixels."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage

from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.boxes import bounding_box

# Thinning a solid volume takes seconds, and its centre line means little.
_THIN_FILL = 0.1


def count_pieces(masks: PackedMasks) -> np.ndarray:
    """(F, n) connected components, with diagonal neighbours joined. An empty mask has 0."""
    rows, *rest = masks.box()
    neighbours = np.ones((3,) * len(masks.shape), bool)
    counts = np.zeros(masks.bits.shape[:2], np.int64)
    for foreground_class, index in np.argwhere(masks.volumes()):
        region = masks.region(foreground_class, index, rows)[:, *rest]
        counts[foreground_class, index] = ndimage.label(region, neighbours)[1]
    return counts


@dataclass
class _Mask:
    """One class of one mask, in a box that all masks of the case share."""

    region: np.ndarray

    @cached_property
    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's object, counted from 1, and each object's size."""
        labels, count = ndimage.label(self.region, np.ones((3,) * self.region.ndim, bool))
        sizes = np.bincount(labels[self.region], minlength=count + 1)[1:]
        return labels.astype(np.min_scalar_type(count)), sizes

    @cached_property
    def centre_line(self) -> np.ndarray:
        """Flat indices."""
        from skimage.morphology import skeletonize

        line, box = np.zeros_like(self.region), bounding_box(self.region)
        line[box] = skeletonize(self.region[box])
        # Thinning in 3-D erases some small solids, which then stand for themselves.
        return np.flatnonzero(line if line.any() else self.region)


def _object_f1(one: _Mask, other: _Mask) -> float:
    """Objects match if their IoU is above a half, which none can have with two."""
    (labels, sizes), (other_labels, other_sizes) = one.objects, other.objects
    both = one.region & other.region
    codes = (labels[both].astype(np.int64) - 1) * len(other_sizes) + other_labels[both] - 1
    codes, shared = np.unique(codes, return_counts=True)
    total = sizes[codes // len(other_sizes)] + other_sizes[codes % len(other_sizes)]
    return 2 * np.count_nonzero(3 * shared > total) / (len(sizes) + len(other_sizes))


def _cl_dice(one: _Mask, other: _Mask) -> float:
    """clDice (Shit et al., 2021): how much of each centre line lies in the other mask."""
    precision, recall = (
        b.region.ravel()[a.centre_line].mean() for a, b in ((one, other), (other, one))
    )
    return 2 * precision * recall / (precision + recall) if precision and recall else 0


def object_scores(masks: PackedMasks, references: int) -> np.ndarray:
    """Object F1, the count error and clDice of every mask against the first few, (3, F, n, few).

    Two empty masks score 1, and one empty mask 0. Solid volumes get no clDice.
    """
    rows, *rest = masks.box()
    f1, count_error, cl_dice = scores = np.zeros((3, len(masks.bits), len(masks), references))
    for index, volumes in enumerate(masks.volumes()):
        f1[index] = cl_dice[index] = (volumes[:, None] + volumes[:references]) == 0
        each = {
            number: _Mask(np.ascontiguousarray(masks.region(index, number, rows)[:, *rest]))
            for number in np.flatnonzero(volumes).tolist()
        }
        counts = np.array([len(each[n].objects[1]) if n in each else 0 for n in range(len(masks))])
        count_error[index] = np.abs(counts[:, None] - counts[:references])
        panel = [number for number in each if number < references]
        regions = (each[number].region for number in panel)
        solid = len(masks.shape) == 3 and any(
            r[bounding_box(r)].mean() > _THIN_FILL for r in regions
        )
        for one, other in product(each, panel):
            f1[index, one, other] = _object_f1(each[one], each[other])
            if not solid:
                cl_dice[index, one, other] = _cl_dice(each[one], each[other])
        if solid:
            cl_dice[index] = np.nan
    return scores
