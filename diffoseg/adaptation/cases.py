"""Which masks of a data set a new rater is learnt from."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diffoseg.adaptation.examples import Example, example_of
from diffoseg.bundle.reopening import named_in, reopen, with_own_split
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options
from diffoseg.data.validation.survey import survey
from diffoseg.model import Model
from diffoseg.training.budget import Budget
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import identity
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

# The model's own choice of raters says nothing about data with a new one.
EVERY_RATER = {"data.raters": ()}
_ENOUGH_CASES, _MOST_CASES = 5, 30
_FEW_PATIENTS = 10
_READING_SHARE = 0.4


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


def check(cohort: Dataset) -> None:
    """As `train` checks its data, except that slices may lie among volumes."""
    cohort = cohort.as_classes()
    survey(cohort, cohort.entries, mixed=True, as_classes=True).raise_problems()


def seen_in_training(examples: Sequence[Example], model: Model) -> set[str]:
    """The patients that the model had learnt from before."""
    patients = model.training_patients
    by_image = {example.patient for example in examples if example.digest in patients.images}
    return patients.seen_by_id(examples) | by_image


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
