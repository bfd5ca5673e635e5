"""Named regions as the packed masks that measures take, and back."""

from collections.abc import Iterable

from diffoseg.io.regions import Region
from diffoseg.metrics.packing import PackedMasks, join, pack_box


def packed(regions: Iterable[Region], shape: tuple[int, ...]) -> PackedMasks:
    return join([pack_box(region.inside, region.box, shape) for region in regions])


def region_of(mask: PackedMasks, foreground_class: int = 0) -> Region:
    rows, *rest = box = mask.box()
    return Region.of(mask.region(foreground_class, 0, rows)[:, *rest], box)
