"""Which cases a new rater is learnt from, and what the frozen network draws on each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.patients import image_digest
from diffoseg.bundle.reopening import named_in, reopen, with_own_split
from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options
from diffoseg.metrics.functional import dice_matrix
from diffoseg.model import Model
from diffoseg.named_raters.correction import WorkingGrid, window_of
from diffoseg.named_raters.rater import NamedRater, Outline
from diffoseg.training.budget import Budget
from diffoseg.transforms.lesion_crops import Crops, crop_around, lesions_in
from diffoseg.transforms.preprocessing import exceeds
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import identity
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

_MOST_SLICES = 8
# The model's own choice of raters says nothing about data with a new one.
EVERY_RATER = {"data.raters": ()}
_ENOUGH_CASES, _MOST_CASES = 5, 30
_FEW_PATIENTS = 10
_READING_SHARE = 0.4


@dataclass(frozen=True)
class Example:
    """A case on the model's grid, cut down to what a correction can reach.

    Attributes:
        outlines: By the position of each rater that the network knows, and None for the panel.
        digest: Of the whole image, as it was read.
    """

    id: str
    patient: str
    image: Tensor
    truth: Tensor
    outlines: dict[int | None, Outline]
    digest: str | None

    def dice(self, rater: NamedRater, grid: WorkingGrid) -> float:
        """Of the mask that `segment` gives for `rater`."""
        known, mask = self.outlines[rater.start].best(rater.misses), torch.zeros_like(self.truth)
        rater.correction.paint(mask, known, self.image, grid)
        return float(dice_matrix(mask[None, None], self.truth[None, None], grid.num_classes))


def example_of(case: Case, rater: str, model: Model, seed: int) -> Example:
    digest = image_digest(case)
    grid, case = model.grid, _centred_on_outline(case, rater, model.spec)
    prepared = model.prepare(case)
    inputs = prepared.inputs[0]
    truth = torch.from_numpy(case.stack([rater], model.labels))
    truth = resample_masks(truth, inputs.shape[1:])[0].to(torch.uint8)
    if truth.ndim > grid.dims:
        slices = _telling_slices(truth)
        inputs, truth = inputs[:, slices], truth[slices]
    prepared = replace(prepared, inputs=inputs[None], output_size=truth.shape)
    prepared.identities = [(model.inferer.digest(inputs), 0)]
    outlines = {
        start: Outline.of(model.votes(prepared, NamedRater(start), None, seed)[0], grid.num_classes)
        for start in (*range(len(model.trained_raters)), None)
    }
    masks = [truth, *(outline.mask for outline in outlines.values())]
    marked = np.logical_or.reduce([mask.numpy() > 0 for mask in masks])
    marked = marked.reshape(-1, *marked.shape[-grid.dims :]).any(0)
    box = (slice(None),) * (truth.ndim - grid.dims) + window_of(marked, grid)
    cut = {start: replace(own, mask=own.mask[box].clone()) for start, own in outlines.items()}
    image = inputs[: grid.channels, *box].clone()
    return Example(case.id, case.patient, image, truth[box].clone(), cut, digest)


def _telling_slices(truth: Tensor) -> list[int]:
    """A few slices, evenly spaced among the marked ones."""
    marked = truth.flatten(1).any(1).nonzero()[:, 0].tolist() or list(range(len(truth)))
    count = min(len(marked), _MOST_SLICES)
    return [marked[(2 * n + 1) * len(marked) // (2 * count)] for n in range(count)]


def _centred_on_outline(case: Case, rater: str, spec: ModelSpec) -> Case:
    """The slices of the largest outline, cut as `--at` cuts them. A crop is left as it is."""
    if spec.dims != 2 or not (spec.largest_crop and exceeds(case.image.shape, spec.largest_crop)):
        return case
    largest = max(lesions_in(case.masks[rater]), key=lambda lesion: lesion.size, default=None)
    if largest is None:
        raise DiffosegError(
            f"the mask by {rater!r} is empty, so nothing says where in this scan to look.",
            "Remove the case, or give a crop centred on what the rater passed over.",
            case.path,
        )
    return crop_around(case.with_raters({rater: rater}), largest, Crops(case, spec.fingerprint))


def open_cases(
    data: StrPath, model: Model, overrides: Overrides | None, rater: str | None = None
) -> Dataset:
    """`data`, read with the model's settings. A few patients are not cut into its folds."""
    base = data_options(EVERY_RATER | {"data.rank": None}, model.config.data)
    whole = data_options(overrides, data_options({"data.fold": None}, base))
    source, named = DataSource(Path(data), real_only=True), named_in(overrides)
    patients = model.training_patients
    cohort = reopen(source, whole, named, model.spec, patients, rater)
    if _is_small(cohort):
        return cohort
    if whole != data_options(overrides, base):
        cohort = reopen(source, data_options(overrides, base), named, model.spec, patients, rater)
    as_trained = with_own_split(cohort, patients, named)
    return as_trained if as_trained.select("train") else cohort


def masks_named(cohort: Dataset, rater: str) -> str:
    """The name that the new rater's masks have in the data."""
    if not cohort.raters:
        raise_all(cohort.problems)
        raise DiffosegError(
            "holds no masks.", "`diffoseg check` shows how it is read.", cohort.path
        )
    if same := [name for name in cohort.raters if identity(name) == identity(rater)]:
        return same[0]
    if len(cohort.raters) != 1:
        raise DiffosegError(
            f"has masks by {counted(len(cohort.raters), 'rater')}, and none is {rater!r}.",
            f"{suggest(rater, cohort.raters)} "
            f"To learn one of them as {rater!r}, add --set data.raters=NAME.",
            cohort.path,
        )
    log.info("The only masks are named %r, so they are taken as %r's.", cohort.raters[0], rater)
    return cohort.raters[0]


def learnable(cohort: Dataset) -> list[CaseFiles]:
    """The train split. A small set also gives the cases that nobody asked to hold out."""
    splits = {"train"}
    if _is_small(cohort) and cohort.split_origin.startswith("drawn"):
        splits |= {"val", "test"}
    elif len(cohort.select("train")) < _ENOUGH_CASES or (
        _is_small(cohort) and "drawn" in cohort.split_origin
    ):
        splits.add("val")
    entries = [entry for entry in cohort.entries if entry.split in splits]
    if unused := Counter(entry.split for entry in cohort.entries if entry.split not in splits):
        sizes = " and ".join(counted(n, f"{split} case") for split, n in unused.items())
        log.info("Not learning from %s (%s).", sizes, cohort.split_origin)
    return entries


def gather(cohort: Dataset, name: str, model: Model, budget: Budget, seed: int) -> list[Example]:
    """Examples from the cases that `name` read, as many as are worth their time."""
    examples: list[Example] = []
    problems: list[DiffosegError] = []
    entries = _patients_in_turn(learnable(cohort), seed)
    for done, entry in enumerate(progress(entries, "Drawing the known raters")):
        late = budget.iterations is None and budget.elapsed > _READING_SHARE * budget.seconds
        enough = len(examples) >= (_ENOUGH_CASES if late else _MOST_CASES)
        if enough and any(example.truth.any() for example in examples):
            left = counted(len(entries) - done, "case")
            log.info("Learning from %d cases, and leaving %s unread.", len(examples), left)
            break
        with collect(problems):
            if name in (case := entry.load()).masks:
                examples.append(example_of(case, name, model, seed))
    raise_all(problems)
    if not examples:
        fix = "Put some of that rater's cases in the train split."
        raise DiffosegError(f"no case to learn from has a mask by {name!r}.", fix, cohort.path)
    if not any(example.truth.any() for example in examples):
        raise DiffosegError(
            f"every mask by {name!r} is empty, so there is no outline to learn from.",
            "Give cases on which this rater outlined something.",
            cohort.path,
        )
    return sorted(examples, key=lambda example: example.id)


def _is_small(cohort: Dataset) -> bool:
    return len({entry.patient for entry in cohort.entries}) <= _FEW_PATIENTS


def _patients_in_turn(entries: Sequence[CaseFiles], seed: int) -> list[CaseFiles]:
    """Shuffled, with one case of every patient before anyone's second."""
    earlier: Counter[str] = Counter()
    turns = []
    for index in np.random.default_rng(seed).permutation(len(entries)):
        earlier[entries[index].patient] += 1
        turns.append((earlier[entries[index].patient], entries[index]))
    return [entry for _, entry in sorted(turns, key=lambda turn: turn[0])]
