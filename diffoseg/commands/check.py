"""`diffoseg check`: read everything, describe it, and list every problem."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffoseg.data.dataset import SPLITS, Dataset
from diffoseg.data.opening import open_data
from diffoseg.data.options import data_options
from diffoseg.data.validation.survey import Survey
from diffoseg.utils.console import counted
from diffoseg.utils.files import StrPath
from diffoseg.utils.groups import Groups, why_no_groups
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides


@dataclass(frozen=True, repr=False)
class DataReport:
    """A data set and what reading it showed. `str` gives the summary."""

    dataset: Dataset
    survey: Survey

    def __repr__(self) -> str:
        rows = self._dataset_rows() + (self._survey_rows() if self.survey.cases else [])
        rows += _titled("Structures", self._structures())
        rows += _titled("Attributes", self._attributes())
        rows += _titled("Copies", list(self.survey.copies))
        rows += _titled("Skipped", list(self.dataset.skipped))
        rows += _titled("Unused masks", [str(path) for path in self.survey.unused])
        return "\n".join(f"{title:<13}{text}" for title, text in rows)

    def _attributes(self) -> list[str]:
        entries, lines = self.dataset.entries, []
        for name in dict.fromkeys(key for entry in entries for key in entry.attributes):
            groups = Groups.of(values := [entry.attributes.get(name, "") for entry in entries])
            if why := why_no_groups(values):
                lines.append(f"{name}: no groups, since it {why.cause}. {why.fix}")
                continue
            counts = Counter(map(groups.name_of, values))
            listed = some([f"{group} ({counts[group]})" for group in groups.names])
            lines.append(f"{name}: {listed}" + f"; missing in {counts['']}" * bool(counts[""]))
        return lines

    def _structures(self) -> list[str]:
        readings = [(r, own) for entry in self.dataset.entries for r, own in entry.drawn.items()]
        lines = []
        for name, spellings in self.dataset.spellings.items():
            lacking = Counter(rater for rater, own in readings if name not in own)
            missing = [f"{rater} in {counted(count, 'case')}" for rater, count in lacking.items()]
            others = [repr(spelling) for spelling in spellings if spelling != name]
            lines.append(
                f"{name}: {counted(len(readings) - lacking.total(), 'outline')}"
                + f", also written {', '.join(others)}" * bool(others)
                + f"; missing from {', '.join(missing)}" * bool(missing)
            )
        return lines

    def _dataset_rows(self) -> list[tuple[str, str]]:
        entries = self.dataset.entries
        cases = Counter(entry.split for entry in entries)
        patients = Counter({entry.patient: entry.split for entry in entries}.values())
        unread = len(entries) - len(self.survey.cases)
        odd = {"unreadable": unread, "synthetic": sum(bool(entry.source) for entry in entries)}
        splits = [
            f"{split}: {counted(cases[split], 'case')}, {counted(patients[split], 'patient')}"
            for split in SPLITS
            if cases[split]
        ]
        return [
            ("Layout", self.dataset.layout),
            ("Cases", ", ".join([str(len(entries)), *(f"{n} {k}" for k, n in odd.items() if n)])),
            ("Patients", str(patients.total())),
            *_titled("Splits", [self.dataset.split_origin, *splits]),
        ]

    def _survey_rows(self) -> list[tuple[str, str]]:
        cases, labels = self.survey.cases, self.survey.labels
        masks = Counter(rater for case in cases for rater in case.raters)
        empty = Counter(rater for case in cases for rater in case.empty)
        drawn = Counter(rater for case in cases for rater in case.model_made)
        raters = [
            f"{rater}: {counted(masks[rater], 'mask')}, {empty[rater]} empty"
            + (f", {drawn[rater]} model-made" if drawn[rater] else "")
            + (f", {len(cases) - masks[rater]} missing" if masks[rater] < len(cases) else "")
            for rater in self.dataset.raters
        ]
        classes = f"{len(labels)}, with the labels {', '.join(map(str, labels))}"
        kind = " (ranks by mask size, not people)" if self.dataset.ranked else ""
        usual = [case for case in cases if len(case.shape) == self.survey.spatial_dims]
        axes = " x ".join(("slices", "rows", "columns")[-self.survey.spatial_dims :])
        spacings = [case.spacing for case in usual if case.physical]
        ends = [end for case in cases if case.has_image for end in (*case.minimum, *case.maximum)]
        channels = counted(self.survey.channels, "channel") if ends else "masks only"
        return [
            *_titled("Raters", [f"{len(raters)}{kind}", *raters]),
            *_titled("Classes", [] if self.dataset.structures else [classes]),
            ("Images", f"{self.survey.spatial_dims}-D, {channels}"),
            ("Sizes", f"{_span([case.shape for case in usual])} ({axes})"),
            ("Spacing", f"{_span(spacings)} mm" if spacings else "not given"),
            *_titled("Intensities", [f"{min(ends):g} to {max(ends):g}"] if ends else []),
            ("Empty masks", f"{empty.total()} of {masks.total()}"),
        ]


def check(data: StrPath, *, overrides: Overrides | None = None) -> DataReport:
    """Read every case, and return a summary.

    Raises:
        DiffosegError: Listing every problem, each with its file, cause and fix.

    Example:
        >>> print(diffoseg.check("diffoseg-demo/phantoms"))  # doctest: +ELLIPSIS
        Layout       a folder per case
        Cases ...
    """
    report = inspect(data, overrides)
    report.survey.raise_problems()
    return report


def inspect(data: StrPath, overrides: Overrides | None) -> DataReport:
    """As `check`, but leaving the problems in the report."""
    dataset = open_data(data, data_options(overrides), need_images=False)
    return DataReport(dataset, Survey(dataset))


def _titled(title: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else title, line) for index, line in enumerate(lines)]


def _span(sizes: Sequence[Sequence[float]]) -> str:
    ends = (np.min(sizes, axis=0), np.max(sizes, axis=0))
    return " to ".join(dict.fromkeys(" x ".join(f"{side:g}" for side in end) for end in ends))
