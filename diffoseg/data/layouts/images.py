"""Finding the images to predict on. Masks are neither needed nor read."""

from functools import partial
from pathlib import Path

from diffoseg.data.layouts.case_folder import (
    PLAIN_IMAGE_NAMES,
    SERIES_FOLDER,
    Member,
    choose_images,
    looks_like_image,
)
from diffoseg.data.layouts.exports import sort_into_cases
from diffoseg.data.layouts.folders import folder_ids, patient_above, shared_parent
from diffoseg.data.layouts.found import Found, Item, Reader, Search, refuse
from diffoseg.data.layouts.lidc_png import slice_id
from diffoseg.data.listing import Listing, full_path
from diffoseg.data.manifest import apply_manifest
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import Image, read_files
from diffoseg.io import file_kind, split_suffix
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id, folded, shortest_ids
from diffoseg.utils.problems import some


def find(search: Search) -> Found | None:
    """A file, a DICOM series, or a folder of those."""
    if search.need_masks:
        return None
    if search.path.is_file():
        return _one_file(search.path) if file_kind(search.path) else None
    found = _images(search.path, search.listing, search.options)
    return found if found.items or found.problems else None


def _one_file(path: Path) -> Found:
    stem = split_suffix(path.name)[0]
    in_lidc = slice_id(path)
    in_case = folded(stem) in PLAIN_IMAGE_NAMES
    name = in_lidc or case_id(full_path(path).parent.name or stem if in_case else stem)
    # The masks beside a case's image show whether its third axis holds channels.
    beside = sorted(path.parent.glob("*seg*.nii*")) if in_case else []
    read = partial(read_files, [path], {mask.name: mask for mask in beside})
    item = Item(name, name, read, files=(path,), images=[path], own_patient=True)
    found = Found("an image", path.parent, [item], (), lidc=bool(in_lidc))
    if in_case:
        apply_manifest(found)
        found.problems.clear()
    return found


def _images(root: Path, listing: Listing, options: DataOptions) -> Found:
    cases: dict[tuple[str, ...], Reader] = {}
    channels: dict[tuple[str, ...], list[Image]] = {}
    loose: dict[Path, tuple[str, ...]] = {}
    unsure: list[Path] = []
    groups = sort_into_cases(root, listing, options).groups
    for parts, everything in groups.items():
        if not (members := [member for member in everything if not member.outlines]):
            continue
        try:
            images = _case_images(members, root.joinpath(*parts), not parts, options)
        except DiffosegError as error:
            cases[parts] = partial(refuse, error)
            continue
        if images is None:
            kept = [member for member in members if not member.mask_like] or members
            loose |= {m.path: (*parts, split_suffix(full_path(m.path).name)[0]) for m in kept}
            unsure += [member.path for member in members if member not in kept]
            continue
        masks = {m.name: m.path for m in members if m not in images}
        channels[parts] = [member.image for member in images]
        cases[parts] = partial(read_files, channels[parts], masks)
        if not parts or folded(images[0].name) not in PLAIN_IMAGE_NAMES:
            unsure += [
                m.path for m in members if m not in images and (m.structure or not m.mask_like)
            ]
    if unsure:
        log.info(
            f"Taken for masks, and not predicted: {some(unsure, 4)}. "
            "If one is an image, predict on its own path, or rename it."
        )
    home = _case_folder(root) if list(groups) == [()] and groups[()][0].series else root
    ids = folder_ids(home, list(cases)) if cases else []
    items = [
        Item(
            name,
            patient_above(parts) or name,
            read,
            files=tuple(member.path for member in groups[parts]),
            images=channels.get(parts),
            own_patient=True,
        )
        for name, (parts, read) in zip(ids, cases.items(), strict=True)
    ]
    for name, path in zip(shortest_ids(list(loose.values())), loose, strict=True):
        name, read = slice_id(path) or name, partial(read_files, [path], {})
        items.append(Item(name, name, read, files=(path,), images=[path], own_patient=True))
    found = Found("images", home.joinpath(*shared_parent(list(cases) or [()])), items, ())
    apply_manifest(found)
    return found


def _case_folder(series: Path) -> Path:
    """A series' folder called dicom is a part of the case above it, as a file called image is."""
    folder = full_path(series)
    return folder.parent if SERIES_FOLDER.fullmatch(folder.name) and folder.parent.name else series


def _case_images(
    members: list[Member], folder: Path, is_root: bool, options: DataOptions
) -> list[Member] | None:
    """The channels of a folder that is one case. None where each file is an image of its own."""
    if any(member.matches(pattern) for member in members for pattern in options.image):
        return choose_images(members, options.image, folder)
    if any(member.drawn_on for member in members):
        return choose_images(members, (), folder)
    plain = any(folded(member.name) in PLAIN_IMAGE_NAMES for member in members)
    with_masks = len({member.mask_like for member in members}) == 2
    if is_root and not (plain or with_masks or all(member.series for member in members)):
        return None
    if not with_masks and sum(map(looks_like_image, members)) > 1:
        return None
    try:
        return choose_images(members, (), folder)
    except DiffosegError:
        if with_masks and not is_root:
            raise
        return None
