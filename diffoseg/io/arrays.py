"""Bare arrays in HDF5 files and pickles, read so that a file opens no other and runs no code."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.io.raster import check_size, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    with decoding(path, "HDF5"), h5py.File(path, "r") as file:
        yield file


def unread_array(file: Any, key: str) -> Any:
    """The array `key`, which must lie in the file itself."""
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
    stored = unread_array(file, key)
    check_size(stored.shape if index is None else stored.shape[1:])
    return stored[()] if index is None else stored[index]


class _Refused(pickle.UnpicklingError):
    pass


class _Dtype:
    """Stands in for np.dtype, whose own state could mark raw bytes as Python objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise _Refused(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, raw = state
        super().__setstate__((version, shape, np.dtype(_plain(dtype)), fortran, raw))


def _plain(dtype: Any) -> str:
    if type(dtype) is not _Dtype:
        raise _Refused("an unusual array")
    return _Dtype(dtype.dtype.str).dtype.str


def _reconstruct(*_: Any) -> np.ndarray:
    return _Array((0,), np.uint8)


def _from_buffer(raw: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(raw, _plain(dtype)).view(_Array)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: Any, raw: bytes) -> Any:
    return np.frombuffer(raw, _plain(dtype))[0].item()


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin-1")


_ALLOWED = {
    ("numpy", "ndarray"): None,  # Only ever an argument of _reconstruct.
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _reconstruct,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,  # Arrays in protocol 5.
    ("_codecs", "encode"): _latin1,  # Bytes in protocol 2.
}


class _ArrayUnpickler(pickle.Unpickler):
    """It can build NumPy arrays of numbers and text, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ALLOWED:
            raise _Refused(f"{module}.{name}")
        builder = _ALLOWED[key]
        # A fresh wrapper, because a pickle can set attributes on whatever it is handed.
        return builder and (lambda *arguments: builder(*arguments))


def load_arrays(path: Path) -> Any:
    """The content of a pickle. The last one read is kept until its file changes."""
    with decoding(path, "a pickle"):
        status = path.stat()
        return _load(path.absolute(), (status.st_mtime_ns, status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=1)
def _load(path: Path, version: tuple[int, ...]) -> Any:
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin-1").load()
    except _Refused as refused:
        raise DiffosegError(
            f"asks for {refused}, but only plain arrays are allowed, since a pickle can run code.",
            "Save the data as dicts and lists of NumPy arrays, or as a folder per case.",
            path,
        ) from None
