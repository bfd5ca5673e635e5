"""The data that `augment` starts from: checked against the generator, with every attribute."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffoseg.bundle.patients import image_digest
from diffoseg.bundle.reopening import reopen, with_own_split
from diffoseg.counterfactuals.editing import Editor
from diffoseg.counterfactuals.probes import measurements
from diffoseg.counterfactuals.record import GeneratorRecord, case_key
from diffoseg.counterfactuals.variables import values_of
from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import DataOptions
from diffoseg.data.validation.survey import CaseStats, Survey
from diffoseg.evaluation.selection import select_cases
from diffoseg.utils.console import counted, errors_only, log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

PREDICTED = "predicted "
_OTHER_DATA = "Give the data that the generator was trained on, or train one on this."


def open_cohort(
    record: GeneratorRecord, data: Path, options: DataOptions, named: Collection[str]
) -> tuple[Dataset, Dataset]:
    """All of the data and what is real of it, split as they were for the generator."""

    def opened(*, real_only: bool) -> Dataset:
        source = DataSource(data, real_only=real_only)
        dataset = reopen(source, options, named, record.spec, record.patients)
        return with_own_split(dataset, record.patients, named)

    whole = opened(real_only=False)
    if not any(entry.source or entry.raters(model_made=True) for entry in whole.entries):
        return whole, whole
    # Opened again, because a model-made mask must not decide a real one's rank.
    with errors_only():
        return whole, opened(real_only=True)


class Cohort:
    """Reads every case once.

    Attributes:
        dataset: The whole data. Where it gives a real case no attributes, that has those which the
            generator remembers.
        training, patients: The real cases that others are made from, and whose they are.
        known, values: Their variables, with NaN where one is missing, and with it predicted.
        measured: Their `measurements`.
        predicted: By id, the values that were missing, each under PREDICTED and its name.
    """

    def __init__(self, whole: Dataset, dataset: Dataset, editor: Editor) -> None:
        record, images, measured = editor.record, {}, {}
        select_cases(dataset, "train")

        def note(case: Case) -> None:
            images[case.id], measured[case.id] = image_digest(case), measurements(case)

        survey = Survey(dataset, check=note)
        survey.raise_problems()
        _refuse_other_data(record, dataset, survey)
        learnt = set(record.patients.images)
        held_out = [entry for entry in whole.entries if entry.split != "train"]
        seen = {entry.patient for entry in held_out if images.get(entry.id) in learnt}
        if seen := seen | record.patients.seen_by_id(held_out):
            raise DiffosegError(
                f"holds out {some(sorted(seen), 3)}, whom the generator learnt from, so scores "
                "would flatter a model that trains on its cases.",
                "Keep the split that the generator had, or train one on this split.",
                dataset.path,
            )
        real = {}
        for entry, case in zip(dataset.entries, survey.cases, strict=True):
            own = {**record.known.get(case_key(case, images), {}), **entry.attributes}
            own |= {
                v.name: v.text_of(measured[entry.id][0]) for v in record.variables if v.measured
            }
            real[entry.id] = replace(entry, attributes=own)
        entries = [replace(e, attributes=real.get(e.id, e).attributes) for e in whole.entries]
        self.dataset = replace(whole, entries=entries)
        self.training = replace(dataset, entries=[*real.values()]).select("train")
        self.patients = [entry.patient for entry in self.training]
        self.measured = np.array([measured[entry.id] for entry in self.training])
        self.known = np.array([values_of(record.variables, e.attributes) for e in self.training])
        self.values, self.predicted = self.known.copy(), dict[str, dict[str, str]]()
        lacking = np.flatnonzero(np.isnan(self.known).any(1)).tolist()
        for row in progress(lacking, "Predicting attributes"):
            predicted = editor.predicted(self.training[row].load())
            self.values[row] = np.where(np.isnan(self.known[row]), predicted, self.known[row])
            each = zip(record.variables, predicted, np.isnan(self.known[row]), strict=True)
            own = {PREDICTED + v.name: v.text_of(value) for v, value, is_new in each if is_new}
            self.predicted[self.training[row].id] = own
        if lacking:
            log.info(
                f"Missing attributes are predicted for {counted(len(lacking), 'training case')}."
            )


def _refuse_other_data(record: GeneratorRecord, dataset: Dataset, survey: Survey) -> None:
    window, cases = record.window, [case for case in survey.cases if case.split == "train"]
    raters = sorted({rater for case in cases for rater in case.raters} - set(window.raters))
    labels = () if window.structures else sorted(set(survey.labels) - set(window.labels))
    differences = {
        f"{survey.spatial_dims}-D images": survey.spatial_dims != len(window.sides),
        counted(survey.channels, "channel"): survey.channels != len(window.centre),
        f"the raters {some(raters)}": raters,
        f"the labels {some(labels)}": labels,
        f"the structures {some(dataset.structures)}": dataset.structures != window.structures,
        "intensities on another scale": any(_is_out_of_range(record, case) for case in cases),
    }
    if unlike := next((words for words, differs in differences.items() if differs), None):
        raise DiffosegError(
            f"has {unlike}, unlike the generator's data.", _OTHER_DATA, dataset.path
        )


def _is_out_of_range(record: GeneratorRecord, case: CaseStats) -> bool:
    low, high = min(record.window.low), max(record.window.high)
    is_beyond = min(case.minimum) < 2 * low - high or max(case.maximum) > 2 * high - low
    return is_beyond and not record.window.usual_deviation
