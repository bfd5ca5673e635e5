"""Whether a model has seen the patients that it is scored on."""

import re
from collections.abc import Sequence, Set

from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort
from diffoseg.utils.problems import some

_LIDC_ID = re.compile(r"LIDC-IDRI-\d{4}")


def leakage_warning(
    trained: Set[str], trained_on_lidc: bool, cohort: Cohort, entries: Sequence[Entry]
) -> str | None:
    """What to tell someone who scores `entries` with a model trained on the patients `trained`."""
    scored = {entry.patient for entry in entries}
    if seen := sorted(scored & trained):
        return (
            f"The model was trained on {len(seen)} of the {len(scored)} patients scored "
            f"({some(seen, 3)}), so these scores are too good. Score patients it has not seen. "
            "Patients are matched by id, so give different people different ids."
        )
    same_source = any(entry.patient in trained for entry in cohort.entries)
    public_ids = trained and all(_LIDC_ID.fullmatch(patient) for patient in scored | trained)
    if trained_on_lidc and cohort.lidc and not (same_source or public_ids):
        return (
            "The model was trained on LIDC, and this LIDC data's patient ids cannot be matched "
            "with its training patients'. It has probably seen some of them, so these scores may "
            "be too good."
        )
    return None
