"""Whether a model has seen the patients that it is scored on."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from diffoseg.bundle.patients import Patients
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource, open_inputs
from diffoseg.data.options import data_options
from diffoseg.data.profiles import DataProfile
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some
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
    cohort = reopen(replace(source, real_only=True), options, named, model.spec, patients)
    return with_own_split(cohort, patients, named)


def seen_patients(trained: Patients, cohort: Dataset, entries: Sequence[CaseFiles]) -> set[str]:
    """Those of `entries` that were learnt from, under whichever name the model knew them by."""
    seen = set(trained.seen(entries, cohort.entries))
    if cohort.options.patient is not None and None in trained.namings:
        # The pattern hides the names that the table, the headers or the folders give.
        with suppress(DiffosegError):
            plain = open_inputs(cohort.path, cohort.options)
            known = trained.seen_by_id(plain)
            cases = {entry.id for entry in plain if entry.patient in known}
            seen |= {entry.patient for entry in entries if entry.id in cases}
    return seen


def seen_warning(seen: Collection[str], entries: Sequence[CaseFiles]) -> str:
    count = len({entry.patient for entry in entries})
    return (
        f"The model was trained on {len(seen)} of the {count} patients scored "
        f"({some(sorted(seen), 3)}), so these scores are too good. Score patients it has not seen. "
        "Patients are matched by id and by image, so give different people different ids."
    )


def doubt_of_ids(
    trained: Patients, profile: DataProfile, cohort: Dataset, entries: Sequence[CaseFiles]
) -> str | None:
    """A warning, where the copies of a public data set name their patients in different ways."""
    scored = {entry.patient for entry in entries}
    if profile.public_ids is None or profile != cohort.profile:
        return None
    if trained.trained and trained.public_ids and all(map(profile.public_ids.fullmatch, scored)):
        return None
    if any(entry.patient in trained for entry in cohort.entries):
        return None
    return (
        f"The model was trained on {profile.name}, and this {profile.name} data's patient ids "
        "cannot be matched with its training patients'. It has probably seen some of them, so "
        "these scores may be too good."
    )
