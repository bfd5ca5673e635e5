"""Whose each case is: as data.patient says, else as its table, else as its DICOM headers."""

import re
from itertools import islice
from pathlib import Path

from diffoseg.data.case import CaseFiles, SeriesFiles
from diffoseg.data.dataset import Dataset
from diffoseg.io import dicom_files
from diffoseg.io.structures import dicom_kind, identify_dicom
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import Spellings, identity, is_placeholder
from diffoseg.utils.problems import collect, some

_SHARED = "If cases share a patient, find it in their ids, as with --set 'data.patient=^[^_]+'."
_APART = "If each case is a patient, pass --set 'data.patient=.+'."


def name_patients(dataset: Dataset, pattern: str | None) -> None:
    if pattern is not None:
        _by_pattern(dataset, pattern)
        return
    named: dict[str, list[CaseFiles]] = {}
    blank = []
    for case in (case for case in dataset.entries if case.own_patient):
        ids = _patient_ids(case)
        if patient := next((each for each in ids if not is_placeholder(each)), None):
            case.patient, case.own_patient = patient, False
            named.setdefault(identity(patient), []).append(case)
        elif ids:
            blank.append(f"{case.id} ({ids[0]!r})")
    if len(dataset.entries) < 2:
        return
    if blank:
        dataset.warnings.append(
            f"The PatientID is blank or a placeholder in {counted(len(blank), 'case')}, so each "
            f"counts as a patient: {some(blank, 3)}. {_SHARED} {_APART}"
        )
    elif [len(cases) for cases in named.values()] == [len(dataset.entries)]:
        dataset.warnings.append(
            f"All {len(dataset.entries)} cases have the PatientID {dataset.entries[0].patient!r}, "
            f"so they count as one patient. An anonymiser may have given it to everyone. {_APART}"
        )
    elif dataset.nested and any(
        case.own_patient and case.patient == case.id for case in dataset.entries
    ):
        dataset.notes.append(f"Each case folder counts as one patient. {_SHARED}")


def _patient_ids(case: CaseFiles) -> list[str]:
    """The outlines' come first, because a table may name a folder of many patients' scans."""
    files: list[Path] = []
    with collect([]):  # A file that cannot be opened is reported when it is read.
        files += [file.path for file in case.mask_files if dicom_kind(file.path)]
        for image in case.images:
            own = image.files if isinstance(image, SeriesFiles) else dicom_files(image)
            files += islice(own, 1)
    return [each.patient for each in map(identify_dicom, files) if each.series or each.outlines]


def join_spellings(dataset: Dataset) -> None:
    patients, groups = Spellings("patient"), Spellings("group")
    for case in dataset.entries:
        case.patient = patients.first(case.patient)
        case.attributes = {k: groups.first(v, within=k) for k, v in case.attributes.items()}
    dataset.warnings += patients.warnings() + groups.warnings()


def _by_pattern(dataset: Dataset, pattern: str) -> None:
    fix = "Give data.patient a regular expression such as '^[^_]+'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise DiffosegError(f"data.patient cannot be {pattern!r} ({error}).", fix) from None
    for case in dataset.entries:
        match = expression.search(case.id)
        if not match or not (patient := match[1 if expression.groups else 0]):
            raise DiffosegError(f"data.patient finds no patient in the case id {case.id!r}.", fix)
        case.patient = patient
