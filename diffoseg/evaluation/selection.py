"""Which cases of a data set are scored, and with which labels."""

from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.masks import MAX_CLASSES
from diffoseg.data.validation.survey import survey
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError


def select_cases(cohort: Cohort, split: str) -> list[Entry]:
    entries = cohort.select(split)
    if not entries:
        present = dict.fromkeys(entry.split for entry in cohort.entries)
        raise DiffosegError(
            f"has no cases in the split {split!r}.",
            f"Choose --split from: {', '.join(present)}, all.",
            cohort.path,
        )
    return entries


def labels_of(cohort: Cohort) -> tuple[int, ...]:
    """The labels of the whole data set, so that every split is averaged over the same classes."""
    if cohort.labels is not None:
        return cohort.labels
    found = survey(cohort, cohort.entries)
    if len(found.labels) > MAX_CLASSES:
        found.raise_problems()
    # A case that cannot be read stops the run when its turn comes, and only if it has one.
    if found.problems:
        log.warning(f"`diffoseg check` finds problems in this data, first:\n{found.problems[0]}")
    return found.labels if len(found.labels) > 1 else (0, 1)
