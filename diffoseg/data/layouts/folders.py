"""A folder per case, holding one image and a mask per rater."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from diffoseg.data.assembly import read_files
from diffoseg.data.identifiers import Spellings
from diffoseg.data.io import split_suffix
from diffoseg.data.layouts.case_folder import (
    PLAIN_IMAGE_NAMES,
    Groups,
    Member,
    choose_images,
    looks_like_image,
    members_by_folder,
)
from diffoseg.data.layouts.found import Found, Item, MaskFile, Reader, Search, refuse, shortest_ids
from diffoseg.data.listing import composed, folded, full_path, natural
from diffoseg.data.manifest import Manifest, apply_manifest, manifest_over
from diffoseg.data.model_made import MaskFiles, one_each, unmarked
from diffoseg.data.options import DataOptions
from diffoseg.data.splits import split_named
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

_TASK = re.compile(r"task[-_ ]?(\d+)[-_ ]", re.IGNORECASE)


def find(search: Search) -> Found | None:
    root, options = search.path, search.options
    groups = members_by_folder(root, search.listing, options.image) if search.need_masks else {}
    if len(groups) > 1:
        groups.pop((), None)  # Pictures beside the case folders belong to no case.
    if not groups:
        return None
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
            images = choose_images(members, options.image, folder)
            others = [member for member in members if member not in images]
            spare = [member for member in others if _is_spare(member, images[0], options)]
            unread.update(member.path.name for member in spare)
            masks = [m for m in others if m not in spare and _task_of(m) in (None, task)]
            files = _by_rater([mask for mask in masks if not mask.is_named], raters)
            read = partial(read_files, [m.path for m in images], one_each(files))
        except DiffosegError as error:
            read, images = partial(refuse, error), []
        split = next(filter(None, map(split_named, reversed(parts[:-1]))), None)
        paths = tuple(member.path for member in members if not member.is_named)
        item = Item(name, name, read, split, masks=tuple(files), files=paths)
        item.images = [image.path for image in images]
        item.mask_files = [MaskFile(m.name, m.path, m.model_made, m.structure) for m in masks]
        items.append(item)
    found = Found(
        "a folder per case",
        home,
        items,
        sorted(raters.names, key=natural),
        warnings=raters.warnings(),
    )
    if unread:
        found.notes.append(f"Left out, as neither image nor mask: {some(sorted(unread))}.")
    if options.patient is None and _is_nested(list(groups)):
        found.notes.append(
            "Each case folder counts as one patient. If cases share a patient, say how their "
            "ids show it with --set data.patient=REGEX."
        )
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


def _is_spare(member: Member, image: Member, options: DataOptions) -> bool:
    """Whether a file that was not chosen is one more image, and so no rater's mask."""
    if options.image and looks_like_image(member):
        return True
    return member.series and not member.mask_like and folded(image.name) not in PLAIN_IMAGE_NAMES


def folder_ids(root: Path, folders: list[tuple[str, ...]]) -> list[str]:
    shared = len(shared_parent(folders))
    names = [parts[shared:] or (full_path(root).name,) for parts in folders]
    if _is_nested(folders):  # In patient/visit, the last name alone says too little.
        names = [(*parts[:-2], "_".join(parts[-2:])) for parts in names]
    return shortest_ids(names)


def shared_parent(folders: list[tuple[str, ...]]) -> tuple[str, ...]:
    shared = folders[0][:-1]
    for parts in folders:
        while parts[:-1][: len(shared)] != shared:
            shared = shared[:-1]
    return shared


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
