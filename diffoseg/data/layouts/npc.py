"""NPC-170, the MMIS-2024 challenge: an HDF5 file per volume, and one per training slice."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from diffoseg.data.case import CaseFiles, Source, Sources
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.layouts.discovery import Search
from diffoseg.data.layouts.papers import HDF5
from diffoseg.data.listing import full_path
from diffoseg.io.arrays import open_hdf5, read_array
from diffoseg.io.raster import Raster, bare_raster
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id, natural
from diffoseg.utils.problems import collect, some

ORDER = 40
CHANNELS = ("t1", "t1c", "t2")
RATERS = ("label_a1", "label_a2", "label_a3", "label_a4")
_SAMPLE = re.compile(r"(sample_\d+)(?:_slice_(\d+))?", re.IGNORECASE)


def _is_npc(path: Path) -> bool:
    if _SAMPLE.fullmatch(path.stem):
        return True
    with collect([]), open_hdf5(path) as file:
        return any(key in file for key in CHANNELS)
    return False


def find(search: Search) -> Dataset | None:
    if not (files := list(filter(_is_npc, search.files(HDF5)))):
        return None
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
    cases = []
    for key in sorted(volumes.keys() | stacked, key=lambda key: natural(f"{key[0]}/{key[1]}")):
        own = slices.get(key, {})
        read = [volumes[key]] if key in volumes else [own[index] for index in sorted(own)]
        case = CaseFiles(case_id(key[0].name, key[1]), split=split_named(key[0].name))
        case.files, case.sources = (*own.values(), *read), partial(_sources, read)
        if key in stacked and (missing := sorted(set(range(min(own), max(own))) - set(own))):
            fix = "Copy the missing slice files, or the volume file."
            cause = f"its volume lacks the slices {some(missing)}."
            case.problems = (DiffosegError(cause, fix, read[0]),)
        cases.append(case)
    folder = files[0].parent.parent if cases[0].split else files[0].parent
    dataset = Dataset("NPC-170", folder, cases, RATERS, labels=(0, 1))
    if len(stacked) < len(slices):
        dataset.notes.append("Slice files that repeat a volume file are left out.")
    if stacked:
        dataset.notes.append(
            f"{len(stacked)} volumes are stacked from slice files, without spacing."
        )
    return dataset


def _sources(files: list[Path], with_masks: bool) -> Sources:
    with open_hdf5(files[0]) as file:
        present = [rater for rater in RATERS if rater in file]
        spacing = None
        if "voxel_spacing" in file:
            steps = read_array(file, "voxel_spacing").astype(float).ravel()
            if len(steps) != 3 or not (np.isfinite(steps) & (steps > 0)).all():
                cause = f"its voxel_spacing is {steps.tolist()}."
                raise DiffosegError(cause, "Store three positive lengths.")
            spacing = tuple(steps[::-1].tolist())  # It is (x, y, slice), unlike the arrays.

    def source(key: str) -> Source:
        place = Path(f"{files[0]}[{key}]")
        return Source(place, partial(_raster, files, key, spacing, place))

    masks = {rater: source(rater) for rater in present if with_masks}
    return [source(key) for key in CHANNELS], masks


def _raster(files: list[Path], key: str, spacing: tuple[float, ...] | None, place: Path) -> Raster:
    arrays: list[np.ndarray] = []
    for path in files:
        with open_hdf5(path) as file:
            arrays.append(read_array(file, key))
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
