"""NPC-170, the MMIS-2024 challenge: an HDF5 file per volume, and one per training slice."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.layouts.found import Found, Item, refuse
from diffoseg.data.listing import full_path
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import Source, assemble
from diffoseg.data.splits import split_named
from diffoseg.io import hdf5
from diffoseg.io.raster import Raster, bare_raster
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id, natural
from diffoseg.utils.problems import collect, some

LAYOUT = "NPC-170"
CHANNELS = ("t1", "t1c", "t2")
RATERS = ("label_a1", "label_a2", "label_a3", "label_a4")
_SAMPLE = re.compile(r"(sample_\d+)(?:_slice_(\d+))?", re.IGNORECASE)


def is_npc(path: Path) -> bool:
    if _SAMPLE.fullmatch(path.stem):
        return True
    with collect([]), hdf5.opened(path) as file:
        return any(key in file for key in CHANNELS)
    return False


def find(files: list[Path]) -> Found:
    volumes: dict[tuple[Path, str], Path] = {}
    slices: dict[tuple[Path, str], dict[int, Path]] = {}
    for file in files:
        folder = full_path(file).parent
        home = folder.with_name(re.sub("_2d$", "", folder.name, flags=re.IGNORECASE) or "_")
        match = _SAMPLE.fullmatch(file.stem)
        if match and match[2] and len(files) > 1:
            slices.setdefault((home, match[1]), {})[int(match[2])] = file
        else:
            volumes[home, file.stem] = file
    stacked = slices.keys() - volumes.keys()
    items = []
    for key in sorted(volumes.keys() | stacked, key=lambda key: natural(f"{key[0]}/{key[1]}")):
        name = case_id(key[0].name, key[1])
        read = partial(_read, [volumes[key]]) if key in volumes else _stack_reader(slices[key])
        own = (*slices.get(key, {}).values(), *([volumes[key]] if key in volumes else ()))
        items.append(Item(name, name, read, split_named(key[0].name), files=own))
    parent = files[0].parent
    found = Found(LAYOUT, parent.parent if items[0].split else parent, items, RATERS, labels=(0, 1))
    if len(stacked) < len(slices):
        found.notes.append("Slice files that repeat a volume file are left out.")
    if stacked:
        found.notes.append(f"{len(stacked)} volumes are stacked from slice files, without spacing.")
    return found


def _stack_reader(files: dict[int, Path]) -> "partial[Case]":
    missing = sorted(set(range(min(files), max(files))) - set(files))
    if missing:
        fix = "Copy the missing slice files, or the volume file."
        error = DiffosegError(
            f"its volume lacks the slices {some(missing)}.", fix, files[min(files)]
        )
        return partial(refuse, error)
    return partial(_read, [files[index] for index in sorted(files)])


def _read(files: list[Path], options: DataOptions, with_masks: bool) -> Case:
    with hdf5.opened(files[0]) as file:
        present = [rater for rater in RATERS if rater in file]
        spacing = _spacing(file, files[0])

    def source(key: str) -> Source:
        place = Path(f"{files[0]}[{key}]")
        return Source(place, partial(_raster, files, key, spacing, place))

    masks = {rater: source(rater) for rater in present if with_masks}
    return assemble([source(key) for key in CHANNELS], masks, options, with_masks)


def _spacing(file: Any, path: Path) -> tuple[float, ...] | None:
    """The file lists it as (x, y, slice), against the order of its arrays."""
    if "voxel_spacing" not in file:
        return None
    steps = hdf5.read_array(file, "voxel_spacing", path).astype(float).ravel()
    if len(steps) != 3 or not (np.isfinite(steps) & (steps > 0)).all():
        raise DiffosegError(
            f"its voxel_spacing is {steps.tolist()}.", "Store three positive lengths.", path
        )
    return tuple(steps[::-1].tolist())


def _raster(files: list[Path], key: str, spacing: tuple[float, ...] | None, place: Path) -> Raster:
    arrays: list[np.ndarray] = []
    for path in files:
        with hdf5.opened(path) as file:
            arrays.append(hdf5.read_array(file, key, path))
        if arrays[-1].shape != arrays[0].shape:
            raise DiffosegError(
                f"{key} is {arrays[-1].shape} here but {arrays[0].shape} in {files[0].name}.",
                "Download the file again.",
                path,
            )
    array = arrays[0] if len(arrays) == 1 else np.stack([each.squeeze() for each in arrays])
    if array.ndim not in (2, 3):
        raise DiffosegError(f"is {array.shape}.", "Store it as (slice, row, column).", place)
    return bare_raster(array[None], spacing and spacing[-array.ndim :])
