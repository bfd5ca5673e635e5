"""Another model's probability maps, which `data.prior` names: finding and reading them."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case, CaseFiles, folder_of
from diffoseg.data.listing import full_path
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind, read_raster, split_suffix
from diffoseg.io.alignment import align
from diffoseg.io.raster import Raster, as_shown, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import folded

_ROUNDING = 0.01
_MOST_LABELS = 16
_FIX = "Save probabilities from 0 to 1, or as 8-bit from 0 to 255, with a channel for each class."


def _stem(name: str) -> str:
    return folded(split_suffix(name)[0].removesuffix(".npz"))


def prefix_of(name: str, prior: str) -> str | None:
    """What a file's name has before the prior's, such as its case's. None if it is no prior."""
    found = re.fullmatch(rf"(?:(.*)[-_ .])?{re.escape(_stem(prior))}", _stem(name))
    is_map = name.endswith(".npz") or split_suffix(name)[1] is not None
    return found[1] or "" if found and is_map else None


def with_priors(cases: list[CaseFiles], prior: str, table_folder: Path) -> list[CaseFiles]:
    """Each case with its file: the one in its table's column, or else beside its image."""
    found = [_candidates(case, prior, table_folder) if case.images else [] for case in cases]
    users, result = Counter(full_path(path) for own in found for path in own), []
    for case, own in zip(cases, found, strict=True):
        others = {key: value for key, value in case.attributes.items() if key != folded(prior)}
        if len(own) == 1 and users[full_path(own[0])] == 1:
            case = replace(case, prior=own[0], files=(*case.files, *own), attributes=others)
        elif not case.problems:
            how = "more than one prior" if own[1:] else "no prior of its own"
            fix = (
                f"Put one file called {prior} or IMAGE_{prior} beside each image, or give its path "
                f"in a table's column {prior}."
            )
            place = next(chain(map(folder_of, case.images), case.files), table_folder)
            cause = f"the case {case.id} has {how} (data.prior)."
            case = replace(case, problems=(DiffosegError(cause, fix, place),))
        result.append(case)
    return result


def _candidates(case: CaseFiles, prior: str, table_folder: Path) -> list[Path]:
    if listed := case.attributes.get(folded(prior)):
        return [table_folder / listed.replace("\\", "/")]
    image = full_path(folder_of(case.images[0]))
    for folder in [image] * image.is_dir() + [image.parent]:
        own = ("", _stem(image.name), folded(folder.name))
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        if paths := [path for path in files if prefix_of(path.name, prior) in own]:
            return paths
    return []


def read_prior(path: Path, case: Case, options: DataOptions) -> np.ndarray:
    """(P, *S) probabilities of the foreground classes, on the case's grid."""
    grid = case.geometry.file_grid(case.image.shape[1:])
    if path.suffix == ".npz":
        raster = Raster(_nnunets(path, case, grid.shape), grid)
    else:
        raster = read_raster(path)
        raster = raster if options.exif is False else as_shown(raster)
    values = raster.values
    if raster.palette is not None or (raster.colour and (values[:3] != values[0]).any()):
        raise DiffosegError("is a picture in colour.", _FIX, path)
    values = values[:1] if raster.colour else values
    low, high = float(values.min()), float(values.max())
    # An 8-bit file that stays low could as well hold labels.
    if values.dtype == np.uint8 and high > _MOST_LABELS:
        values = values / np.float32(255)
    elif not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise DiffosegError(f"runs from {low:.4g} to {high:.4g}.", _FIX, path)
    if len(values) > 1 and np.abs(values.sum(0, np.float32) - 1).max() < _ROUNDING:
        values = values[1:]  # The background's.
    moved = align(values, raster.grid, grid, path, mode=options.align, may_pad=False)
    prior = np.ascontiguousarray(case.geometry.from_file(moved), np.float32).clip(0, 1)
    _refuse_background(prior, case, path)
    return prior


def _refuse_background(prior: np.ndarray, case: Case, path: Path) -> None:
    marked = np.zeros(prior.shape[1:], bool)
    for mask in case.masks.values():
        marked |= mask > 0
    if marked.any() and not marked.all():
        for channel in prior:
            if channel.mean(where=~marked) > 0.5 > channel.mean(where=marked):
                raise DiffosegError(
                    "has a channel that is high outside the raters' masks and low inside them, "
                    "as the background's is.",
                    "Put the background's channel first, or leave it out.",
                    path,
                )


def _nnunets(path: Path, case: Case, shape: tuple[int, ...]) -> np.ndarray:
    """(K, i, j, k), from what nnU-Net's --save_probabilities writes. It states no position."""
    with decoding(path, "nnU-Net's probabilities"), np.load(path, allow_pickle=False) as file:
        values = file["probabilities"].transpose(0, 3, 2, 1)
    if values.shape[1:] != shape or case.path.is_dir() or file_kind(case.path) == "DICOM":
        raise DiffosegError(
            f"does not say where it lies, and is not of the very file {case.path.name}.",
            "Give the image file that nnU-Net was given, or save the probabilities as NIfTI.",
            path,
        )
    return values
