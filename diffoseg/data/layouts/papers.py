"""The pickles and the HDF5 file in which papers hand on LIDC, and data saved like them."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.layouts.found import Found, Item
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import Source, assemble
from diffoseg.data.splits import split_named
from diffoseg.io import hdf5
from diffoseg.io.pickles import load_arrays
from diffoseg.io.raster import Raster, bare_raster, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id

_KEYS = ("image", "masks", "series_uid")
_LIDC_READERS = 4
# The Cancer Imaging Archive's UID root, LIDC's name, or the numbering in D-Persona's file.
_LIDC_SIGNS = re.compile(r"1\.3\.6\.1\.4\.1\.14519\.|lidc|_slice\d+$", re.IGNORECASE)


def find_pickle(path: Path, options: DataOptions) -> Found:
    content = load_arrays(path)
    items, counts, uids = [], set(), []
    for key, record in _records(content, path).items():
        if not _is_record(record):
            raise DiffosegError(
                f"its entry {key!r} is not a dict of {', '.join(_KEYS)}.",
                "Give each entry an image, a list of masks and a series_uid.",
                path,
            )
        uids.append(_text(record["series_uid"]))
        counts.add(len(record["masks"]))
        patient = uids[-1].partition("_")[0] if "_slice" in uids[-1] else uids[-1]
        items.append(Item(case_id(_text(key)), patient, partial(_read_record, path, key)))
    return _found("a pickle of slices", path, items, counts, uids, options)


def find_hdf5(path: Path, options: DataOptions) -> Found:
    items, counts, uids = [], set(), []
    with hdf5.opened(path) as file:
        groups = [name for name in file if split_named(name)]
        if not groups:
            raise DiffosegError(
                "is neither an NPC-170 volume (t1, t1c, t2) nor slices in train, val and test.",
                "Save the data as a folder per case.",
                path,
            )
        for group in sorted(groups, key=lambda name: name.lower().startswith("te")):
            images, labels, names = (
                hdf5.dataset(file, f"{group}/{key}", path) for key in ("images", "labels", "uids")
            )
            if not len(images) == len(labels) == len(names):
                raise DiffosegError(
                    f"{group} has {len(images)} images, {len(labels)} labels, {len(names)} uids.",
                    "Write the file again.",
                    path,
                )
            if not len(images):
                continue
            axis = _rater_axis(images.shape[1:], labels.shape[1:], path)
            counts.add(labels.shape[1 + axis])
            for index, uid in enumerate(hdf5.read_array(file, f"{group}/uids", path)):
                uids.append(_text(uid))
                read = partial(_read_row, path, group, index, axis)
                items.append(Item(case_id(group, str(index)), uids[-1], read, split_named(group)))
    return _found("HDF5 slices", path, items, counts, uids, options)


def _found(
    layout: str,
    path: Path,
    items: list[Item],
    counts: set[int],
    uids: list[str],
    options: DataOptions,
) -> Found:
    most = max(counts, default=0)
    found = Found(layout, path.parent, items, [_rater(index) for index in range(most)])
    if options.lidc is not None:
        found.lidc = found.ranked = options.lidc
        return found
    signs = any(_LIDC_SIGNS.search(text) for text in (path.name, *uids[:1]))
    found.lidc = found.ranked = counts == {_LIDC_READERS} and signs
    if found.lidc:
        found.notes.append(
            f"{path.name} is read as LIDC, by its four masks a slice and its names: centred crops, "
            "with masks ranked by area. If it is other data, pass --set data.lidc=false."
        )
    else:
        found.notes.append(
            f"{path.name} is not read as LIDC: its {most} masks a slice are taken as the same "
            "raters throughout. If it is LIDC, pass --set data.lidc=true."
        )
    return found


def _rater(index: int) -> str:
    return f"rater{index + 1}"


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _records(content: Any, path: Path) -> dict[Any, Any]:
    if not isinstance(content, dict | list):
        raise DiffosegError(
            f"holds a {type(content).__name__}, not a dict of cases.",
            f"Save a dict with a dict of {', '.join(_KEYS)} for each slice.",
            path,
        )
    return content if isinstance(content, dict) else dict(enumerate(content))


def _is_record(record: Any) -> bool:
    complete = isinstance(record, dict) and all(key in record for key in _KEYS)
    masks = record["masks"] if complete else None
    return isinstance(masks, list | tuple) or (isinstance(masks, np.ndarray) and masks.ndim == 3)


def _rater_axis(image: tuple[int, ...], labels: tuple[int, ...], path: Path) -> int:
    plane = tuple(side for side in image if side > 1)
    if len(labels) == 3 and (labels[1:] == plane) != (labels[:2] == plane):
        return 0 if labels[1:] == plane else 2
    raise DiffosegError(
        f"its images are {image} each but its labels are {labels}.",
        "Store the labels as (n, raters, rows, columns).",
        path,
    )


def _read_record(path: Path, key: Any, options: DataOptions, with_masks: bool) -> Case:
    content = load_arrays(path)
    with decoding(path, "the file that was opened"):
        image, masks = content[key]["image"], list(content[key]["masks"])
    return _case(f"{path}[{key!r}]", image, masks, options, with_masks)


def _read_row(
    path: Path, group: str, index: int, axis: int, options: DataOptions, with_masks: bool
) -> Case:
    with hdf5.opened(path) as file:
        image = hdf5.read_array(file, f"{group}/images", path, index)
        masks = []
        if with_masks:
            masks = list(
                np.moveaxis(hdf5.read_array(file, f"{group}/labels", path, index), axis, 0)
            )
    return _case(f"{path}[{group} {index}]", image, masks, options, with_masks)


def _case(
    place: str, image: Any, masks: Sequence[Any], options: DataOptions, with_masks: bool
) -> Case:
    def source(name: str, array: Any) -> Source:
        return Source(Path(place + name), partial(_plane, array, Path(place + name)))

    by_rater = {_rater(index): source(f" mask {index}", mask) for index, mask in enumerate(masks)}
    return assemble([source("", image)], by_rater, options, with_masks)


def _plane(array: Any, place: Path) -> Raster:
    if not isinstance(array, np.ndarray) or array.squeeze().ndim != 2 or not array.size:
        raise DiffosegError("is not a 2-D array.", "Store one slice per entry.", place)
    return bare_raster(np.array(array).squeeze()[None])  # A copy, as the pickle is cached.
