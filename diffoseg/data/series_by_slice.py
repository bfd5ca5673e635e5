"""A DICOM series whose slices are decoded when they are needed. One lesion needs few of them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from diffoseg.data.assembly import MAX_STACKED_CHANNELS, check_intensities
from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.io.dicom import open_stack, read_stack
from diffoseg.io.dicom_stacks import Stack
from diffoseg.io.geometry import standard_geometry


def series_by_slice(source: Path | Sequence[Path], options: DataOptions) -> Case | None:
    """None unless each of the case's slices is one grey file of the series."""
    volume = open_stack(source, options.series, options.fill_gaps)
    geometry = standard_geometry(volume.grid)
    plain = options.channels is None and min(volume.grid.shape) > MAX_STACKED_CHANNELS
    if not plain or geometry.axes[0] != 2 or len({s.path for s in volume.slices[:2]}) < 2:
        return None
    order = (volume.nearest or range(len(volume.slices)))[:: -1 if geometry.flipped[0] else 1]

    @cache
    def decoded(position: int) -> np.ndarray:
        values = read_stack(Stack([volume.slices[position]], volume.grid)).values
        check_intensities(values, volume.slices[position].path)
        return geometry.from_file(values)[:, 0]

    if len(decoded(order[0])) > 1:
        return None
    image = geometry.from_file(np.broadcast_to(np.float32("nan"), (1, *volume.grid.shape)))
    return Case(
        "",
        "",
        image,
        {},
        geometry,
        source if isinstance(source, Path) else source[0].parent,
        warnings=volume.warnings(),
        read_slice=lambda index: decoded(order[index]),
    )
