"""Telling the image from the masks in one case's folder, by their names."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from diffoseg.data.io import file_kind, split_suffix
from diffoseg.data.listing import Listing, composed, folded, full_path, natural
from diffoseg.data.model_made import is_marked, unmarked
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

PLAIN_IMAGE_NAMES = ("image", "img")
_IMAGE_NAME = re.compile(
    r"(image|img|imaging|ct|mri?|scan|volume|pet|t[12](c|ce|w|gd)?|flair|adc|dwi)([-_ ]?\d+)?"
    r"|(image|img)[-_ ].*"
)
_MASK_NAME = re.compile(r"seg|mask|label|annot|rater|reader|expert|observer|contour|^gt")
_SERIES_FOLDER = re.compile(r"dicom|dcm|images?|series|ct|mri?", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(mask|label|seg|segmentation|annotation|rater)s?", re.IGNORECASE)


@dataclass(frozen=True)
class Member:
    """An image file, or the folder of a DICOM series, with the name that it goes by."""

    name: str
    path: Path
    series: bool = False
    mask_like: bool = False
    model_made: bool = False
    any_task: bool = False

    def matches(self, pattern: str) -> bool:
        spellings = (folded(self.name), folded(self.path.name))
        return any(folded(pattern) == s or fnmatchcase(s, folded(pattern)) for s in spellings)


def members_by_folder(root: Path, listing: Listing) -> dict[tuple[str, ...], list[Member]]:
    """The images under `root`. A series or a `masks` folder joins the folder that it serves."""
    groups: dict[tuple[str, ...], list[Member]] = {}
    for parts, names in listing.items():
        folder = root.joinpath(*parts)
        kinds = {name: file_kind(folder / name) for name in sorted(names, key=natural)}
        files = [name for name, kind in kinds.items() if kind not in (None, "DICOM")]
        in_masks = bool(parts and _MASK_FOLDER.fullmatch(parts[-1]))
        owner = parts[:-1] if in_masks else parts
        case = full_path(root.joinpath(*owner)).name
        members = [_member(folder / name, case, in_masks) for name in files]
        if _has_scan([folder / name for name, kind in kinds.items() if kind == "DICOM"], parts):
            # A folder called dicom or masks is a part of the case above it.
            inner = in_masks or bool(parts and _SERIES_FOLDER.fullmatch(parts[-1]))
            owner = parts[:-1] if in_masks or (inner and not members) else parts
            members.append(Member(parts[-1] if inner else "dicom", folder, True, in_masks))
        if members:
            groups.setdefault(owner, []).extend(members)
    for parts, members in list(groups.items()):
        if parts and [member.path for member in members] == [root.joinpath(*parts)]:
            above = [parts[:depth] for depth in range(len(parts)) if parts[:depth] in groups]
            if above and (above[-1] or _is_one_case(groups[()])):
                mask_like = has_mask_name(parts[-1])
                groups[above[-1]].append(Member(parts[-1], members[0].path, True, mask_like))
                del groups[parts]
    return groups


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
    stem = composed(split_suffix(path.name)[0])
    # case07_alice.nii.gz is alice's mask, in every case.
    prefix = re.compile(rf"^{re.escape(composed(case))}[-_ .]+(?=.)", re.IGNORECASE)
    name = prefix.sub("", stem)
    if is_marked(name):
        return Member(prefix.sub("", unmarked(stem)), path, mask_like=True, model_made=True)
    segmentation = path.name.lower().endswith(".seg.nrrd")
    return Member(name, path, False, in_masks or segmentation or has_mask_name(name))


def choose_images(members: list[Member], patterns: tuple[str, ...], folder: Path) -> list[Member]:
    """The members that hold the image's channels, in order."""
    choices = some([member.path.name for member in members], 20)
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
