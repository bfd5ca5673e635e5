"""Cases prepared once for a run: in memory up to a limit, and on disk beyond it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai.transforms import Compose

from diffoseg.bundle.pipeline import preprocessing, transformed
from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.training.habits import marked_areas
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.console import progress

_LESION_POINTS = 64


def read_once(cohort: Cohort, limit_bytes: float) -> Cohort:
    """Training cases that are read, as far as they fit, are kept until they are next asked for."""
    kept: dict[str, Case] = {}

    def load(entry: Entry) -> Case:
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

    It lasts for one command, so it cannot serve a file that has since changed.

    Attributes:
        points: For each case, some pixels that a rater marked, (P, axes).
        areas: For each case, how many pixels each rater marked, (M,).
    """

    def __init__(
        self, entries: Sequence[Entry], spec: ModelSpec, folder: Path, limit_bytes: float
    ) -> None:
        self.ids = [entry.id for entry in entries]
        self.points: list[np.ndarray] = []
        self.areas: list[np.ndarray] = []
        self.bytes_in_memory = 0
        self._folder = folder
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        steps = preprocessing(spec, position=False).build()
        for index, entry in enumerate(progress(entries, "Preparing cases")):
            image, raters = _prepared(entry.load(), steps, spec.fingerprint)
            self.points.append(_lesion_points(raters))
            self.areas.append(marked_areas(raters))
            if self.bytes_in_memory + image.nbytes + raters.nbytes <= limit_bytes:
                self.bytes_in_memory += image.nbytes + raters.nbytes
                self._held[index] = image, raters
                continue
            folder.mkdir(parents=True, exist_ok=True)
            for path, array in zip(self._paths(index), (image, raters), strict=True):
                np.save(path, array)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, raters = self.arrays(index)
        return torch.from_numpy(image), torch.from_numpy(raters)

    def arrays(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        # Mapping reads only the patch that is cut, and holds nothing once that is copied.
        image, raters = self._held.get(index) or (
            np.load(path, mmap_mode="c") for path in self._paths(index)
        )
        return image, raters

    def _paths(self, index: int) -> Iterator[Path]:
        return (self._folder / f"{index}-{part}.npy" for part in ("image", "raters"))


def _prepared(
    case: Case, steps: Compose, fingerprint: DatasetFingerprint
) -> tuple[np.ndarray, np.ndarray]:
    image = transformed(steps, {"image": case})["image"].as_subclass(torch.Tensor)
    raters = torch.from_numpy(case.stack(fingerprint.raters, fingerprint.labels))
    raters = resample_masks(raters, image.shape[1:])
    return image.half().numpy(), raters.numpy()


def _lesion_points(raters: np.ndarray) -> np.ndarray:
    marked = np.flatnonzero(raters.max(0) > 0)
    chosen = marked[np.linspace(0, len(marked) - 1, min(len(marked), _LESION_POINTS)).astype(int)]
    return np.stack(np.unravel_index(chosen, raters.shape[1:]), axis=1).astype(np.int32)
