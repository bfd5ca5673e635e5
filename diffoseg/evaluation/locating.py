"""Which case each of a tool's files is of: as its DICOM header says, and else as its name does."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import existing
from diffoseg.evaluation.measures import SCORES_FILE
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.structures import contents_of, dicom_kind
from diffoseg.outputs import finish_commit
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import composed, identity, natural, patient_key
from diffoseg.utils.problems import some

LAYOUT = "Save <case>/sample_00.nii.gz and so on, or one <case>.nii.gz. PNG, NRRD and MHA work too."


class Place(NamedTuple):
    """Where a case's predictions are.

    Attributes:
        dicom: Its structure sets and SEGs. If there are any, no other DICOM file is the case's.
        is_named: `path` has the case's name, so the other masks in it are the case's too.
    """

    path: Path
    dicom: tuple[Path, ...] = ()
    is_named: bool = True


def predicted_cases(folder: Path) -> dict[str, Path]:
    """Each case's folder or file, by the case id that its name gives."""
    if not existing(folder).is_dir():
        raise DiffosegError("is a file, not a folder of predictions.", LAYOUT, folder)
    finish_commit(folder)
    if not (found := masks_in(folder, and_folders=True)):
        raise DiffosegError("holds no predictions.", LAYOUT, folder)
    return found


def locate(folder: Path, cohort: Dataset) -> tuple[dict[str, Place], list[str]]:
    """The predictions by case id, and the names of those that are of no case."""
    saved = predicted_cases(folder)
    named = _by_name(saved, cohort.entries)
    owners = {named[entry.id]: entry for entry in cohort.entries if entry.id in named}
    within = {path: list(_dicom_outlines(path, set())) for path in saved.values()}
    headers, series = _Headers(cohort.entries), dict[str, dict[Path, str]]()
    for path, files in within.items():
        for file in files:
            uid = contents.series if (contents := contents_of(file)) else ""
            if entry := headers.case_of(file, uid, owners.get(path)):
                series.setdefault(entry.id, {})[file] = uid
    places = {}
    for entry in cohort.entries:
        uids, own = series.get(entry.id, {}), named.get(entry.id)
        # A tool may also have outlined scans of the patient that the data lacks.
        takes_all = cohort.options.frame == "ignore" or entry.series.isdisjoint(uids.values())
        files = [file for file, uid in uids.items() if takes_all or not uid or uid in entry.series]
        # What has the case's name may hold only the files of the patient's other cases.
        if own and (not within[own] or own in files or (files and own.is_dir())):
            places[entry.id] = Place(own, tuple(files))
        elif files:
            shared = Path(commonpath(files))
            places[entry.id] = Place(files[0] if shared == folder else shared, tuple(files), False)
    used = {file for place in places.values() for file in place.dicom}
    strays = []
    for name, path in saved.items():
        if left := [file for file in within[path] if file not in used]:
            strays += [name if f == path else f.relative_to(folder).as_posix() for f in left]
        elif not (within[path] or path in owners or (used and file_kind(path) == "DICOM")):
            strays.append(name)
    return places, strays


def visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda path: natural(path.name))


def masks_in(folder: Path, *, and_folders: bool = False) -> dict[str, Path]:
    """By name, without a suffix. A folder of scores is left out."""
    found: dict[str, Path] = {}
    for path in sorted(visible(folder), key=Path.is_dir):
        if path.is_dir():
            name, is_wanted = path.name, and_folders and not (path / SCORES_FILE).exists()
        else:
            name, kind = split_suffix(path.name)
            is_wanted = bool(kind or dicom_kind(path))
        if is_wanted and (first := found.setdefault(composed(name), path)) != path:
            raise DiffosegError(f"has the same name as {first.name}.", "Remove one.", path)
    return found


def _by_name(saved: Mapping[str, Path], entries: Sequence[CaseFiles]) -> dict[str, Path]:
    """Letter case and leading zeros count only where they must."""
    ids = Counter(identity(entry.id) for entry in entries)
    names = Counter(map(identity, saved))
    loose = {k: path for n, path in saved.items() if ids[k := identity(n)] == names[k] == 1}
    found = {e.id: saved.get(composed(e.id)) or loose.get(identity(e.id)) for e in entries}
    return {case: path for case, path in found.items() if path}


def _dicom_outlines(path: Path, seen: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        if dicom_kind(path):
            yield path
    # An earlier study's fused masks are not the tool's.
    elif not any((path / result).exists() for result in (SCORES_FILE, "raters.json")):
        seen.add(path.resolve())
        for child in visible(path):
            if not (child.is_symlink() and child.resolve() in seen):
                yield from _dicom_outlines(child, seen)


class _Headers:
    def __init__(self, entries: Sequence[CaseFiles]) -> None:
        self._by_series: dict[str, list[CaseFiles]] = defaultdict(list)
        self._by_patient: dict[str, list[CaseFiles]] = defaultdict(list)
        for entry in entries:
            for uid in entry.series:
                self._by_series[uid].append(entry)
            if key := patient_key(entry.patient):
                self._by_patient[key].append(entry)

    def case_of(self, file: Path, series: str, named: CaseFiles | None) -> CaseFiles | None:
        """`named` is the case that the name of the file, or of its top folder, gives."""
        from diffoseg.io.dicom_headers import identify

        of_patient = self._by_patient.get(patient_key(identify(file).patient), [])
        of_series = self._by_series.get(series, [])
        # An anonymiser may have given several patients one UID.
        cases = [e for e in of_series if e in of_patient] or of_series or of_patient
        ids = [entry.id for entry in cases]
        if not cases or (named and named.id in ids):
            return named
        # A name that is also the patient's may stand for any of their scans.
        if named and any(identity(entry.patient) != identity(named.id) for entry in cases):
            raise DiffosegError(
                f"is saved as the case {named.id}, but its header says that it is of {some(ids)}.",
                f"Save it as {ids[0]}, or remove it.",
                file,
            )
        if len(cases) == 1:
            return cases[0]
        if of_series or not series or not any(entry.series for entry in cases):
            raise DiffosegError(
                f"could be of any of the cases {some(ids)}: its header does not say which.",
                f"Move it to a folder that is named after its case, such as {ids[0]}.",
                file,
            )
        return None
