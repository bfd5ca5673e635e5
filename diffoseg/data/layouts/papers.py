"""The pickles and the HDF5 file in which papers hand on LIDC, and data saved like them."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import CaseFiles, Source, Sources
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.layouts.discovery import Search
from diffoseg.io import file_kind
from diffoseg.io.arrays import load_arrays, open_hdf5, read_array, unread_array
from diffoseg.io.raster import Raster, about, bare_raster, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id
from diffoseg.utils.problems import some

ORDER = 50
PICKLES, HDF5 = (".pkl", ".pickle"), (".h5", ".hdf5")

_KEYS = ("image", "masks", "series_uid")
_LIDC_READERS = 4
# The Cancer Imaging Archive's UID root, LIDC's name, or the numbering in D-Persona's file.
_LIDC_SIGNS = re.compile(r"1\.3\.6\.1\.4\.1\.14519\.|lidc|_slice\d+$", re.IGNORECASE)


# A case, its count of masks, and its UID as the file has it.
_Slice = tuple[CaseFiles, int, str]


def find(search: Search) -> Dataset | None:
    files, root = search.files(PICKLES + HDF5), search.path
    if not files or any(file_kind(file) for file in search.files()):
        return None
    if len(files) > 1:
        names = some([file.relative_to(root) for file in files])
        raise DiffosegError(f"holds several data files: {names}.", "Give the path of one.", root)
    path, is_pickle = files[0], files[0].name.lower().endswith(PICKLES)
    with about(path):
        slices = list(_in_pickle(path) if is_pickle else _in_hdf5(path))
    counts = {count for _, count, _ in slices}
    raters = tuple(map(_rater, range(max(counts, default=0))))
    layout = "a pickle of slices" if is_pickle else "HDF5 slices"
    dataset = Dataset(layout, path.parent, [case for case, *_ in slices], raters)
    for case in dataset.entries:
        case.files = (path,)
    if (lidc := search.options.lidc) is None:
        signs = any(map(_LIDC_SIGNS.search, (path.name, *(uid for *_, uid in slices[:1]))))
        lidc = counts == {_LIDC_READERS} and signs
        dataset.notes.append(
            f"{path.name} is read as LIDC, by its four masks a slice and its names: centred crops, "
            "with masks ranked by area. If it is other data, pass --set data.lidc=false."
            if lidc
            else f"{path.name} is not read as LIDC: its {len(raters)} masks a slice are taken as "
            "the same raters throughout. If it is LIDC, pass --set data.lidc=true."
        )
    dataset.lidc = dataset.ranked = lidc
    return dataset


def _in_pickle(path: Path) -> Iterator[_Slice]:
    if not isinstance(content := load_arrays(path), dict | list):
        raise DiffosegError(
            f"holds a {type(content).__name__}, not a dict of cases.",
            f"Save a dict with a dict of {', '.join(_KEYS)} for each slice.",
        )
    for key, record in content.items() if isinstance(content, dict) else enumerate(content):
        is_complete = isinstance(record, dict) and all(name in record for name in _KEYS)
        masks: Any = record["masks"] if is_complete else None
        if not (isinstance(masks, list | tuple) or getattr(masks, "ndim", 0) == 3):
            raise DiffosegError(
                f"its entry {key!r} is not a dict of {', '.join(_KEYS)}.",
                "Give each entry an image, a list of masks and a series_uid.",
            )
        uid = _text(record["series_uid"])
        patient = uid.partition("_")[0] if "_slice" in uid else uid
        case = CaseFiles(case_id(_text(key)), patient=patient, sources=partial(_record, path, key))
        yield case, len(masks), uid


def _in_hdf5(path: Path) -> Iterator[_Slice]:
    with open_hdf5(path) as file:
        groups = [name for name in file if split_named(name)]
        if not groups:
            raise DiffosegError(
                "is neither an NPC-170 volume (t1, t1c, t2) nor slices in train, val and test.",
                "Save the data as a folder per case.",
            )
        for group in sorted(groups, key=lambda name: name.lower().startswith("te")):
            images, labels, names = (
                unread_array(file, f"{group}/{key}") for key in ("images", "labels", "uids")
            )
            if not len(images) == len(labels) == len(names):
                raise DiffosegError(
                    f"{group} has {len(images)} images, {len(labels)} labels, {len(names)} uids.",
                    "Write the file again.",
                )
            if not len(images):
                continue
            axis = _rater_axis(images.shape[1:], labels.shape[1:])
            for index, uid in enumerate(read_array(file, f"{group}/uids")):
                case = CaseFiles(case_id(group, str(index)), (), {}, _text(uid), split_named(group))
                case.sources = partial(_row, path, group, index, axis)
                yield case, labels.shape[1 + axis], case.patient


def _rater(index: int) -> str:
    return f"rater{index + 1}"


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _rater_axis(image: tuple[int, ...], labels: tuple[int, ...]) -> int:
    plane = tuple(side for side in image if side > 1)
    if len(labels) == 3 and (labels[1:] == plane) != (labels[:2] == plane):
        return 0 if labels[1:] == plane else 2
    raise DiffosegError(
        f"its images are {image} each but its labels are {labels}.",
        "Store the labels as (n, raters, rows, columns).",
    )


def _record(path: Path, key: Any, _: bool) -> Sources:
    content = load_arrays(path)
    with decoding(path, "the file that was opened"):
        return _sources(f"{path}[{key!r}]", content[key]["image"], content[key]["masks"])


def _row(path: Path, group: str, index: int, axis: int, with_masks: bool) -> Sources:
    with open_hdf5(path) as file:
        read = partial(read_array, file, index=index)
        masks = np.moveaxis(read(f"{group}/labels"), axis, 0) if with_masks else ()
        return _sources(f"{path}[{group} {index}]", read(f"{group}/images"), masks)


def _sources(place: str, image: Any, masks: Iterable[Any]) -> Sources:
    def source(name: str, array: Any) -> Source:
        return Source(Path(place + name), partial(_plane, array, Path(place + name)))

    by_rater = {_rater(index): source(f" mask {index}", mask) for index, mask in enumerate(masks)}
    return [source("", image)], by_rater


def _plane(array: Any, place: Path) -> Raster:
    if not isinstance(array, np.ndarray) or array.squeeze().ndim != 2 or not array.size:
        raise DiffosegError("is not a 2-D array.", "Store one slice per entry.", place)
    return bare_raster(np.array(array).squeeze()[None])  # A copy, as the pickle is cached.
