"""Whether a model has seen the patients that it is scored on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from diffoseg.bundle.patients import Patients
from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.options import data_options
from diffoseg.data.profiles import DataProfile
from diffoseg.data.source import DataSource
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides

if TYPE_CHECKING:
    from diffoseg.inference.model import Model


def cases_to_score(model: "Model", source: DataSource, overrides: Overrides | None) -> Cohort:
    """The real masks of `source`. A path is read and split as the model's data was."""
    from diffoseg.bundle.reopening import named_in, reopen, with_own_split  # This imports MONAI.

    if source.options is not None:
        return source.to_score(overrides)
    options, named = data_options(overrides, model.config.data), named_in(overrides)
    patients = model.training_patients
    cohort = reopen(replace(source, real_only=True), options, named, model.spec, patients)
    return with_own_split(cohort, patients, named)


def leakage_warning(
    trained: Patients, profile: DataProfile, cohort: Cohort, entries: Sequence[Entry]
) -> str | None:
    """What to tell someone who scores `entries` with a model trained on the patients `trained`."""
    scored = {entry.patient for entry in entries}
    if seen := trained.seen(entries, cohort.entries):
        return (
            f"The model was trained on {len(seen)} of the {len(scored)} patients scored "
            f"({some(seen, 3)}), so these scores are too good. Score patients it has not seen. "
            "Patients are matched by id and by image, so give different people different ids."
        )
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
