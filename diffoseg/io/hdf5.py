"""Arrays in HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.io.raster import check_size, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    import h5py

    with decoding(path, "HDF5"), h5py.File(path, "r") as file:
        yield file


def dataset(file: Any, key: str) -> Any:
    """The array `key`, unread. It must lie in the file itself."""
    import h5py

    if key not in file:
        raise DiffosegError(
            f"has no array {key!r}, only {some(list(file)) or 'an empty root'}.",
            "Download or write the file again.",
        )
    linked = isinstance(file.get(key, getlink=True), h5py.ExternalLink)
    if linked or file[key].external or file[key].is_virtual:
        raise DiffosegError(f"keeps {key!r} in another file.", "Store it in the file itself.")
    return file[key]


def read_array(file: Any, key: str, index: int | None = None) -> np.ndarray:
    """The array `key`, or one item along its first axis."""
    stored = dataset(file, key)
    check_size(stored.shape if index is None else stored.shape[1:])
    return stored[()] if index is None else stored[index]
