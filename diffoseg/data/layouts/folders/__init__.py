"""A folder per case, with an image and a mask per rater. To predict on, any images will do."""

import re
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from diffoseg.data.case import CaseFiles, MaskFile
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.layouts.discovery import Search
from diffoseg.data.layouts.folders.dicom_files import shared_place
from diffoseg.data.layouts.folders.exports import sort_into_cases
from diffoseg.data.layouts.folders.members import (
    PLAIN_IMAGE_NAMES,
    SERIES_FOLDER,
    Groups,
    Member,
    as_masks,
    choose_images,
    is_visit,
)
from diffoseg.data.layouts.lidc_png import slice_id
from diffoseg.data.listing import Place, full_path
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.model_made import unmarked
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json
from diffoseg.utils.names import case_id, composed, folded, shortest_ids
from diffoseg.utils.problems import some

# Last, as loose files may be anything.
ORDER = 90

RECORD_FILE = "diffoseg-data.json"
_FORMAT = 2
_TASK = re.compile(r"task[-_ ]?(\d+)[-_ ]", re.IGNORECASE)
_PATIENT = re.compile(r"(p|pt|pat|patient|sub|subj|subject)[-_ ]?\d+", re.IGNORECASE)


class CaseRecord(BaseModel):
    patient: str
    attributes: dict[str, str] = {}
    source: str = ""


class ScanRecord(BaseModel):
    patients: dict[str, str]
    raters: list[str]


class FolderRecord(BaseModel):
    """The file in which `prepare` keeps what a folder per case cannot show.

    Attributes:
        source: A digest of the source's path and settings, which tells a rerun from other work.
        complete: Every case has been tried.
        raters: The names of the raters' files, in order.
        rater_names: Each rater's own name, by the name of their files.
        structures: Each named structure, by the name of its files.
        scans: The finished scans of a LIDC download, by folder, with each case's patient.
        learnt_from: As in `Dataset`. Format 1 has no synthetic cases.
    """

    format: int = _FORMAT
    source: str
    complete: bool = False
    raters: list[str] = []
    rater_names: dict[str, str] = {}
    structures: dict[str, str] = {}
    lidc: bool = False
    ranked: bool = False
    cases: dict[str, CaseRecord] = {}
    scans: dict[str, ScanRecord] = {}
    learnt_from: list[str] = []


def read_record(folder: Path) -> FolderRecord | None:
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    try:
        return FolderRecord.model_validate(read_versioned_json(path, newest=_FORMAT))
    except ValidationError as error:
        field = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise DiffosegError(
            f"has a missing or wrong field, {field}.",
            "Delete it and run `diffoseg prepare` again.",
            path,
        ) from None


def _record_over(folder: Path, cases: list[CaseFiles]) -> FolderRecord | None:
    """The record of a prepared folder, also when `folder` is just one of its cases."""
    alone = [case.id for case in cases] == [case_id(full_path(folder).name)]
    return read_record(folder) or (read_record(full_path(folder).parent) if alone else None)


def _as_prepared(dataset: Dataset, record: FolderRecord | None) -> Dataset:
    """`dataset`, with what the record keeps of its raters and patients."""
    if record is None:
        return dataset
    if not record.complete:
        cause = "`diffoseg prepare`, `fill` or `augment` was interrupted here: cases are missing."
        fix = "Run the same command again to finish it."
        dataset.problems.append(DiffosegError(cause, fix, dataset.folder))
    dataset.raters = tuple(record.rater_names.get(stem, stem) for stem in record.raters)
    dataset.lidc, dataset.ranked = record.lidc, record.ranked
    dataset.learnt_from = record.learnt_from
    # A prepared case's folder is named by its id, which must not be escaped a second time.
    ids = {case_id(name): name for name in record.cases}
    for case in dataset.entries:
        case.id = ids.get(case.id, case.id)
        if own := record.cases.get(case.id):
            case.patient, case.attributes, case.source = own.patient, own.attributes, own.source
            case.own_patient = False
    return dataset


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
    if record := _record_over(home, cases):
        groups = {parts: [_named(m, record) for m in own] for parts, own in groups.items()}
    task = _choose_task(groups, options.task, root)
    unread: set[str] = set()
    for case, (parts, members) in zip(cases, groups.items(), strict=True):
        folder, images = root.joinpath(*parts), []
        case.split = next(filter(None, map(split_named, reversed(parts[:-1]))), "")
        case.files = tuple(member.path for member in members if not member.is_named)
        are_masks = all(member.mask_like and not member.is_namesake(folder) for member in members)
        try:
            if search.need_images or options.image or not are_masks:
                images = choose_images(members, options.image, folder)
        except DiffosegError as error:
            case.problems = (error,)
            continue
        others = [member for member in members if member not in images]
        spare = [member for member in others if _is_spare(member, images, options)]
        unread.update(member.path.name for member in spare)
        case.image = [member.image for member in images]
        case.mask_files = [m.mask for m in others if m not in spare and _task_of(m) in (None, task)]
    dataset = Dataset("a folder per case", home, cases, problems=strays)
    dataset.nested = _is_nested(list(groups))
    if unread:
        dataset.notes.append(f"Left out, as neither image nor mask: {some(sorted(unread))}.")
    return _as_prepared(dataset, record)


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
        structure = record.structures.get(stem, structure)
        stem = composed(member.path.parent.name)
    if not (name := record.rater_names.get(unmarked(stem))):
        return replace(member, structure=structure)
    if structure is None and len(record.structures) == 1 and not member.outlines:
        (structure,) = record.structures.values()
    return replace(member, name=name, mask_like=True, any_task=True, structure=structure)


def _is_spare(member: Member, images: list[Member], options: DataOptions) -> bool:
    """Whether a file that was not chosen is one more image, and so no rater's mask."""
    if not images:
        return False
    if (options.image or images[0].drawn_on) and member.looks_like_image:
        return True
    return member.series and not member.mask_like and not images[0].is_plain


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
    record = _record_over(path.parent, cases) if in_case else None
    return replace(_as_prepared(dataset, record), problems=[])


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
        if not (parts and images[0].is_plain):
            unsure += [
                m.path for m in members if m not in images and (m.structure or not m.mask_like)
            ]
    if unsure:
        log.info(
            f"Taken for masks, and not predicted: {some(unsure, 4)}. "
            "If one is an image, predict on its own path, or rename it."
        )
    # A series' folder called dicom is a part of the case above it, as a file called image is.
    is_series, top = list(groups) == [()] and groups[()][0].series, full_path(root)
    is_part = is_series and SERIES_FOLDER.fullmatch(top.name) and top.parent.name
    home, cases = _cases_in(top.parent if is_part else root, list(chosen))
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
    dataset = _as_prepared(Dataset("images", home, cases), _record_over(home, cases))
    return dataset if cases or dataset.problems else None


def _case_images(
    members: list[Member], folder: Path, is_root: bool, options: DataOptions
) -> list[Member] | None:
    """The channels of a folder that is one case. None where each file is an image of its own."""
    if any(member.matches(pattern) for member in members for pattern in options.image):
        return choose_images(members, options.image, folder)
    if any(member.drawn_on for member in members):
        return choose_images(members, (), folder)
    plain = any(member.is_plain for member in members)
    with_masks = len({member.mask_like for member in members}) == 2
    if is_root and not (plain or with_masks or all(member.series for member in members)):
        return None
    if not with_masks and sum(member.looks_like_image for member in members) > 1:
        return None
    try:
        return choose_images(members, (), folder)
    except DiffosegError:
        if with_masks and not is_root:
            raise
        return None
