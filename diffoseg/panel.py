"""One structure as a model's panel draws it: what bands and the reviewer measure against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from diffoseg.io.regions import Region, common_box
from diffoseg.utils.boxes import Box, bounding_box, box_shape, relative, shifted, whole_box

# How the samples are drawn. Calibration holds only for these, so they are not settings.
PANEL: dict[str, Any] = {"num_samples": 48, "stratified": True, "seed": 0}
# The name of all a model's structures together.
FOREGROUND = ""


@dataclass(frozen=True)
class PanelSamples:
    """Lengths are in units of the smallest side of a pixel.

    Attributes:
        regions: The samples that are not empty.
        count: Of all samples.
        shape: The image's.
        image: Gives its (C, *S) values in a box.
    """

    regions: Sequence[Region]
    count: int
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    image: Callable[[Box], np.ndarray]

    @property
    def steps(self) -> np.ndarray:
        """A pixel's sides."""
        return np.divide(self.spacing, min(self.spacing))

    def around(self, margin: float) -> Box:
        """The samples' box, widened as far as the image allows."""
        box, margins = common_box(self.regions, len(self.shape)), np.ceil(margin / self.steps)
        return tuple(
            slice(max(side.start - extra, 0), min(side.stop + extra, length))
            for side, extra, length in zip(
                box, margins.astype(int).tolist(), self.shape, strict=True
            )
        )

    def vote(self, box: Box) -> np.ndarray:
        """The share of the `regions` that mark each pixel of a box that holds them all."""
        total = np.zeros(box_shape(box), np.float32)
        for region in self.regions:
            total[relative(region.box, box)] += region.inside
        return total / len(self.regions)

    @property
    def radius(self) -> float:
        """That of a ball, half the width of a tube, or that of one among many objects."""
        return self._shape_and_doubt[0]

    @property
    def blur(self) -> float:
        """About how far the samples' borders lie from each other."""
        return self._shape_and_doubt[1]

    @cached_property
    def _shape_and_doubt(self) -> tuple[float, float]:
        vote = np.pad(self.vote(self.around(0)), 2)
        border = np.sqrt(sum(slope**2 for slope in np.gradient(vote, *self.steps))).sum()
        return float(vote.ndim * vote.sum() / border), float(2 * (vote * (1 - vote)).sum() / border)


def image_kind(dims: int, *, at_point: bool = False) -> str:
    """A model is calibrated for each of these apart."""
    return f"{dims}-D images" + " at a point" * at_point


def panels_in(
    samples: np.ndarray,
    members: Mapping[str, np.ndarray],
    image: np.ndarray | Callable[[Box], np.ndarray],
    spacing: Sequence[float],
    place: tuple[Box, Sequence[int]] | None = None,
) -> dict[str, PanelSamples]:
    """(N, *S) classes, by structure. Where there are several, also as the `FOREGROUND`.

    Args:
        place: The box that the samples fill and the image's shape, unless they fill all of it.
    """
    origin, shape = place or (whole_box(samples.shape[1:]), samples.shape[1:])
    boxes = [bounding_box(sample) for sample in samples]
    if len(members) > 1:
        members = {**members, FOREGROUND: np.logical_or.reduce(list(members.values()))}
    read = image if callable(image) else lambda box: image[:, *box]
    panels = {}
    for name, inside in members.items():
        marked = [
            (sample[box], box) for sample, box in zip(samples, boxes, strict=True) if box[0].stop
        ]
        regions = [Region.of(inside[own], shifted(box, origin)) for own, box in marked]
        regions = [region for region in regions if region.size]
        panels[name] = PanelSamples(regions, len(samples), tuple(shape), tuple(spacing), read)
    return panels
