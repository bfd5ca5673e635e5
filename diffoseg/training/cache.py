"""Cases prepared once for a run: in memory up to a limit, and on disk beyond it."""

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from monai.transforms import Compose

from diffoseg.bundle.pipeline import preprocessing, transformed
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config.dataset import DatasetFingerprint
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.boxes import round_up
from diffoseg.utils.console import progress
from diffoseg.utils.labels import MISSING

_LESION_POINTS = 64
_ALIGNMENT = 64


def read_once(cohort: Dataset, limit_bytes: float) -> Dataset:
    """Training cases that are read, as far as they fit, are kept until they are next asked for."""
    kept: dict[str, Case] = {}

    def load(entry: CaseFiles) -> Case:
        nonlocal limit_bytes
        if entry.id in kept:
            return kept.pop(entry.id)
        case = entry.load()
        limit_bytes -= case.image.nbytes + len(case.raters) * case.image[0].size
        if limit_bytes >= 0:
            kept[entry.id] = case
        return case

    entries = [
        replace(entry, load=partial(load, entry)) if entry.split == "train" else entry
        for entry in cohort.entries
    ]
    return replace(cohort, entries=entries)


class CaseCache:
    """`cache[i]` is a normalised image (C, *S) and its raters' classes (M, *S).

    It lasts for one command, so it cannot serve a file that has since changed. What goes
    to disk lies in a file with no name, so that not even a kill leaves images in `folder`.

    Attributes:
        points: For each case, some pixels that a rater marked, (P, axes).
        areas: For each case, how many pixels each rater marked, (M,).
    """

    def __init__(
        self, entries: Sequence[CaseFiles], spec: ModelSpec, folder: Path, limit_bytes: float
    ) -> None:
        self.ids = [entry.id for entry in entries]
        self.points: list[np.ndarray] = []
        self.areas: list[np.ndarray] = []
        self.bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._places: dict[int, list[tuple[np.dtype, int, tuple[int, ...]]]] = {}
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        steps = preprocessing(spec, position=False).build()
        for index, entry in enumerate(progress(entries, "Preparing cases")):
            image, raters = _prepared(entry.load(), steps, spec.fingerprint)
            self.points.append(_lesion_points(raters))
            self.areas.append(marked_areas(raters))
            if self.bytes_in_memory + image.nbytes + raters.nbytes <= limit_bytes:
                self.bytes_in_memory += image.nbytes + raters.nbytes
                self._held[index] = image, raters
            else:
                self._places[index] = [self._store(array, folder) for array in (image, raters)]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, raters = self.arrays(index)
        return torch.from_numpy(image), torch.from_numpy(raters)

    def arrays(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        # Mapping reads only the patch that is cut, and holds nothing once that is copied.
        if self._file is None or index in self._held:
            return self._held[index]
        image, raters = (
            np.memmap(self._file, dtype, "c", offset, shape)
            for dtype, offset, shape in self._places[index]
        )
        return image, raters

    def _store(self, array: np.ndarray, folder: Path) -> tuple[np.dtype, int, tuple[int, ...]]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        # An odd offset would leave the next array's numbers unaligned.
        offset = self._file.seek(round_up(self._file.tell(), _ALIGNMENT))
        self._file.write(np.ascontiguousarray(array).data)
        self._file.flush()
        return array.dtype, offset, array.shape


def _prepared(
    case: Case, steps: Compose, fingerprint: DatasetFingerprint
) -> tuple[np.ndarray, np.ndarray]:
    image = transformed(steps, {"image": case})["image"].as_subclass(torch.Tensor)
    raters = torch.from_numpy(case.stack(fingerprint.raters, fingerprint.labels))
    raters = resample_masks(raters, image.shape[1:])
    return image.half().numpy(), raters.numpy()


def marked_areas(raters: np.ndarray) -> np.ndarray:
    """(M, *S) classes -> (M,) counts of foreground pixels. NaN for a rater who is missing."""
    return np.array([np.nan if m.flat[0] == MISSING else np.count_nonzero(m) for m in raters])


def _lesion_points(raters: np.ndarray) -> np.ndarray:
    marked = np.flatnonzero(raters.max(0) > 0)
    chosen = marked[np.linspace(0, len(marked) - 1, min(len(marked), _LESION_POINTS)).astype(int)]
    return np.stack(np.unravel_index(chosen, raters.shape[1:]), axis=1).astype(np.int32)
