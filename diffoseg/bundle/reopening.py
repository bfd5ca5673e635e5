"""Opening data as a model's training opened it: the same cases, observers and split."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from diffoseg.bundle.patients import Patients, pattern_withheld, restored
from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.dataset import SPLITS, Dataset
from diffoseg.data.opening import DataSource, open_data
from diffoseg.data.options import DataOptions
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

_DECIDE_THE_SPLIT = frozenset({"fold", "folds", "split_seed", "cases", "patient"})


def named_in(*overrides: Overrides | None) -> set[str]:
    """The `data.` settings that the user gave, as dotted keys or as a section."""
    named = set()
    for each in filter(None, overrides):
        named |= {key.removeprefix("data.") for key in each if key.startswith("data.")}
        if isinstance(section := each.get("data"), Mapping):
            named |= set(section)
    return named


def reopen(
    source: DataSource,
    options: DataOptions,
    named: Collection[str],
    spec: ModelSpec,
    patients: Patients,
    candidate: str | None = None,
) -> Dataset:
    """Make good what the model's stored settings leave out, unless the user has `named` it."""
    missing = set(patients.withheld) - set(named)
    if "patient" in missing:
        raise pattern_withheld(source.path)
    options = restored(options, named, spec.config.data, patients, source.path)
    keep = patients.listed_among if "cases" in missing else None
    read = partial(
        open_data, source.path, real_only=source.real_only, candidate=candidate, keep=keep
    )
    if options.legend and "legend" not in named:
        labels = ", ".join(f"{name} {label}" for name, label in options.legend.items())
        log.info("Segments are matched by name with the model's legend: %s.", labels)
    if "observers" in named or not spec.config.data.structures:
        return read(options)
    return _with_known_observers(read, options, spec.fingerprint.raters, candidate)


def with_own_split(cohort: Dataset, patients: Patients, named: Collection[str]) -> Dataset:
    """A drawn split moves when patients come, go or get new ids. The model's must not."""
    if not _is_drawn(cohort) or _DECIDE_THE_SPLIT.intersection(named):
        return cohort
    by_case, by_patient = patients.splits_of(cohort.entries), dict[str, str]()
    seen = patients.seen_by_id(cohort.entries)
    unknown = (e for e in cohort.entries if e.id not in by_case and e.patient not in seen)
    by_case |= patients.splits_by_image(unknown)
    for entry in cohort.entries:
        if split := by_case.get(entry.id):
            other = by_patient.get(entry.patient, split)
            by_patient[entry.patient] = min(split, other, key=SPLITS.index)
    by_patient |= dict.fromkeys(seen, "train")
    if set(by_patient.values()) <= {"train"}:  # Other data, which at most shares some ids.
        return cohort
    return _moved(cohort, {e.id: by_patient.get(e.patient, e.split) for e in cohort.entries})


def with_exact_split(cohort: Dataset, patients: Patients) -> Dataset:
    """Case by case, as a run under way needs it."""
    return _moved(cohort, patients.splits_of(cohort.entries)) if _is_drawn(cohort) else cohort


def _is_drawn(cohort: Dataset) -> bool:
    return cohort.options.fold is not None or "drawn" in cohort.split_origin


def _moved(cohort: Dataset, splits: Mapping[str, str]) -> Dataset:
    # Where only validation patients were drawn, the data itself says who is for testing.
    is_test_drawn = cohort.options.fold is not None or cohort.split_origin.startswith("drawn")
    entries = []
    for entry in cohort.entries:
        split = splits.get(entry.id, entry.split)
        stays = not is_test_drawn and "test" in (split, entry.split)
        entries.append(entry if stays else replace(entry, split=split))
    if all(new.split == old.split for new, old in zip(entries, cohort.entries, strict=True)):
        return cohort
    return replace(cohort, entries=entries, split_origin="as the model was trained")


def _with_known_observers(
    read: Callable[[DataOptions], Dataset],
    options: DataOptions,
    raters: tuple[str, ...],
    candidate: str | None,
) -> Dataset:
    """Where the stored observers do not fit, try the model's raters, and then the new one alone.

    Models of format 4 or earlier took observers from names like GTV_ana, and stored none.
    """
    wanted = set(raters) if candidate is None else {candidate}
    problems: list[DiffosegError] = []
    cohort = None
    with collect(problems):
        cohort = read(options)
    if cohort is None or (wanted.isdisjoint(cohort.raters) and not options.observers):
        for observers in (raters, (candidate,)) if candidate else (raters,):
            with suppress(DiffosegError):
                other = read(options.updated({"observers": observers}))
                if not wanted.isdisjoint(other.raters):
                    log.info("Reading with data.observers=%s.", ",".join(observers))
                    return other
    raise_all(problems)
    return cast(Dataset, cohort)
