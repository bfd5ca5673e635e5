"""A picture of one outline beside the panel's range, in the slice where it is most wrong."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.figure import Figure

from diffoseg.io.regions import Region, common_box
from diffoseg.panel import PanelSamples
from diffoseg.report.colours import PALETTE
from diffoseg.report.pictures import as_png
from diffoseg.utils.boxes import box_shape

_MARGIN, _MOST_PIXELS = 16, 512
_PANEL, _OUTLINE, _MARK = PALETTE[6], PALETTE[4], "red"


@dataclass(frozen=True)
class Picture:
    """All that drawing it takes, so that the case itself need not be kept."""

    image: np.ndarray
    vote: np.ndarray
    outline: np.ndarray
    mark: tuple[float, float]
    aspect: float

    @classmethod
    def of(cls, panel: PanelSamples, outline: Region, place: tuple[int, ...]) -> Self:
        marked = common_box([*panel.regions, outline], len(place))
        sides = zip(marked[-2:], panel.shape[-2:], box_shape(marked)[-2:], strict=True)
        box = tuple(slice(at, at + 1) for at in place[:-2]) + tuple(
            slice(
                max(side.start - _MARGIN - own // 4, 0), min(side.stop + _MARGIN + own // 4, length)
            )
            for side, length, own in sides
        )
        vote = np.zeros(box_shape(box), np.float32)
        for region in panel.regions:
            vote += region.within(box) / len(panel.regions)
        step = -(-max(box_shape(box)) // _MOST_PIXELS)
        maps = (panel.image(box).mean(0), vote, outline.within(box))
        image, vote, inside = (
            each.reshape(box_shape(box)[-2:])[::step, ::step].copy() for each in maps
        )
        row, column = (
            (at - side.start) / step for at, side in zip(place[-2:], box[-2:], strict=True)
        )
        return cls(image, vote, inside, (column, row), panel.spacing[-2] / panel.spacing[-1])

    def png(self) -> bytes:
        return as_png(self._figure)

    def _figure(self) -> Figure:
        figure = Figure(figsize=(4.4, 2.2))
        low, high = np.quantile(self.image, [0.005, 0.995])
        for left in (0, 0.505):
            axes = figure.add_axes((left, 0, 0.495, 1))
            axes.imshow(self.image, "gray", vmin=low, vmax=high, aspect=self.aspect)
            axes.set_axis_off()
        axes.set_autoscale_on(False)
        y, x = (np.arange(-1, side + 1) for side in self.image.shape)
        if self.vote.max() > 0.05:
            axes.contourf(x, y, np.pad(self.vote, 1), [0.05, 0.95], colors=[_PANEL], alpha=0.45)
        if self.outline.any():
            axes.contour(x, y, np.pad(self.outline, 1), [0.5], colors=[_OUTLINE], linewidths=1.2)
        axes.plot(*self.mark, "o", mec=_MARK, mfc="none", ms=11, mew=1.3)
        return figure
