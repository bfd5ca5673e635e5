"""3D Slicer's segmentations, whose layers let segments overlap."""

import gzip
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.io import read_raster
from diffoseg.io.alignment import align
from diffoseg.io.formats.itk import read_header, tags_of
from diffoseg.io.geometry import Geometry
from diffoseg.io.interpolation import interpolated
from diffoseg.io.model_made import SLICER_TAG, is_slicer_marked, slicer_colour
from diffoseg.io.raster import decoding
from diffoseg.io.regions import Contents, Region, Structures, Style, common_box, nothing
from diffoseg.utils.boxes import bounding_box, box_shape, relative, whole_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import atomic
from diffoseg.utils.names import tidied

SUFFIX = ".seg.nrrd"
# Past this many voxels in all layers, a file is cropped to its segments, as Slicer's own are.
_MOST_UNCROPPED = 2**28


class Segment(NamedTuple):
    name: str
    layer: int
    value: int
    machine_made: bool
    colour: tuple[int, ...] = ()


def segments_in(tags: Mapping[str, str], layers: int, path: Path) -> list[Segment]:
    """Before Slicer 4.11, each segment had a layer to itself."""
    segments = []
    with decoding(path, "a Slicer segmentation"):
        for n in count():
            name = tags.get(f"Segment{n}_Name", tags.get(f"Segment{n}_ID"))
            if name is None:
                break
            layer = int(tags.get(f"Segment{n}_Layer", n if layers > 1 else 0))
            if not 0 <= layer < layers:
                raise ValueError(f"{name} is in layer {layer} of {layers}")
            value = int(tags.get(f"Segment{n}_LabelValue", 1 if layers > 1 else n + 1))
            parts = re.findall(r"\d*\.?\d+(?:e-\d+)?", tags.get(f"Segment{n}_Color", ""))
            colour = tuple(round(255 * min(float(p), 1)) for p in parts if len(parts) == 3)
            segments.append(Segment(tidied(name), layer, value, is_slicer_marked(tags, n), colour))
    return segments


def segments_of(path: Path) -> list[Segment]:
    reader = read_header(path, "NRRD")
    layers = reader.GetNumberOfComponents() * int(np.prod(reader.GetSize()[3:]))
    return segments_in(tags_of(reader), layers, path)


def contents(path: Path) -> Contents:
    """A segment that nobody painted has its layer's extent, so only the voxels tell."""
    segments = segments_of(path)
    drawn = [each.machine_made for each in segments]
    if not all(drawn):
        present = [
            {value for plane in layer.T for value in np.unique(plane[plane != 0]).tolist()}
            for layer in read_raster(path).values
        ]
        drawn = [each.machine_made or each.value in present[each.layer] for each in segments]
    names = [each.name for each, is_drawn in zip(segments, drawn, strict=True) if is_drawn]
    return Contents(
        names,
        [(each.name, "nothing drawn") for each in segments if each.name not in names],
        machine_made=frozenset(each.name for each in segments if each.machine_made),
        styles={each.name: Style(each.colour) for each in segments},
    )


def has_overlaps(path: Path) -> bool:
    if not any(segment.layer for segment in segments_of(path)):
        return False
    return bool((np.count_nonzero(read_raster(path).values, axis=0) > 1).any())


def read(
    path: Path,
    names: Collection[str],
    geometry: Geometry,
    shape: Sequence[int],
    mode: str,
    warnings: list[DiffosegError],
) -> Iterator[tuple[str, Region]]:
    raster, target = read_raster(path), geometry.file_grid(shape)
    mode = "pad" if mode == "space" else mode
    wanted = [s for s in segments_in(raster.tags, len(raster.values), path) if s.name in names]
    for layer, segments in groupby(sorted(wanted, key=attrgetter("layer")), attrgetter("layer")):
        values = raster.values[layer][None]
        if not values.any():  # Slicer then saves one voxel, at no place in particular.
            yield from ((segment.name, nothing(len(shape))) for segment in segments)
            continue
        placed = align(values, raster.grid, target, path, mode=mode, warnings=warnings)
        labels = geometry.from_file(placed)[0]
        box = bounding_box(labels)
        for name, _, value, machine_made, _ in segments:
            region = Region.of(labels[box] == value, box)
            if not machine_made:
                region = interpolated(region, geometry, f"the structure {name!r}", path, warnings)
            yield name, region


def write(
    path: Path,
    structures: Structures,
    geometry: Geometry,
    shape: Sequence[int],
    styles: Mapping[str, Style],
) -> None:
    """Each segment goes into the first layer where it overlaps nothing."""
    grid, box = geometry.file_grid(shape), whole_box(shape)
    marked = common_box(structures.values(), len(shape))
    if grid.placed and np.prod(shape) * len(structures) > _MOST_UNCROPPED:
        box = marked if all(box_shape(marked)) else whole_box((1,) * len(shape))
    origin = Region(box, np.broadcast_to(False, box_shape(box))).to_file(geometry, shape)[1]
    layers: list[np.ndarray] = []
    tags = {"Segmentation_MasterRepresentation": "Binary labelmap"}
    for index, (name, region) in enumerate(structures.items()):
        inside, where = region.to_file(geometry, shape)
        where = relative(where, origin) if inside.size else whole_box(inside.shape)
        free = (n for n, layer in enumerate(layers) if not layer[where][inside].any())
        if (number := next(free, len(layers))) == len(layers):
            dtype = np.min_scalar_type(len(structures))
            layers.append(np.zeros(box_shape(origin)[::-1], dtype).T)
        layers[number][where][inside] = index + 1
        own = {
            "ID": f"Segment_{index + 1}",
            "Name": re.sub(r"\s", " ", name),
            "Layer": number,
            "LabelValue": index + 1,
            "Color": slicer_colour(styles[name].colour),
            "Tags": SLICER_TAG,
            "Extent": " ".join(f"0 {side - 1}" for side in box_shape(origin)),
        }
        tags |= {f"Segment{index}_{key}": str(value) for key, value in own.items()}
    corner = grid.affine[:3] @ [*(side.start for side in origin), 1]
    _save(path, layers, np.column_stack([grid.affine[:3, :3], corner]), tags)


def _save(path: Path, layers: list[np.ndarray], affine: np.ndarray, tags: dict[str, str]) -> None:
    """ITK would call the layers a vector, which readers of Slicer's files refuse."""
    *axes, corner = (f"({','.join(map(repr, vector.tolist()))})" for vector in affine.T)
    several = len(layers) > 1
    fields = {
        "type": layers[0].dtype.name,
        "dimension": 3 + several,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, [len(layers)] * several + [*layers[0].shape])),
        "space directions": " ".join(["none"] * several + axes),
        "kinds": " ".join(["list"] * several + ["domain"] * 3),
        "endian": sys.byteorder,
        "encoding": "gzip",
        "space origin": corner,
    }
    lines = [f"{name}: {value}" for name, value in fields.items()]
    lines += [f"{name}:={value}" for name, value in tags.items()]
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write("\n".join(["NRRD0004", *lines, "\n"]).encode())
        with gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
            for planes in zip(*(layer.T for layer in layers), strict=True):
                stream.write(np.stack(planes, axis=-1).tobytes())
