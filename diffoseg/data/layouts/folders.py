"""A folder per case, holding one image and a mask per rater."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from diffoseg.data.layouts.case_folder import (
    PLAIN_IMAGE_NAMES,
    Groups,
    Member,
    choose_images,
    is_visit,
    looks_like_image,
)
from diffoseg.data.layouts.dicom_files import shared_place
from diffoseg.data.layouts.exports import sort_into_cases
from diffoseg.data.layouts.found import Found, Item, MaskFile, Reader, Search, refuse
from diffoseg.data.layouts.masks_only import as_masks
from diffoseg.data.listing import full_path
from diffoseg.data.manifest import Manifest, apply_manifest, manifest_over
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import read_files
from diffoseg.data.splits import split_named
from diffoseg.io import split_suffix
from diffoseg.io.model_made import MaskFiles, one_each, unmarked
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import Spellings, composed, folded, natural, shortest_ids
from diffoseg.utils.problems import some

_TASK = re.compile(r"task[-_ ]?(\d+)[-_ ]", re.IGNORECASE)
_PATIENT = re.compile(r"(p|pt|pat|patient|sub|subj|subject)[-_ ]?\d+", re.IGNORECASE)


def find(search: Search) -> Found | None:
    root, options = search.path, search.options
    if not search.need_masks:
        return None
    groups, strays = sort_into_cases(root, search.listing, options)
    if not groups:
        return None
    if len(groups) > 1 and not any(member.outlines for member in groups.get((), ())):
        groups.pop((), None)  # Pictures beside the case folders belong to no case.
    groups = as_masks(root, groups, options)
    home, ids = root.joinpath(*shared_parent(list(groups))), folder_ids(root, list(groups))
    manifest = manifest_over(home, ids)
    if manifest:
        groups = {parts: [_named(m, manifest) for m in own] for parts, own in groups.items()}
    task = _choose_task(groups, options.task, root)
    raters = Spellings("rater")
    unread: set[str] = set()
    items = []
    for name, (parts, members) in zip(ids, groups.items(), strict=True):
        folder = root.joinpath(*parts)
        read: Reader
        files: MaskFiles = {}
        images: list[Member] = []
        masks: list[Member] = []
        try:
            if search.need_images or options.image or not _are_masks(members, folder):
                images = choose_images(members, options.image, folder)
            others = [member for member in members if member not in images]
            spare = [member for member in others if _is_spare(member, images, options)]
            unread.update(member.path.name for member in spare)
            masks = [m for m in others if m not in spare and _task_of(m) in (None, task)]
            files = _by_rater([mask for mask in masks if not mask.is_named], raters)
            read = partial(read_files, [m.image for m in images], one_each(files))
            known = [member.image for member in images]
        except DiffosegError as error:
            read, known = partial(refuse, error), None
        split = next(filter(None, map(split_named, reversed(parts[:-1]))), None)
        paths = tuple(member.path for member in members if not member.is_named)
        item = Item(
            name,
            patient_above(parts) or name,
            read,
            split,
            masks=tuple(files),
            files=paths,
            own_patient=True,
        )
        item.images, item.mask_files = known, [*map(_mask_file, masks)]
        items.append(item)
    found = Found(
        "a folder per case",
        home,
        items,
        sorted(raters.names, key=natural),
        problems=strays,
        warnings=raters.warnings(),
        nested=_is_nested(list(groups)),
    )
    if unread:
        found.notes.append(f"Left out, as neither image nor mask: {some(sorted(unread))}.")
    apply_manifest(found)
    return found


def _named(member: Member, manifest: Manifest) -> Member:
    """A prepared mask under its own names, which a file's name cannot always hold."""
    stem, structure = composed(split_suffix(member.path.name)[0]), member.structure
    if structure is not None:
        stem, structure = (
            composed(member.path.parent.name),
            manifest.structures.get(stem, structure),
        )
    if not (name := manifest.rater_names.get(unmarked(stem))):
        return replace(member, structure=structure)
    if structure is None and len(manifest.structures) == 1 and not member.outlines:
        (structure,) = manifest.structures.values()
    return replace(member, name=name, mask_like=True, any_task=True, structure=structure)


def _mask_file(mask: Member) -> MaskFile:
    contents = mask.outlines.contents if mask.outlines else None
    return MaskFile(mask.name, mask.path, mask.model_made, mask.structure, contents)


def _are_masks(members: list[Member], folder: Path) -> bool:
    is_namesake = folded(full_path(folder).name) in (folded(member.name) for member in members)
    return all(member.mask_like for member in members) and not is_namesake


def _is_spare(member: Member, images: list[Member], options: DataOptions) -> bool:
    """Whether a file that was not chosen is one more image, and so no rater's mask."""
    if not images:
        return False
    if (options.image or images[0].drawn_on) and looks_like_image(member):
        return True
    is_plain = folded(images[0].name) in PLAIN_IMAGE_NAMES
    return member.series and not member.mask_like and not is_plain


def folder_ids(root: Path, folders: list[tuple[str, ...]]) -> list[str]:
    shared = len(shared_parent(folders))
    names = [parts[shared:] or (full_path(root).name,) for parts in folders]
    if _is_nested(folders):  # In patient/visit, the last name alone says too little.
        names = [(*parts[:-2], "_".join(parts[-2:])) for parts in names]
    return shortest_ids(names)


def patient_above(parts: tuple[str, ...]) -> str:
    """The patient of a case in p01/visit2."""
    if len(parts) < 2 or split_named(parts[-2]):
        return ""
    return composed(parts[-2]) if is_visit(parts[-1]) or _PATIENT.fullmatch(parts[-2]) else ""


def shared_parent(folders: list[tuple[str, ...]]) -> tuple[str, ...]:
    return shared_place([parts[:-1] for parts in folders])


def _is_nested(folders: list[tuple[str, ...]]) -> bool:
    shared = len(shared_parent(folders))
    return any(not split_named(part) for parts in folders for part in parts[shared:-1])


def _task_of(member: Member) -> int | None:
    match = None if member.any_task else _TASK.match(member.name)
    return int(match[1]) if match else None


def _choose_task(groups: Groups, wanted: int | None, root: Path) -> int | None:
    named = (_task_of(member) for members in groups.values() for member in members)
    tasks = sorted({task for task in named if task is not None})
    if not tasks or wanted in tasks:
        return wanted
    if wanted is None and len(tasks) == 1:
        return tasks[0]
    raise DiffosegError(
        f"has masks for the tasks {some(tasks)}" + ("." if wanted is None else f", not {wanted}."),
        f"Choose one, for example with --set data.task={tasks[0]}.",
        root,
    )


def _by_rater(masks: list[Member], raters: Spellings) -> MaskFiles:
    paths: dict[tuple[str, bool], Path] = {}
    for mask in masks:
        rater = raters.first(mask.name)
        if earlier := paths.get((rater, mask.model_made)):
            raise DiffosegError(
                f"is a second mask by {rater}, beside {earlier.name}.",
                "Remove or rename one of them.",
                mask.path,
            )
        paths[rater, mask.model_made] = mask.path
    return paths
