"""Telling the image from the masks in one case's folder: by their names, or else their pixels."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from diffoseg.data.case import Image, MaskFile, SeriesFiles
from diffoseg.data.dataset import split_named
from diffoseg.data.layouts.discovery import has_mask_name
from diffoseg.data.layouts.folders.dicom_files import Outlines, Scan
from diffoseg.data.listing import Place, full_path
from diffoseg.data.options import DataOptions
from diffoseg.data.structure_names import is_target, structure_identity
from diffoseg.io import read_raster, split_suffix
from diffoseg.io.model_made import is_marked, unmarked
from diffoseg.io.structures import is_slicers
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import composed, folded, natural
from diffoseg.utils.problems import collect, some

PLAIN_IMAGE_NAMES = ("image", "img")
_IMAGE_NAME = re.compile(
    r"(image|img|imaging|ct|mri?|scan|volume|pet|t[12](c|ce|w|gd)?|flair|adc|dwi)([-_ ]?\d+)?"
    r"|(image|img)[-_ ].*"
)
SERIES_FOLDER = re.compile(r"dicom|dcm|images?|series|ct|mri?", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(mask|label|seg|segmentation|annotation|rater|observer|structure|contour|rtstruct)s?|rs",
    re.IGNORECASE,
)
_VISIT = re.compile(
    r"(visit|week|day|month|year|ses|session|fraction|fx|lesion|nodule|slice|timepoint|tp)"
    r"[-_ ]?\d+|baseline|follow[-_ ]?up.*|pre|post|(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d"
)
_MOST_LABELS = 16
_FILES_COMPARED = 4


@dataclass(frozen=True)
class Member:
    """An image file, or the folder of a DICOM series, with the name that it goes by.

    Attributes:
        outlines: What it holds, if it is an RTSTRUCT or a SEG.
        structure: In a rater's own folder, the file's name. `name` is then the folder's.
        scans: The series in the folder.
        drawn_on: The case's outlines refer to it.
    """

    name: str
    path: Path
    series: bool = False
    mask_like: bool = False
    model_made: bool = False
    any_task: bool = False
    outlines: Outlines | None = None
    structure: str | None = None
    scans: tuple[Scan, ...] = ()
    drawn_on: bool = False

    @property
    def image(self) -> Image:
        files = tuple(file for scan in self.scans for file in scan.files)
        uid = self.scans[0].header.series if len(self.scans) == 1 else ""
        return SeriesFiles(self.path, files, uid) if files else self.path

    @property
    def mask(self) -> MaskFile:
        # An empty one is opened again, which reports it if it is damaged.
        held = self.outlines.contents if self.outlines and self.outlines.contents.drawn else None
        return MaskFile(self.name, self.path, self.model_made, self.structure, held)

    @property
    def is_named(self) -> bool:
        return self.outlines is not None or self.structure is not None

    @property
    def is_plain(self) -> bool:
        return folded(self.name) in PLAIN_IMAGE_NAMES

    @property
    def looks_like_image(self) -> bool:
        return not self.mask_like and bool(_IMAGE_NAME.fullmatch(folded(self.name)))

    def is_image(self, folder: Path, patterns: Sequence[str]) -> bool:
        """Whether its name or its kind says so."""
        by_name = self.series or self.looks_like_image or self.is_namesake(folder)
        is_chosen = any(map(self.matches, patterns))
        return not self.is_named and (is_chosen or (by_name and not self.mask_like))

    def is_namesake(self, folder: Path) -> bool:
        return folded(self.name) == folded(full_path(folder).name)

    def matches(self, pattern: str) -> bool:
        spellings = (folded(self.name), folded(self.path.name))
        return any(folded(pattern) == s or fnmatchcase(s, folded(pattern)) for s in spellings)


Groups = dict[Place, list[Member]]


def members_by_folder(
    root: Path, files: Mapping[Place, Sequence[Path]], scans: Sequence[Scan], options: DataOptions
) -> Groups:
    """`files` and `scans` by case: a series, a `masks` folder or a rater's joins its own."""
    series: dict[Place, list[Scan]] = defaultdict(list)
    for scan in scans:
        series[scan.place].append(scan)
    groups: Groups = {}
    for parts, paths in files.items():
        in_masks = bool(parts and _MASK_FOLDER.fullmatch(parts[-1]))
        owner = parts[:-1] if in_masks else parts
        case = full_path(root.joinpath(*owner)).name
        ordered = sorted(paths, key=lambda path: natural(path.name))
        members = [_named(split_suffix(p.name)[0], p, case, in_masks) for p in ordered]
        if own := tuple(series[parts]):
            # A folder called dicom or masks is a part of the case above it.
            inner = in_masks or bool(parts and SERIES_FOLDER.fullmatch(parts[-1]))
            owner = parts[:-1] if in_masks or (inner and not members) else parts
            name = parts[-1] if inner else "dicom"
            members.append(Member(name, root.joinpath(*parts), True, in_masks, scans=own))
        if members:
            groups.setdefault(owner, []).extend(members)
    _join_raters_folders(root, groups, options.image)
    for parts, members in list(groups.items()):
        if _is_lone_series(root, parts, members):
            above = [parts[:depth] for depth in range(len(parts)) if parts[:depth] in groups]
            # At the top, files beside a series may be other inputs and not its masks.
            if above and (above[-1] or all(m.mask_like or m.series for m in groups[()])):
                (lone,) = groups.pop(parts)
                mask_like = has_mask_name(parts[-1])
                groups[above[-1]].append(replace(lone, name=parts[-1], mask_like=mask_like))
    return groups


def _is_lone_series(root: Path, parts: Place, members: list[Member]) -> bool:
    return bool(parts) and [member.path for member in members] == [root.joinpath(*parts)]


def _join_raters_folders(root: Path, groups: Groups, patterns: Sequence[str]) -> None:
    """A folder with no image, beside one, holds one rater's structures."""
    imaged = {
        parts
        for parts, own in groups.items()
        if any(member.is_image(root.joinpath(*parts), patterns) for member in own)
    }
    series = Counter(p[:-1] for p, own in groups.items() if _is_lone_series(root, p, own))
    for parts in [parts for parts in groups if parts and parts not in imaged]:
        members, case = groups[parts], _case_above(parts)
        beside_series = series[case] == 1 and bool(case)
        # A stray picture at the top does not make raters of the cases below it.
        is_case = not case and len(members) > 2 and sum(not m.mask_like for m in members) == 1
        if (case in imaged or beside_series) and not (is_case or any(m.series for m in members)):
            groups.setdefault(case, []).extend(_of_rater(root, parts, groups.pop(parts)))


def _case_above(rater: Place) -> Place:
    case = rater[:-1]
    return case[:-1] if case and _MASK_FOLDER.fullmatch(case[-1]) else case


def _of_rater(root: Path, folder: Place, members: list[Member]) -> list[Member]:
    """The files of a rater's own folder."""
    rater = _named(folder[-1], root, full_path(root.joinpath(*_case_above(folder))).name, True)
    whole = len(members) == 1 and _MASK_FOLDER.fullmatch(members[0].name)
    return [
        replace(
            member,
            name=rater.name,
            mask_like=True,
            model_made=rater.model_made or member.model_made,
            structure=None if whole or is_slicers(member.path) else member.name,
        )
        for member in members
    ]


def is_visit(name: str) -> bool:
    """Whether a folder's name tells one patient's cases apart, as a date or week2 does."""
    return bool(_VISIT.fullmatch(folded(name)))


def _named(written: str, path: Path, case: str, in_masks: bool) -> Member:
    stem = composed(written)
    name = without_case(stem, case)
    if is_marked(name):
        return Member(without_case(unmarked(stem), case), path, mask_like=True, model_made=True)
    return Member(name, path, False, in_masks or is_slicers(path) or has_mask_name(name))


def without_case(name: str, case: str) -> str:
    """case07_ana and ana_case07 are ana's, in every case."""
    word = re.escape(composed(case))
    name = re.sub(rf"(?i)^{word}[-_ .]+(?=.)", "", name)
    if re.search(r"\D", case) and re.search(r"\d", case):  # Or rater_01 would lose its number.
        name = re.sub(rf"(?i)(?<=.)[-_ .]+{word}$", "", name)
    return name


def is_reserved(stem: str) -> bool:
    """Whether a file or a folder of this name would not be read as a rater's or a structure's."""
    patterns = (_IMAGE_NAME, _MASK_FOLDER, SERIES_FOLDER)
    return any(pattern.fullmatch(folded(stem)) for pattern in patterns)


def choose_images(members: list[Member], patterns: tuple[str, ...], folder: Path) -> list[Member]:
    """The members that hold the image's channels, in order."""
    choices = some([member.path.name for member in members], 20)
    members = [member for member in members if not member.is_named]
    if patterns:
        matches = [[member for member in members if member.matches(p)] for p in patterns]
        if [] in matches:
            raise DiffosegError(
                f"has no image named {patterns[matches.index([])]!r}, only {choices}.",
                "Add the file, or change data.image.",
                folder,
            )
        return [member for match in matches for member in match]
    plain = [member for member in members if not member.mask_like]
    for candidates in (
        [member for member in plain if member.drawn_on],
        [member for member in plain if member.is_plain],
        [member for member in plain if member.series or member.looks_like_image],
        [member for member in members if member.is_namesake(folder)],
        plain,
    ):
        if len(candidates) == 1:
            return candidates
        if candidates:
            names = [member.path.name for member in candidates]
            raise DiffosegError(
                f"it is not clear which file is the image: {some(names, 20)}.",
                f"Choose with --set data.image={candidates[0].name}, or list several as channels "
                f"with --set data.image={candidates[0].name},{candidates[1].name}. If these are "
                "different cases, give each a folder, or list them in a table.",
                folder,
            )
    raise DiffosegError(
        f"has no image, only {choices}.",
        "Add the image, or name it with --set data.image=NAME. Only check, raters and score "
        "work on masks alone.",
        folder,
    )


def as_masks(root: Path, groups: Groups, options: DataOptions) -> Groups:
    """Mark every file as a mask in each folder that has no image, be it a case's or a rater's."""
    decided: dict[str, bool] = {}

    def lacks_image(place: Place, members: list[Member]) -> bool:
        if all(each.is_named for each in members):
            return False
        if any(each.is_image(root.joinpath(*place), options.image) for each in members):
            return False
        # Names do not tell scan7.nii beside ana.nii from bo.nii beside ana.nii.
        if not (unsure := [each for each in members if not each.mask_like]):
            return True
        # An image packs worse than its masks.
        largest = max(unsure, key=lambda m: m.path.stat().st_size if m.path.exists() else 0)
        if largest.name not in decided:
            decided[largest.name] = _holds_labels(largest.path)
        return decided[largest.name]

    bare = {place: own for place, own in groups.items() if lacks_image(place, own)}
    readings = _readings({place: own for place, own in bare.items() if place}, options)
    outlined = {place for place, own in groups.items() if any(each.outlines for each in own)}
    readings = readings - outlined | {
        p for p in bare if p and _case_above(p) in outlined - bare.keys()
    }
    cases: Groups = {}
    for place, members in groups.items():
        if place in readings:
            cases.setdefault(_case_above(place), []).extend(_of_rater(root, place, members))
        else:
            own = [replace(m, mask_like=True) for m in members] if place in bare else members
            cases.setdefault(place, []).extend(own)
    return cases


def _holds_labels(path: Path) -> bool:
    with collect([]):  # A damaged file is reported when it is read.
        raster = read_raster(path)
        if raster.values.min() < 0 or (raster.colour and raster.values.any(0).mean() > 0.9):
            return False
        values = np.unique(raster.values[raster.values != 0])
        is_whole = np.allclose(values, np.rint(values), atol=0.01)
        return len(values) == 0 or (is_whole and (values[-1] <= _MOST_LABELS or values[0] == 255))
    return True


def _readings(folders: Groups, options: DataOptions) -> set[Place]:
    """Those that are one rater's structures, and not one case's raters."""
    if not folders:
        return set()
    names = {folded(place[-1]) for place in folders}
    files = {member.name for members in folders.values() for member in members}
    named = {folded(name) for name in (*options.raters, *options.observers)}
    wanted = {structure_identity(name) for name in (*options.structures, *options.rename)}
    if named & names or wanted & set(map(structure_identity, files)):
        return set(folders)
    if named & set(map(folded, files)) or all(map(is_visit, names)):
        return set()
    below = {place for place in folders if place[1:] and not split_named(place[-2])}
    counts = Counter(folded(place[-1]) for place in below)
    if 2 * sum(count for count in counts.values() if count > 1) > counts.total():
        return below
    # One case's readings lie as several cases do.
    if len({place[:-1] for place in folders}) > 1 or len(folders) < 2:
        return set()
    is_one_case = (
        all(map(has_mask_name, names))
        or all(map(is_target, files))
        or (len(files) == 1 and bool(below) and not has_mask_name(*files))
        or _overlap_only_across(*list(folders.values())[:2])
    )
    return set(folders) if is_one_case else set()


def _overlap_only_across(first: Sequence[Member], second: Sequence[Member]) -> bool:
    """Raters of one thing overlap, and most organs do not."""
    others = {member.name: member.path for member in second}
    pairs = [(m.path, others[m.name]) for m in first if m.name in others]
    pairs = pairs[:: max(len(pairs) // _FILES_COMPARED, 1)][:_FILES_COMPARED]

    @cache
    def marked(path: Path) -> np.ndarray:
        return read_raster(path).values != 0

    def overlap(one: Path, other: Path) -> bool:
        fits = marked(one).shape == marked(other).shape
        return fits and bool((marked(one) & marked(other)).any())

    with collect([]):
        drawn = [one for one, _ in pairs if marked(one).any()]
        within = [overlap(*pair) for pair in combinations(drawn, 2)]
        across = (overlap(one, other) for one, other in pairs if one in drawn)
        return 2 * sum(within) < len(within) and 2 * sum(across) > len(drawn)
    return False
