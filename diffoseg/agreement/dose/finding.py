"""Which RTDOSE is each case's. A dose that could give a wrong number is refused."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from diffoseg.agreement.dose.grid import DoseGrid
from diffoseg.data.case import CaseFiles, SeriesFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import digest_of
from diffoseg.data.listing import full_path, list_tree
from diffoseg.io import dicom_files, file_kind
from diffoseg.io.dicom_headers import identify, parsing, read_tags, text_of
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import folded, may_be_same, patient_key
from diffoseg.utils.problems import collect, raise_all, some

# DoseSummationType. FRACTION is all the sessions of one fraction group, and not one session.
_WHOLE = ("PLAN", "MULTI_PLAN", "FRACTION")
_WITHOUT = "Or pass --no-dose."


@dataclass(frozen=True)
class DoseFile:
    """Attributes:
    plan: The label of its plan, if that is at hand, or else its own description.
    summation, kind, units: Its DoseSummationType, DoseType and DoseUnits.
    groups: How many fraction groups its plan has, as far as is known.
    """

    path: Path
    patient: str
    frame: str
    plan: str
    plan_uid: str
    summation: str
    kind: str
    units: str
    groups: int = 1
    plan_file: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [self.path, *filter(None, [self.plan_file])]

    def __str__(self) -> str:
        return f"{self.path.name} ({self.plan})" if self.plan else self.path.name

    def is_named(self, pattern: str) -> bool:
        names = map(folded, (self.path.name, self.plan))
        return any(n == folded(pattern) or fnmatchcase(n, folded(pattern)) for n in names)


class _Home:
    """Where a case's files lie, and what their headers say of it."""

    def __init__(self, entry: CaseFiles) -> None:
        self.entry = entry
        paths = [full_path(path) for path in (*entry.files, *(e.path for e in entry.mask_files))]
        self.folders = {path if path.is_dir() else path.parent for path in paths}
        self.folder = Path(os.path.commonpath(list(self.folders)))

    @cached_property
    def _headers(self) -> list[Any]:
        scans = [
            each.files[0] if isinstance(each, SeriesFiles) else next(dicom_files(each), each)
            for each in self.entry.images
        ]
        paths = dict.fromkeys([*scans, *(each.path for each in self.entry.outlines)])
        return [identify(path) for path in paths if file_kind(path) == "DICOM"]

    @cached_property
    def patient(self) -> str:
        return next((h.patient for h in self._headers if patient_key(h.patient)), "")

    @cached_property
    def frames(self) -> set[str]:
        drawn = {
            frame
            for each in self.entry.outlines
            for name, frame in (each.contents.frames if each.contents else ())
            if name == each.written
        }
        return (drawn | {header.frame_of_reference for header in self._headers}) - {""}


def doses_of(
    cohort: Dataset, entries: Sequence[CaseFiles], plan: str | None
) -> tuple[dict[str, DoseFile], list[Path]]:
    """By the id of each of `entries` that has one, and the doses that are of no case."""
    homes = [] if cohort.lidc else [_Home(entry) for entry in cohort.entries if entry.files]
    by_folder: dict[Path, list[_Home]] = defaultdict(list)
    for home in homes:
        by_folder[home.folder].append(home)
    found: dict[str, list[DoseFile]] = defaultdict(list)
    strays, wanted = [], {entry.id for entry in entries}
    for dose in _dose_files(_other_dicom(cohort.path, homes)):
        owners = _owners(dose, by_folder, homes, full_path(cohort.path))
        strays += [] if owners else [dose.path]
        for home in owners:
            found[home.entry.id].append(dose)
    chosen, problems = {}, list[DiffosegError]()
    for home in (each for each in homes if each.entry.id in wanted and each.entry.id in found):
        with collect(problems):
            dose = _choose(found[home.entry.id], home, plan)
            _check(dose, home, match=cohort.options.frame == "match")
            chosen[home.entry.id] = dose
    raise_all(problems)
    return chosen, strays


def _other_dicom(data: Path, homes: Sequence[_Home]) -> Iterator[Path]:
    """The DICOM files that are in no case. Under a table's folder, only if its cases are DICOM."""
    entries = [home.entry for home in homes]
    known = {each.path for entry in entries for each in entry.mask_files}
    known |= {f for e in entries for i in e.images if isinstance(i, SeriesFiles) for f in i.files}
    known = set(map(full_path, known))
    roots = {folder for home in homes for folder in (home.folder, *home.folders)}
    top, searched = full_path(data if data.is_dir() else data.parent), dict.fromkeys(roots, False)
    if homes and (data.is_dir() or (homes[0].frames and homes[0].folder.is_relative_to(top))):
        searched = {top: True} | {root: False for root in roots if not root.is_relative_to(top)}
    for root, is_deep in sorted(searched.items()):
        for place, names in list_tree(root, deep=is_deep).items():
            paths = (root.joinpath(*place, name) for name in names)
            yield from (path for path in paths if path not in known and file_kind(path) == "DICOM")


def _dose_files(paths: Iterable[Path]) -> Iterator[DoseFile]:
    plans, doses = dict[str, tuple[str, int, Path]](), list[DoseFile]()
    for path in paths:
        with collect([]), parsing(path):  # What has no header is reported with the scans.
            header = read_tags(path)
            text = partial(text_of, header)
            if text("Modality") == "RTPLAN":
                groups = len(header.get("FractionGroupSequence") or ())
                label = text("RTPlanLabel") or text("RTPlanName")
                plans[text("SOPInstanceUID")] = label, groups, path
            # Some systems export their histograms as a further RTDOSE, with no grid.
            elif text("Modality") == "RTDOSE" and ("Rows" in header or "DVHSequence" not in header):
                referred = header.get("ReferencedRTPlanSequence") or [{}]
                dose = DoseFile(
                    path,
                    patient=text("PatientID"),
                    frame=text("FrameOfReferenceUID"),
                    plan=text("SeriesDescription"),
                    plan_uid=text_of(referred[0], "ReferencedSOPInstanceUID"),
                    summation=text("DoseSummationType").upper(),
                    kind=text("DoseType").upper(),
                    units=text("DoseUnits").upper(),
                )
                doses.append(dose)
    for dose in doses:
        label, groups, file = plans.get(dose.plan_uid, ("", 1, None))
        yield replace(dose, plan=label or dose.plan, groups=groups, plan_file=file)


def _owners(
    dose: DoseFile, by_folder: dict[Path, list[_Home]], homes: Sequence[_Home], root: Path
) -> list[_Home]:
    """The case in whose folder it lies, or else those that its header fits."""
    near = next((by_folder[above] for above in dose.path.parents if above in by_folder), [])
    own = patient_key(dose.patient)
    if not near:  # As where a patient's masks have a folder of their own.
        beside = [home for home in homes if home.folder.parent == dose.path.parent]
        near = beside if len(beside) == 1 and dose.path.parent != root else []
    if len(near) == 1 and (
        near[0].folder != root or may_be_same(own, patient_key(near[0].patient))
    ):
        return near
    same = [home for home in near or homes if may_be_same(own, patient_key(home.patient))]
    named = [home for home in same if own and home.patient]
    return [home for home in same if dose.frame in home.frames] or named


def _choose(doses: Sequence[DoseFile], home: _Home, plan: str | None) -> DoseFile:
    folder, listed = doses[0].path.parent, some(doses, 6)
    if plan is not None and not (doses := [dose for dose in doses if dose.is_named(plan)]):
        cause = f"none of the doses of {home.entry.id} is called {plan!r}: {listed}."
        raise DiffosegError(cause, "Give --plan a pattern that fits every patient's.", folder)
    # Doses on the patient's other scans are no rivals of the one on this scan.
    doses = [dose for dose in doses if dose.frame in home.frames] or doses
    if not (whole := [dose for dose in doses if dose.summation in _WHOLE]):
        summation = doses[0].summation
        part = f"one {summation.lower().replace('_', ' ')}" if summation else "it does not say what"
        raise DiffosegError(
            f"holds the dose of {part}, and not that of a whole plan (DoseSummationType).",
            f"Export the plan's total dose. {_WITHOUT}",
            doses[0].path,
        )
    totals = {dose.plan_uid for dose in whole if dose.summation == "PLAN"} - {""}
    whole = [d for d in whole if not (d.summation == "FRACTION" and d.plan_uid in totals)]
    # A plan of which only beams were exported is a plan all the same.
    plans = {dose.plan_uid for dose in whole}
    rivals = whole + [
        d for d in doses if d.summation not in _WHOLE and d.plan_uid not in {"", *plans}
    ]
    if len(rivals) > 1 and len(set(map(_content, rivals))) > 1:
        raise DiffosegError(
            f"holds the doses of several plans for {home.entry.id}: {some(rivals, 6)}.",
            f"Choose one with --plan NAME, which may hold *, or move the others out. {_WITHOUT}",
            folder,
        )
    return whole[0]


def _content(dose: DoseFile) -> str:
    """Observers often return the plan with their outlines, and systems renew its UIDs."""
    grid = DoseGrid.read(dose.path)
    return digest_of(grid.gray, grid.to_own, grid.heights)


def _check(dose: DoseFile, home: _Home, *, match: bool) -> None:
    cause, fix = "", f"Export the plan's total dose in Gy. {_WITHOUT}"
    if not may_be_same(patient_key(dose.patient), patient_key(home.patient)):
        cause = f"is of the patient {dose.patient}, but its case is of {home.patient}."
        fix = "Move it to that patient's case."
    elif match and dose.frame and home.frames and dose.frame not in home.frames:
        cause = (
            f"is in another frame of reference ({dose.frame}) than the outlines of "
            f"{home.entry.id} ({min(home.frames)})."
        )
        fix = (
            "Give the dose that was planned on their scan. If an anonymiser broke the link and the "
            f"positions hold, pass --set data.frame=ignore. {_WITHOUT}"
        )
    elif dose.units != "GY":
        cause = f"is in {dose.units.lower() or 'unnamed'} units, and not in Gy (DoseUnits)."
    elif dose.kind == "ERROR":
        cause = "holds a difference between two doses (DoseType)."
    elif dose.summation == "FRACTION" and dose.groups > 1:
        cause = f"holds the dose of one of its plan's {dose.groups} fraction groups."
    if cause:
        raise DiffosegError(cause, fix, dose.path)
