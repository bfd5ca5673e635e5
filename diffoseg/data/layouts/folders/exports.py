"""Making cases of what folders suggest and DICOM headers say. Where they differ, headers win."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from diffoseg.data.layouts.folders.dicom_files import Outlines, Scan, shared_place, sort_files
from diffoseg.data.layouts.folders.members import Groups, Member, members_by_folder
from diffoseg.data.layouts.folders.observers import Reading, is_serial, name_observers
from diffoseg.data.listing import Listing, Place, full_path
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind
from diffoseg.io.model_made import is_marked, unmarked
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import distinct, may_be_same, natural
from diffoseg.utils.problems import collect, some


@dataclass(eq=False)
class _Case:
    """A case in the making.

    Attributes:
        outlines: Each file with the scan that it was drawn on, if that is known.
        copied: Each observer's folder had a copy of the scan.
    """

    place: Place
    members: list[Member]
    outlines: dict[Outlines, Scan | None] = field(default_factory=dict)
    copied: bool = False

    @property
    def scans(self) -> list[Scan]:
        return [scan for member in self.members if not member.mask_like for scan in member.scans]

    @property
    def patients(self) -> set[str]:
        return {scan.patient for scan in self.scans}

    @property
    def only_dicom(self) -> bool:
        return all(member.series for member in self.members)


def sort_into_cases(
    root: Path, listing: Listing, options: DataOptions
) -> tuple[Groups, list[DiffosegError]]:
    """The images under `root` with their masks and outlines, and an error for outlines of none."""
    files = {place: [root.joinpath(*place, n) for n in names] for place, names in listing.items()}
    kinds = {path: file_kind(path) for paths in files.values() for path in paths}
    dicom = {place: [p for p in paths if kinds[p] == "DICOM"] for place, paths in files.items()}
    scans, outlines = sort_files({place: paths for place, paths in dicom.items() if paths})
    others = {
        place: [path for path in paths if kinds[path] not in (None, "DICOM")]
        for place, paths in files.items()
    }
    groups = members_by_folder(root, others, scans, options)
    cases = [case for place, own in groups.items() for case in _by_patient(_Case(place, own))]
    index, strays = _Index(cases), list[DiffosegError]()
    for file in outlines:
        with collect(strays):
            owner, scan = index.find(file)
            owner.outlines[file] = scan
    members = ((root.joinpath(*case.place), member) for case in cases for member in case.members)
    if not any(member.is_image(folder, options.image) for folder, member in members):
        attached = {each for case in cases for each in case.outlines}
        cases += _without_scans([each for each in outlines if each not in attached], options)
    cases = _around_outlines(_without_copies(cases), options)
    cases = [each for case in cases for each in _by_scan(case, options)]
    # A UID names one series in all the data, where a number names one in each case.
    if wanted := [c for c in cases if any(s.header.series == options.series for s in c.scans)]:
        cases = wanted
    return _named(root, cases), strays if scans else []


def _without_scans(outlines: Sequence[Outlines], options: DataOptions) -> list[_Case]:
    """Where there is no image at all, the outlines that refer to one scan are a case."""
    scans: dict[tuple[str, object], list[Outlines]] = defaultdict(list)
    in_folder: dict[tuple[str, Place], object] = {}
    for each in sorted(outlines, key=lambda each: not each.contents.series):
        contents = each.contents
        scan = contents.series or contents.frames_of_reference or each.place
        # One that names no series goes with its neighbours.
        beside = in_folder.setdefault((each.patient, each.place), scan)
        by_header = contents.series and options.frame == "match"
        scans[each.patient, scan if by_header else beside].append(each)
    homes = [shared_place([each.place for each in own]) for own in scans.values()]
    holding = Counter(home[:depth] for home in homes for depth in range(len(home) + 1))
    return [
        _Case(
            home if holding[home] == 1 else (*home, own[0].header.patient or "no-id"),
            [],
            dict.fromkeys(own),
        )
        for home, own in zip(homes, scans.values(), strict=True)
    ]


def _by_patient(case: _Case) -> Iterator[_Case]:
    """Part a flat export. Other files among it belong to no patient."""
    # Beside a series called image, the others are masks, whose headers may be made up.
    has_masks = len(case.members) > 1 and any(member.is_plain for member in case.members)
    if len(case.patients - {""}) < 2 or has_masks or (case.place and not case.only_dicom):
        yield case
        return
    patients: dict[str, list[Scan]] = defaultdict(list)
    for scan in case.scans:
        patients[scan.patient].append(scan)
    for scans in sorted(patients.values(), key=lambda own: natural(own[0].header.patient)):
        name = scans[0].header.patient or "no-id"
        yield _Case((*case.place, name), _narrowed(case.members, scans))
    if rest := [member for member in case.members if not member.series]:
        yield _Case(case.place, rest)


def _narrowed(members: Sequence[Member], scans: Sequence[Scan]) -> list[Member]:
    own = (replace(m, scans=tuple(scan for scan in scans if scan in m.scans)) for m in members)
    return [member for member in own if member.scans]


def _by_folder(cases: Sequence[_Case]) -> dict[Place, list[_Case]]:
    """The cases in or below each folder."""
    under: dict[Place, list[_Case]] = defaultdict(list)
    for case in cases:
        for depth in range(len(case.place) + 1):
            under[case.place[:depth]].append(case)
    return dict(under)


class _Index:
    """Finds the scan that a file of outlines was drawn on."""

    def __init__(self, cases: Sequence[_Case]) -> None:
        self._under = _by_folder(cases)
        self._cases = {scan: case for case in cases for scan in case.scans}
        self._scans = {
            place: [scan for case in own for scan in case.scans]
            for place, own in self._under.items()
        }
        self._patients = {place: {s.patient for s in own} for place, own in self._scans.items()}
        self._referred: dict[str, list[Scan]] = defaultdict(list)
        for scan in self._cases:
            for uid in {scan.header.series, *scan.instance_uids} - {""}:
                self._referred[uid].append(scan)

    def find(self, outlines: Outlines) -> tuple[_Case, Scan | None]:
        above = (outlines.place[:depth] for depth in range(len(outlines.place), -1, -1))
        if (near := next((place for place in above if place in self._under), None)) is None:
            raise _no_scan(outlines)
        patients = self._patients[near]
        if outlines.patient and patients and patients.isdisjoint(("", outlines.patient)):
            theirs = some(list(dict.fromkeys(s.header.patient for s in self._scans[near])), 3)
            raise DiffosegError(
                f"is of the patient {outlines.header.patient}, but lies with scans of {theirs}.",
                "Move it to that patient's scan, or out of the data.",
                outlines.path,
            )
        if scans := self._referred_to(outlines) or self._in_reach(outlines, near):
            if len(scans) == 1:
                return self._cases[scans[0]], scans[0]
            cases = list(dict.fromkeys(self._cases[scan] for scan in scans))
            if len(cases) == 1 or (near and all(case.only_dicom for case in cases)):
                return cases[0], None  # The settings must choose.
        elif not patients:
            own = [case for case in self._under[near] if case.place == near]
            if own and (near or len(self._under[near]) == 1):
                return own[0], None
        raise _no_scan(outlines)

    def _referred_to(self, outlines: Outlines) -> list[Scan]:
        """Of several copies, the nearest."""
        contents = outlines.contents
        for uid in (contents.series, *sorted(contents.images)):
            referred = self._referred.get(uid, ())
            if scans := [scan for scan in referred if may_be_same(scan.patient, outlines.patient)]:
                return [max(scans, key=lambda s: len(shared_place([s.place, outlines.place])))]
        return []

    def _in_reach(self, outlines: Outlines, near: Place) -> list[Scan]:
        """Its patient's scans, narrowed to its frame of reference if any is in that."""
        scans = [s for s in self._scans[near] if may_be_same(s.patient, outlines.patient)]
        if outlines.place and not near:  # Another case's folder may be all that is at the top.
            scans = [s for s in scans if len(s.place) < 2 or s.patient == outlines.patient != ""]
        frames = outlines.contents.frames_of_reference
        return [scan for scan in scans if scan.header.frame_of_reference in frames] or scans


def _no_scan(outlines: Outlines) -> DiffosegError:
    which = f"the series {series}" if (series := outlines.contents.series) else "a series"
    return DiffosegError(
        f"was drawn on {which} that is not found.",
        "Put it in one folder with that scan alone, or move it out of the data.",
        outlines.path,
    )


def _without_copies(cases: list[_Case]) -> list[_Case]:
    """Observers often return their outlines with the scan. Its copies are one case."""
    alike: dict[tuple[str, int], list[tuple[_Case, Scan]]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: not case.outlines):
        scans = [scan for scan in case.outlines.values() if scan] or case.scans
        if case.only_dicom and len(scans) == 1 and len(case.outlines) < 2:
            (scan,) = scans
            alike[scan.patient or scan.header.series, len(scan.files)].append((case, scan))
    copies = set()
    for own in (own for own in alike.values() if own[1:] and own[0][0].outlines):
        originals: dict[object, tuple[_Case, Scan]] = {}
        for case, scan in own:
            first, original = originals.setdefault(scan.middle_slice() or scan, (case, scan))
            if first is not case and first.outlines:
                first.outlines |= dict.fromkeys(case.outlines, original)
                first.copied |= bool(case.outlines)
                copies.add(case)
    return [case for case in cases if case not in copies]


def _around_outlines(cases: list[_Case], options: DataOptions) -> list[_Case]:
    """Give each case the folder that holds its scan and its outlines, with its other scans."""
    under, joined = _by_folder(cases), set()
    for case in cases:
        home = shared_place([case.place, *(each.place for each in case.outlines)])
        inside = any(each.place[: len(case.place)] == case.place for each in case.outlines)
        if case in joined or home == case.place or (inside and not case.copied):
            continue
        # A setting that chooses the scan overrules what the outlines refer to.
        chosen = bool(options.image or options.series) and case.patients != {""}
        others = [other for other in under[home] if other is not case]
        if all(
            other.only_dicom and other.patients == case.patients and (chosen or not other.outlines)
            for other in others
        ):
            members = [member for each in (case, *others) for member in each.members]
            case.members = [replace(m, name=m.path.name) if m.series else m for m in members]
            for other in others:
                case.outlines |= other.outlines
            joined.update(others)
            case.place = home
        elif (case.copied or is_serial(case.place[-1])) and case.patients != {""}:
            case.place = (*home, max(scan.header.patient for scan in case.scans))
            case.copied = True
    return [case for case in cases if case not in joined]


def _by_scan(case: _Case, options: DataOptions) -> Iterator[_Case]:
    """Outlines that were drawn on different scans are different cases."""
    scans = sorted({scan for scan in case.outlines.values() if scan}, key=_when)
    chosen = [s for s in case.scans if s.header.is_series(options.series)]
    if len(chosen) == 1 and case.outlines:
        scans = chosen
    if len(scans) < 2 or options.image or not case.only_dicom:
        yield replace(case, members=[_drawn_on(member, scans) for member in case.members])
        return
    names = ["-".join(filter(None, _when(scan)[:2])) or "scan" for scan in scans]
    if len(set(names)) < len(names):  # The phases of a 4-D CT may share a number.
        own_folders = len({scan.place for scan in scans if scan.place}) == len(scans)
        extra = [s.place[-1] if own_folders else s.header.description for s in scans]
        names = distinct(
            f"{name}-{end}".rstrip("-") for name, end in zip(names, extra, strict=True)
        )
    for name, scan in zip(names, scans, strict=True):
        (member,) = _narrowed(case.members, [scan])
        # Those whose scan is not known go with each, and are refused where they do not fit.
        own = {each: on for each, on in case.outlines.items() if on in (scan, None)}
        yield _Case((*case.place, name), [_drawn_on(member, [scan])], own, case.copied)


def _when(scan: Scan) -> tuple[str, str, str]:
    return scan.header.date, scan.header.series_number, scan.header.series


def _drawn_on(member: Member, scans: Sequence[Scan]) -> Member:
    own = tuple(scan for scan in member.scans if scan in scans)
    return replace(member, scans=own, drawn_on=True) if own else member


def _named(root: Path, cases: Sequence[_Case]) -> Groups:
    readings = [
        [_reading(root, case, outlines, scan) for outlines, scan in case.outlines.items()]
        for case in cases
    ]
    groups: Groups = {}
    for case, names in zip(cases, name_observers(readings), strict=True):
        place = case.place
        while place and place in groups:  # Two scans of one patient, in folders with serial names.
            place = (*case.place[:-1], distinct([*(p[-1] for p in groups if p), place[-1]])[-1])
        groups[place] = case.members + [
            Member(
                unmarked(name),
                each.path,
                mask_like=True,
                model_made=is_marked(name) or is_marked(each.path.name),
                outlines=each,
            )
            for each, name in zip(case.outlines, names, strict=True)
        ]
    return groups


def _reading(root: Path, case: _Case, outlines: Outlines, scan: Scan | None) -> Reading:
    places = [each.place for each in case.outlines]
    # As in ana/P1 and bo/P1, of which only one may hold the scan.
    are_parallel = len(set(places)) > len({place[-1:] for place in places}) == 1
    if are_parallel or (case.copied and len(places) > 1):
        shared = set(places[0]).intersection(*places)
        folders = tuple(name for name in outlines.place if name not in shared)
    else:
        home = shared_place([scan.place if scan else case.place, outlines.place])
        folders = outlines.place[len(home) :]
    own = full_path(root.joinpath(*case.place)).name
    return Reading(outlines, folders, (own, outlines.header.patient))
