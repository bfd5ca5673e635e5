"""`calibrate`: fit a model's bands, reviewer and ranges of volume to patients it never saw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.bands import LEVELS, Bands, conformal_limit, level_index, patients_needed
from diffoseg.bundle.patients import Patients, image_digest
from diffoseg.bundle.record import Calibration, OutlineCalibration, read_record
from diffoseg.bundle.writing import MODEL, MODEL_FILES, PROMPTS, write_copy
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.evaluation.authorship import doubt_of_ids, seen_patients
from diffoseg.evaluation.selection import cases_to_score, check_cases, select_cases
from diffoseg.io.regions import members
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.named_raters.rater import save_raters
from diffoseg.nodules.calibrating import VolumeErrors, fitted_ranges, scanned_twice
from diffoseg.nodules.measuring import Volume
from diffoseg.outputs import Output
from diffoseg.panel import FOREGROUND
from diffoseg.reviewing.reference import Reference
from diffoseg.reviewing.reviewer import LEVEL, Reading, fitted_reviewer
from diffoseg.reviewing.scorer import Examples
from diffoseg.reviewing.subjects import Subject, kind_of, structures_for, subjects_in
from diffoseg.training.run_folder import check_place_for_copy
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import COVERAGE, SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides

# Few outlines are each spoilt several times: towards so many in all, within so many pixels.
_EXAMPLES, _PIXELS, _MOST_REPEATS = 600, 2**24, 16
_MOST_TRAINING_LESIONS, _MOST_RESCANS = 300, 200
_MORE = "Give more patients that the model was not trained on."


def calibrate(
    model: Model | StrPath,
    data: StrPath,
    *,
    out: StrPath,
    coverage: float = COVERAGE,
    split: str | None = None,
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> Model:
    """Write a copy of `model` that gives bands and reviews outlines, and return it.

    Its masks do not change. A model that outlines the lesion at a point also gets its ranges of
    volume, if `data` holds volumes. Training patients are never used to set a level.

    Args:
        coverage: The level that bands must reach. They get every level that the patients allow.
        split: The cases to use. By default all but the test split, which stays for checking.
        overrides: `data.` settings, over those that the model was trained with.

    Example:
        >>> model = diffoseg.calibrate("diffoseg-demo/run", "diffoseg-demo/phantoms", out="sure")
        >>> list(model.outlines.by_kind)
        ['2-D images']
    """
    needed = patients_needed(max(LEVELS[level_index(coverage)], LEVEL))
    seed = whole_number("seed", seed, least=0)
    base = load(model, device=device)
    check_place_for_copy(Path(out), base.path)
    with Output(out, MODEL, force=force) as output:
        output.replace([*MODEL_FILES, PROMPTS])
        cohort = cases_to_score(base, DataSource.of(data), overrides)
        training, held_out = _held_out(base, cohort, split, needed)
        check_cases(cohort, held_out)
        names = structures_for(base, cohort)
        if len(names) == len(members(base.labels, base.structures)) > 1:
            names[FOREGROUND] = FOREGROUND
        evidence = Evidence(base, names, np.random.default_rng(seed))
        for entry in progress(held_out, "Calibrating"):
            evidence.add(entry.load(), len(held_out))
        record = read_record(base.path).shareable(e.patient for e in cohort.entries)
        fitted = evidence.calibration(coverage, seed, record.patients, cohort.path)
        changes: dict[str, Any] = {"outlines": record.outlines | {evidence.kind: fitted}}
        if evidence.errors:
            changes["calibration"] = evidence.ranges(training)
        with output.writing() as folder:
            save_raters(folder, base.adapted.values())
            write_copy(folder, record.model_copy(update=changes), base.network, output, base.path)
    for name, widths in fitted.widths.items():
        title = name or "All structures together"
        log.info(
            "%s: bands of up to %.0f%%, in %s.", title, 100 * LEVELS[len(widths) - 1], evidence.kind
        )
    return load(output.folder, device=base.device, backbone=base.network.options.user_backbone)


def _held_out(
    model: Model, cohort: Dataset, split: str | None, needed: int
) -> tuple[list[CaseFiles], list[CaseFiles]]:
    """The cases of patients that the model was trained on, and those to calibrate on."""
    every, trained = cohort.select("all"), model.training_patients
    seen = seen_patients(trained, cohort, every)
    if not seen and doubt_of_ids(trained, model.profile, cohort, every):
        cause = "its patients' ids cannot be matched with those that the model was trained on."
        raise DiffosegError(cause, "Name them as the model's training data did.", cohort.path)
    unseen = [entry for entry in every if entry.patient not in seen]
    chosen = [e for e in select_cases(cohort, split or "all") if e.patient not in seen]
    # A split that was drawn for other data than the model's means nothing.
    if split is None and (seen or "drawn" not in cohort.split_origin):
        chosen = [entry for entry in chosen if entry.split != "test"]
    count, most = (len({entry.patient for entry in each}) for each in (chosen, unseen))
    if count < needed:
        raise DiffosegError(
            f"calibrating at this level needs {needed} patients that the model was not trained "
            f"on, and {'the split has' if most > count else 'there are only'} {count}.",
            f"Pass --split all to use all {most}." if most >= needed else _MORE,
            cohort.path,
        )
    log.info(
        f"Calibrating on {counted(len(chosen), 'case')} of {counted(count, 'patient')}. Left out: "
        f"{counted(len(seen), 'training patient')}, and {most - count} of other splits."
    )
    return [entry for entry in every if entry.patient in seen], chosen


class Evidence:
    """How real outlines differ from the panel's. No image is kept."""

    def __init__(self, model: Model, names: dict[str, str], random: np.random.Generator) -> None:
        self._model, self._names, self._random = model, names, random
        self.kind, self._images = "", dict[str, str]()
        self.widths: dict[str, list[tuple[float, str]]] = defaultdict(list)
        self.readings: list[Reading] = []
        self.errors: list[VolumeErrors] = []
        self.rescans: list[list[Volume]] = []

    def add(self, case: Case, cases: int) -> None:
        """One of so many `cases`."""
        self.kind = self.kind or kind_of(self._model, case)
        if (kind := kind_of(self._model, case)) != self.kind:
            cause = f"the data mixes {self.kind} with {kind}."
            raise DiffosegError(cause, "Calibrate on one kind, then on the other.", case.path)
        if digest := image_digest(case):
            self._images[digest] = case.patient
        for subject in subjects_in(case, self._names, self._model):
            outlines = [outline for outline in subject.outlines.values() if outline.size]
            if not outlines:
                continue
            bands, name = Bands(subject.panel), subject.structure
            self.widths[name] += [(bands.width_for(each), case.patient) for each in outlines]
            if name != FOREGROUND:
                self._add_readings(subject, case.patient, cases * len(outlines) * len(self._names))
            if errors := _volume_errors(subject, self._names):
                self.errors.append(errors)
                found = subject.found
                if found and found.volume and len(self.rescans) < _MOST_RESCANS:
                    self.rescans += filter(None, [scanned_twice(found, self._random)])

    def _add_readings(self, subject: Subject, patient: str, expected: int) -> None:
        reference = Reference(subject.panel) if subject.panel.regions else None
        for outline in (each for each in subject.outlines.values() if each.size):
            examples = []
            if reference and reference.holds(outline):
                mask = reference.on_grid(outline)
                wanted = min(_EXAMPLES, _PIXELS / mask.size) / expected
                repeats = min(math.ceil(wanted), _MOST_REPEATS)
                examples = [Examples.of(reference, mask, self._random) for _ in range(repeats)]
            self.readings.append(Reading(patient, subject.structure, examples))

    def calibration(
        self, coverage: float, seed: int, known: Patients, path: Path
    ) -> OutlineCalibration:
        reviewer = fitted_reviewer(self.readings, seed)
        limits, by_id = reviewer.pop("limits"), reviewer.pop("folds")
        folds = {known.patient_key(patient): fold for patient, fold in by_id.items()}
        folds |= {key: by_id[own] for key, own in self._images.items() if own in by_id}
        widths, doubts = {}, []
        for name in dict.fromkeys(self._names.values()):
            scores = [width for width, _ in self.widths[name]]
            patients = [patient for _, patient in self.widths[name]]
            reached = (
                [conformal_limit(scores, patients, level) for level in LEVELS] if scores else []
            )
            # Rounding down would lose the outline that set the width.
            own = [math.ceil(width * 1e4) / 1e4 for width in reached if width < math.inf]
            if len(own) > level_index(coverage) and (name in limits or name == FOREGROUND):
                widths[name] = tuple(own)
            elif name != FOREGROUND:
                doubts.append(_why_not(name, scores, patients, max(coverage, LEVEL)))
        if widths.keys() <= {FOREGROUND}:
            raise DiffosegError(" ".join(doubts), _MORE + " Or train it further.", path)
        for doubt in doubts:
            log.warning("%s It gets no bands and no review.", doubt)
        return OutlineCalibration(
            patients=len({reading.patient for reading in self.readings}),
            widths=widths,
            folds=dict(sorted(folds.items())),
            **reviewer,
            limits={name: limit for name, limit in limits.items() if name in widths},
        )

    def ranges(self, training: Sequence[CaseFiles]) -> Calibration | None:
        errors: list[VolumeErrors] = []
        step = max(len(training) // _MOST_TRAINING_LESIONS, 1)
        for entry in progress(training[::step], "Measuring training lesions"):
            if len(errors) < _MOST_TRAINING_LESIONS:
                subjects = subjects_in(entry.load(), self._names, self._model)
                errors += filter(None, (_volume_errors(each, self._names) for each in subjects))
        if (fitted := fitted_ranges(errors, self.errors, self.rescans)) is None:
            log.warning("the model finds too few of these lesions for a range of volumes.")
        return fitted


def _volume_errors(subject: Subject, names: dict[str, str]) -> VolumeErrors | None:
    """`measure` gives the volume of all the foreground, and only in a volume."""
    found, is_whole = subject.found, subject.structure == FOREGROUND or len(names) == 1
    if not (found and is_whole and found.outliner.scan.image.ndim == 4):
        return None
    voxel = math.prod(found.outliner.scan.geometry.spacing)
    volumes = [each.size * voxel for each in subject.outlines.values() if each.size]
    return VolumeErrors.of(found, volumes) if volumes else None


def _why_not(name: str, widths: Sequence[float], patients: Sequence[str], level: float) -> str:
    count, needed = len(set(patients)), patients_needed(level)
    if count < needed:
        return f"{name} is outlined in {counted(count, 'patient')}, and {needed} are needed."
    beyond = sum(map(math.isinf, widths))
    return (
        f"Too many outlines of {name} lie far from all that the model draws, for a level of "
        f"{level:.0%} with {count} patients. No band holds {beyond} of {len(widths)}."
    )
