"""Whether a model has seen the patients that it is scored on."""

from collections.abc import Sequence, Set

from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.identifiers import identity
from diffoseg.data.profiles import DataProfile
from diffoseg.utils.problems import some


def leakage_warning(
    trained: Set[str], profile: DataProfile, cohort: Cohort, entries: Sequence[Entry]
) -> str | None:
    """What to tell someone who scores `entries` with a model trained on the patients `trained`."""
    scored = {entry.patient for entry in entries}
    known = set(map(identity, trained))
    if seen := sorted(patient for patient in scored if identity(patient) in known):
        return (
            f"The model was trained on {len(seen)} of the {len(scored)} patients scored "
            f"({some(seen, 3)}), so these scores are too good. Score patients it has not seen. "
            "Patients are matched by id, so give different people different ids."
        )
    same_source = any(identity(entry.patient) in known for entry in cohort.entries)
    if profile.public_ids is None or profile != cohort.profile or same_source:
        return None
    if not (trained and all(map(profile.public_ids.fullmatch, scored | trained))):
        return (
            f"The model was trained on {profile.name}, and this {profile.name} data's patient ids "
            "cannot be matched with its training patients'. It has probably seen some of them, so "
            "these scores may be too good."
        )
    return None
