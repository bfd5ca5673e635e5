"""Telling the image from the masks in one case's folder, by their names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from diffoseg.data.io import file_kind, split_suffix
from diffoseg.data.listing import Listing, composed, folded, full_path, natural
from diffoseg.data.model_made import is_marked, unmarked
from diffoseg.data.structures.files import dicom_kind, is_slicers
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

PLAIN_IMAGE_NAMES = ("image", "img")
_IMAGE_NAME = re.compile(
    r"(image|img|imaging|ct|mri?|scan|volume|pet|t[12](c|ce|w|gd)?|flair|adc|dwi)([-_ ]?\d+)?"
    r"|(image|img)[-_ ].*"
)
_MASK_NAME = re.compile(r"seg|mask|label|annot|rater|reader|expert|observer|contour|^gt")
_SERIES_FOLDER = re.compile(r"dicom|dcm|images?|series|ct|mri?", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(mask|label|seg|segmentation|annotation|rater|observer|structure|contour|rtstruct)s?|rs",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Member:
    """An image file, or the folder of a DICOM series, with the name that it goes by.

    Attributes:
        outlines: It is an RTSTRUCT or a SEG.
        structure: In a rater's own folder, the file's name. `name` is then the folder's.
    """

    name: str
    path: Path
    series: bool = False
    mask_like: bool = False
    model_made: bool = False
    any_task: bool = False
    outlines: bool = False
    structure: str | None = None

    @property
    def is_named(self) -> bool:
        return self.outlines or self.structure is not None

    def matches(self, pattern: str) -> bool:
        spellings = (folded(self.name), folded(self.path.name))
        return any(folded(pattern) == s or fnmatchcase(s, folded(pattern)) for s in spellings)


Groups = dict[tuple[str, ...], list[Member]]


def members_by_folder(root: Path, listing: Listing, patterns: Sequence[str] = ()) -> Groups:
    """The images under `root`. A series, a `masks` folder or a rater's joins the one it serves.

    Args:
        patterns: The `data.image` setting.
    """
    groups: Groups = {}
    for parts, names in listing.items():
        folder = root.joinpath(*parts)
        kinds = {name: file_kind(folder / name) for name in sorted(names, key=natural)}
        files = [name for name, kind in kinds.items() if kind not in (None, "DICOM")]
        in_masks = bool(parts and _MASK_FOLDER.fullmatch(parts[-1]))
        owner = parts[:-1] if in_masks else parts
        case = full_path(root.joinpath(*owner)).name
        members = [_member(folder / name, case, in_masks) for name in files]
        dicom = {folder / n: dicom_kind(folder / n) for n, kind in kinds.items() if kind == "DICOM"}
        if _has_scan([file for file, kind in dicom.items() if not kind], parts):
            # A folder called dicom or masks is a part of the case above it.
            inner = in_masks or bool(parts and _SERIES_FOLDER.fullmatch(parts[-1]))
            owner = parts[:-1] if in_masks or (inner and not members) else parts
            members.append(Member(parts[-1] if inner else "dicom", folder, True, in_masks))
        members += [
            replace(_member(file, case, True), outlines=True) for file in dicom if dicom[file]
        ]
        if members:
            groups.setdefault(owner, []).extend(members)
    _join_raters_folders(root, groups, patterns)
    for parts, members in list(groups.items()):
        if _is_lone_series(root, parts, members):
            above = [parts[:depth] for depth in range(len(parts)) if parts[:depth] in groups]
            if above and (above[-1] or _is_one_case(groups[()])):
                mask_like = has_mask_name(parts[-1])
                groups[above[-1]].append(Member(parts[-1], members[0].path, True, mask_like))
                groups[above[-1]] += groups.pop(parts)[1:]
    return {parts: own for parts, own in groups.items() if not all(m.outlines for m in own)}


def _is_lone_series(root: Path, parts: tuple[str, ...], members: list[Member]) -> bool:
    return bool(parts) and [m.path for m in members if not m.outlines] == [root.joinpath(*parts)]


def _join_raters_folders(root: Path, groups: Groups, patterns: Sequence[str]) -> None:
    """A folder with no image, beside one, holds one rater's structures."""

    def is_image(member: Member, parts: tuple[str, ...]) -> bool:
        if member.is_named or member.mask_like:
            return False
        as_folder = folded(member.name) == folded(full_path(root.joinpath(*parts)).name)
        return (
            member.series
            or as_folder
            or looks_like_image(member)
            or any(map(member.matches, patterns))
        )

    imaged = {parts for parts, own in groups.items() if any(is_image(m, parts) for m in own)}
    series = Counter(p[:-1] for p, own in groups.items() if _is_lone_series(root, p, own))
    for parts in [parts for parts in groups if parts and parts not in imaged]:
        members, case = groups[parts], parts[:-1]
        case = case[:-1] if case and _MASK_FOLDER.fullmatch(case[-1]) else case
        only_outlines = all(member.outlines for member in members)
        beside_series = series[case] == 1 and bool(case or only_outlines)
        # A stray picture at the top does not make raters of the cases below it.
        is_case = not case and len(members) > 2 and sum(not m.mask_like for m in members) == 1
        if (case in imaged or beside_series) and not (is_case or any(m.series for m in members)):
            rater = _named(parts[-1], root, full_path(root.joinpath(*case)).name, True)
            groups.setdefault(case, []).extend(
                _of_rater(rater, m, members) for m in groups.pop(parts)
            )


def _of_rater(rater: Member, member: Member, members: list[Member]) -> Member:
    whole = len(members) == 1 and _MASK_FOLDER.fullmatch(member.name)
    has_names = member.outlines or is_slicers(member.path)
    return replace(
        member,
        name=rater.name,
        mask_like=True,
        model_made=rater.model_made or member.model_made,
        structure=None if whole or has_names else member.name,
    )


def has_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.search(name.lower()))


def _has_scan(files: list[Path], parts: tuple[str, ...]) -> bool:
    """Archives give plans, reports and localisers folders of their own."""
    if not (files and parts):
        return bool(files)
    from diffoseg.data.io.dicom_headers import is_scan

    return any(map(is_scan, files))


def _is_one_case(files: list[Member]) -> bool:
    # At the top, files beside a series may be other inputs and not its masks.
    return all(member.mask_like or member.series for member in files)


def _member(path: Path, case: str, in_masks: bool) -> Member:
    return _named(split_suffix(path.name)[0], path, case, in_masks)


def _named(written: str, path: Path, case: str, in_masks: bool) -> Member:
    stem = composed(written)
    # case07_alice.nii.gz is alice's mask, in every case.
    prefix = re.compile(rf"^{re.escape(composed(case))}[-_ .]+(?=.)", re.IGNORECASE)
    name = prefix.sub("", stem)
    if is_marked(name):
        return Member(prefix.sub("", unmarked(stem)), path, mask_like=True, model_made=True)
    return Member(name, path, False, in_masks or is_slicers(path) or has_mask_name(name))


def is_reserved(stem: str) -> bool:
    """Whether a file or a folder of this name would not be read as a rater's or a structure's."""
    patterns = (_IMAGE_NAME, _MASK_FOLDER, _SERIES_FOLDER)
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
        [member for member in plain if folded(member.name) in PLAIN_IMAGE_NAMES],
        [member for member in plain if member.series or looks_like_image(member)],
        [member for member in members if folded(member.name) == folded(full_path(folder).name)],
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
        "Add the image, or name it with --set data.image=NAME.",
        folder,
    )


def looks_like_image(member: Member) -> bool:
    return not member.mask_like and bool(_IMAGE_NAME.fullmatch(folded(member.name)))
