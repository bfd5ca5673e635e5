"""Which cases of a data set are scored, and with which labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.validation.survey import survey
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import raise_all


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
    cohort: Dataset, entries: Sequence[CaseFiles], check: Callable[[Case], object] | None = None
) -> Checked:
    """Run the checks of `diffoseg check`, and raise the problems that touch `entries`."""
    ids = {entry.id for entry in entries}

    def check_chosen(case: Case) -> None:
        if check is not None and case.id in ids:
            check(case)

    # The layouts that fix their labels are large public sets, with nothing to clash.
    read = cohort.entries if cohort.labels is None else entries
    found = survey(cohort, read, check=check_chosen, mixed=True)
    problems = [problem for entry in entries for problem in found.unreadable.get(entry.id, ())]
    raise_all(problems + [clash.problem for clash in found.across_cases if clash.cases & ids])
    if found.problems:
        log.warning(f"`diffoseg check` finds problems in other cases, first:\n{found.problems[0]}")
    labels = cohort.labels or (found.labels if len(found.labels) > 1 else (0, 1))
    return Checked(labels, (*cohort.warnings, *found.warnings), found.legend)
