"""Whose each case is: as data.patient says, else as its table, else as its DICOM headers."""

import re
from itertools import islice
from pathlib import Path

from diffoseg.data.layouts.found import Found, Item
from diffoseg.data.reading.images import SeriesFiles
from diffoseg.io import file_kind
from diffoseg.io.structures import dicom_kind
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity, is_placeholder
from diffoseg.utils.problems import collect, some

_SHARED = "If cases share a patient, find it in their ids, as with --set 'data.patient=^[^_]+'."
_APART = "If each case is a patient, pass --set 'data.patient=.+'."


def name_patients(found: Found, pattern: str | None) -> None:
    if pattern is not None:
        _by_pattern(found, pattern)
        return
    named: dict[str, list[Item]] = {}
    blank = []
    for item in (item for item in found.items if item.own_patient):
        ids = _patient_ids(item)
        if patient := next((each for each in ids if not is_placeholder(each)), None):
            item.patient, item.own_patient = patient, False
            named.setdefault(identity(patient), []).append(item)
        elif ids:
            blank.append(f"{item.id} ({ids[0]!r})")
    if len(found.items) < 2:
        return
    if blank:
        found.warnings.append(
            f"The PatientID is blank or a placeholder in {counted(len(blank), 'case')}, so each "
            f"counts as a patient: {some(blank, 3)}. {_SHARED} {_APART}"
        )
    elif [len(items) for items in named.values()] == [len(found.items)]:
        found.warnings.append(
            f"All {len(found.items)} cases have the PatientID {found.items[0].patient!r}, so they "
            f"count as one patient. An anonymiser may have given it to everyone. {_APART}"
        )
    elif found.nested and any(item.own_patient and item.patient == item.id for item in found.items):
        found.notes.append(f"Each case folder counts as one patient. {_SHARED}")


def _patient_ids(item: Item) -> list[str]:
    """The outlines' come first, because a table may name a folder of many patients' scans."""
    files: list[Path] = []
    with collect([]):  # A file that cannot be opened is reported when it is read.
        files += [file.path for file in item.mask_files if dicom_kind(file.path)]
        for image in item.images or ():
            files += image.files[:1] if isinstance(image, SeriesFiles) else _first_dicom(image)
    if not files:
        return []
    from diffoseg.io.dicom_headers import identify

    return [header.patient for header in map(identify, files) if header.series or header.outlines]


def _first_dicom(path: Path) -> list[Path]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    visible = (file for file in files if file.name[:1] != "." and file.name != "DICOMDIR")
    return list(islice((file for file in visible if file_kind(file) == "DICOM"), 1))


def _by_pattern(found: Found, pattern: str) -> None:
    fix = "Give data.patient a regular expression such as '^[^_]+'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise DiffosegError(f"data.patient cannot be {pattern!r} ({error}).", fix) from None
    for item in found.items:
        match = expression.search(item.id)
        if not match or not (patient := match[1 if expression.groups else 0]):
            raise DiffosegError(f"data.patient finds no patient in the case id {item.id!r}.", fix)
        item.patient = patient
