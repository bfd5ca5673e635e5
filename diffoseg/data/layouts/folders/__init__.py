"""A folder per case, with an image and a mask per rater. To predict on, any images will do."""

import re
from dataclasses import replace
from pathlib import Path

from diffoseg.data.case import CaseFiles, MaskFile
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.layouts.folders.dicom_files import Place, shared_place
from diffoseg.data.layouts.folders.exports import sort_into_cases
from diffoseg.data.layouts.folders.members import (
    PLAIN_IMAGE_NAMES,
    SERIES_FOLDER,
    Groups,
    Member,
    as_masks,
    choose_images,
    is_visit,
    looks_like_image,
)
from diffoseg.data.layouts.lidc_png import slice_id
from diffoseg.data.layouts.search import Search
from diffoseg.data.listing import full_path
from diffoseg.data.options import DataOptions
from diffoseg.data.prepared_record import FolderRecord, as_prepared, record_over
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.model_made import unmarked
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id, composed, folded, shortest_ids
from diffoseg.utils.problems import some

# Last, as loose files may be anything.
ORDER = 90

_TASK = re.compile(r"task[-_ ]?(\d+)[-_ ]", re.IGNORECASE)
_PATIENT = re.compile(r"(p|pt|pat|patient|sub|subj|subject)[-_ ]?\d+", re.IGNORECASE)


def find(search: Search) -> Dataset | None:
    if search.need_masks:
        return _cases_with_masks(search)
    if search.path.is_file():
        return _one_image(search.path) if file_kind(search.path) else None
    return _images_in(search)


def _cases_with_masks(search: Search) -> Dataset | None:
    root, options = search.path, search.options
    groups, strays = sort_into_cases(root, search.listing, options)
    if not groups:
        return None
    if len(groups) > 1 and not any(member.outlines for member in groups.get((), ())):
        groups.pop((), None)  # Pictures beside the case folders belong to no case.
    groups = as_masks(root, groups, options)
    home, cases = _cases_in(root, list(groups))
    if record := record_over(home, cases):
        groups = {parts: [_named(m, record) for m in own] for parts, own in groups.items()}
    task = _choose_task(groups, options.task, root)
    unread: set[str] = set()
    for case, (parts, members) in zip(cases, groups.items(), strict=True):
        folder, images = root.joinpath(*parts), []
        case.split = next(filter(None, map(split_named, reversed(parts[:-1]))), "")
        case.files = tuple(member.path for member in members if not member.is_named)
        try:
            if search.need_images or options.image or not _are_masks(members, folder):
                images = choose_images(members, options.image, folder)
        except DiffosegError as error:
            case.problems = (error,)
            continue
        others = [member for member in members if member not in images]
        spare = [member for member in others if _is_spare(member, images, options)]
        unread.update(member.path.name for member in spare)
        case.image = [member.image for member in images]
        case.mask_files = [
            _mask_file(m) for m in others if m not in spare and _task_of(m) in (None, task)
        ]
    dataset = Dataset("a folder per case", home, cases, problems=strays)
    dataset.nested = _is_nested(list(groups))
    if unread:
        dataset.notes.append(f"Left out, as neither image nor mask: {some(sorted(unread))}.")
    return as_prepared(dataset, record)


def _cases_in(root: Path, folders: list[Place]) -> tuple[Path, list[CaseFiles]]:
    """The folder that holds them all, and a case with its id and patient for each."""
    shared = _shared_parent(folders or [()])
    names = [parts[len(shared) :] or (full_path(root).name,) for parts in folders]
    if folders and _is_nested(folders):  # In patient/visit, the last name alone says too little.
        names = [(*parts[:-2], "_".join(parts[-2:])) for parts in names]
    return root.joinpath(*shared), [
        CaseFiles(name, patient=_patient_above(parts), own_patient=True)
        for name, parts in zip(shortest_ids(names), folders, strict=True)
    ]


def _named(member: Member, record: FolderRecord) -> Member:
    """A prepared mask under its own names, which a file's name cannot always hold."""
    stem, structure = composed(split_suffix(member.path.name)[0]), member.structure
    if structure is not None:
        stem, structure = (
            composed(member.path.parent.name),
            record.structures.get(stem, structure),
        )
    if not (name := record.rater_names.get(unmarked(stem))):
        return replace(member, structure=structure)
    if structure is None and len(record.structures) == 1 and not member.outlines:
        (structure,) = record.structures.values()
    return replace(member, name=name, mask_like=True, any_task=True, structure=structure)


def _mask_file(mask: Member) -> MaskFile:
    # An empty one is opened again, which reports it if it is damaged.
    contents = mask.outlines.contents if mask.outlines and mask.outlines.contents.drawn else None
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


def _patient_above(parts: Place) -> str:
    """The patient of a case in p01/visit2."""
    if len(parts) < 2 or split_named(parts[-2]):
        return ""
    return composed(parts[-2]) if is_visit(parts[-1]) or _PATIENT.fullmatch(parts[-2]) else ""


def _shared_parent(folders: list[Place]) -> Place:
    return shared_place([parts[:-1] for parts in folders])


def _is_nested(folders: list[Place]) -> bool:
    shared = len(_shared_parent(folders))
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


def _one_image(path: Path) -> Dataset:
    stem = split_suffix(path.name)[0]
    in_lidc = slice_id(path)
    in_case = folded(stem) in PLAIN_IMAGE_NAMES
    name = in_lidc or case_id(full_path(path).parent.name or stem if in_case else stem)
    # The masks beside a case's image show whether its third axis holds channels.
    beside = sorted(path.parent.glob("*seg*.nii*")) if in_case else []
    cases = [CaseFiles(name, path, {mask.name: mask for mask in beside}, files=(path,))]
    dataset = Dataset("an image", path.parent, cases, lidc=bool(in_lidc))
    record = record_over(path.parent, cases) if in_case else None
    return replace(as_prepared(dataset, record), problems=[])


def _images_in(search: Search) -> Dataset | None:
    """A DICOM series, or a folder of series and image files. Masks are neither needed nor read."""
    root = search.path
    chosen: dict[Place, list[Member] | DiffosegError] = {}
    loose: dict[Path, Place] = {}
    unsure: list[Path] = []
    groups, _ = sort_into_cases(root, search.listing, search.options)
    for parts, everything in groups.items():
        if not (members := [member for member in everything if not member.outlines]):
            continue
        try:
            images = _case_images(members, root.joinpath(*parts), not parts, search.options)
        except DiffosegError as error:
            chosen[parts] = error
            continue
        if images is None:
            kept = [member for member in members if not member.mask_like] or members
            loose |= {m.path: (*parts, split_suffix(full_path(m.path).name)[0]) for m in kept}
            unsure += [member.path for member in members if member not in kept]
            continue
        chosen[parts] = images
        if not parts or folded(images[0].name) not in PLAIN_IMAGE_NAMES:
            unsure += [
                m.path for m in members if m not in images and (m.structure or not m.mask_like)
            ]
    if unsure:
        log.info(
            f"Taken for masks, and not predicted: {some(unsure, 4)}. "
            "If one is an image, predict on its own path, or rename it."
        )
    is_series = list(groups) == [()] and groups[()][0].series
    home, cases = _cases_in(_case_folder(root) if is_series else root, list(chosen))
    for case, (parts, own) in zip(cases, chosen.items(), strict=True):
        case.files = tuple(member.path for member in groups[parts])
        if isinstance(own, DiffosegError):
            case.problems = (own,)
        else:
            case.image = [member.image for member in own]
            masks = (m for m in groups[parts] if m not in own and not m.outlines)
            case.mask_files = [MaskFile(mask.name, mask.path) for mask in masks]
    for name, path in zip(shortest_ids(list(loose.values())), loose, strict=True):
        cases.append(CaseFiles(slice_id(path) or name, path))
    dataset = as_prepared(Dataset("images", home, cases), record_over(home, cases))
    return dataset if cases or dataset.problems else None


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
