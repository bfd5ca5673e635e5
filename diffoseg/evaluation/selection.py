"""Which cases are scored, with the patients and splits that the model had, and which labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from diffoseg.bundle.patients import pattern_withheld, restored
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options, data_settings
from diffoseg.data.validation.survey import Survey
from diffoseg.evaluation.authorship import GROUPING, Origin
from diffoseg.evaluation.locating import predicted_cases
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import raise_all
from diffoseg.utils.settings import Overrides

if TYPE_CHECKING:
    from diffoseg.model import Model


def cases_to_score(model: "Model", source: DataSource, overrides: Overrides | None) -> Dataset:
    """The real masks of `source`. A path is read and split as the model's data was."""
    from diffoseg.bundle.reopening import named_in, reopen, with_own_split  # This imports MONAI.

    if source.options is not None:
        return source.to_score(overrides)
    options, named = data_options(overrides, model.config.data), named_in(overrides)
    patients = model.training_patients
    if "attributes" in set(patients.withheld) - named:
        log.info("A model keeps no table. To split scores by yours, --set data.attributes again.")
    cohort = reopen(replace(source, real_only=True), options, named, model.spec, patients)
    return with_own_split(cohort, patients, named)


def cases_for_saved(
    folder: Path, source: DataSource, split: str | None, overrides: Overrides | None
) -> Dataset:
    """As `cases_to_score` gives them to `evaluate`, if `predict` saved the masks."""
    noted = [Origin.of(path) for path in predicted_cases(folder).values()]
    # The raters' named segments are numbered as the model's masks are.
    settings = ({"data.legend": noted[0].legend} if noted[0].legend else {}) | dict(overrides or {})
    origins = {each.author: each for each in noted if each.model}
    if not origins or source.options is not None:
        return source.to_score(settings, need_images=False, leave_out=folder)
    from diffoseg.bundle.reopening import named_in, with_own_split  # Imports MONAI.

    named, records = named_in(overrides), [origin.record() for origin in origins.values()]
    groupings = [
        record.config.data.model_dump(include=set(GROUPING)) if record else origin.grouping
        for origin, record in zip(origins.values(), records, strict=True)
    ]
    withheld = {key for origin in origins.values() for key in origin.withheld} - named
    if "patient" in withheld:
        raise pattern_withheld(source.path)
    # Other data may have too few patients for the model's folds, so they count only if asked for.
    is_split = split not in (None, "all")
    keys = [key for key in GROUPING if key not in named and (is_split or key == "patient")]
    options = data_options(settings, data_options(_shared(groupings, keys, folder)))
    record = next(filter(None, records), None)
    if record and "legend" in withheld:
        others = {"rename", *named}
        options = restored(options, others, record.config.data, record.patients, source.path)
    elif "legend" in withheld:
        raise DiffosegError(
            f"its model is no longer at {next(iter(origins.values())).model}, and only that "
            "knows the labels of the segments that are named after patients.",
            "Put it back, or give the data.legend that it was trained with.",
            folder,
        )
    own = record.patients if record and is_split and len(records) == 1 else None
    if own and "cases" in set(own.withheld) - named:
        source = replace(source, keep=own.listed_among)
    cohort = source.to_score(data_settings(options), need_images=False, leave_out=folder)
    return with_own_split(cohort, own, named) if own else cohort


def _shared(
    groupings: Sequence[Mapping[str, Any]], keys: Sequence[str], folder: Path
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in keys:
        for value in (each[key] for each in groupings if key in each):
            if (first := settings.setdefault(f"data.{key}", value)) != value:
                fix = "Give the one that fits this data with --set data.patient=PATTERN."
                raise DiffosegError(
                    f"holds the masks of models with different data.{key}: {first} and {value}.",
                    fix if key == "patient" else "Leave --split out to score every saved case.",
                    folder,
                )
    return settings


def select_cases(cohort: Dataset, split: str) -> list[CaseFiles]:
    entries = cohort.select(split)
    if not entries:
        present = dict.fromkeys(entry.split for entry in cohort.entries)
        raise DiffosegError(
            f"has no cases in the split {split!r}.",
            f"Choose --split from: {', '.join(present)}, all.",
            cohort.path,
        )
    return entries


class Checked(NamedTuple):
    """Attributes:
    labels: Those of the whole data set, so that every split is averaged over the same classes.
    warnings: Already logged, for a report to repeat.
    """

    labels: tuple[int, ...]
    warnings: tuple[str, ...]
    legend: Mapping[int, set[str]]


def check_cases(
    cohort: Dataset,
    entries: Sequence[CaseFiles],
    check: Callable[[Case], object] | None = None,
    title: str = "Checking",
) -> Checked:
    """Run the checks of `diffoseg check`, and raise the problems that touch `entries`."""
    ids = {entry.id for entry in entries}

    def check_chosen(case: Case) -> None:
        if check is not None and case.id in ids:
            check(case)

    # The layouts that fix their labels are large public sets, with nothing to clash.
    read = cohort.entries if cohort.labels is None else entries
    found = Survey(cohort, read, check=check_chosen, mixed=True, title=title)
    problems = [problem for entry in entries for problem in found.unreadable.get(entry.id, ())]
    raise_all(problems + [clash.problem for clash in found.across_cases if clash.cases & ids])
    if found.problems:
        log.warning(f"`diffoseg check` finds problems in other cases, first:\n{found.problems[0]}")
    labels = cohort.labels or (found.labels if len(found.labels) > 1 else (0, 1))
    return Checked(labels, (*cohort.warnings, *found.warnings), found.legend)
