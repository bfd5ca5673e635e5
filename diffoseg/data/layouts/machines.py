"""What a machine made is no rater's, unless the user names it as one."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from diffoseg.data.layouts.found import Found, Item, MaskFile
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import read_files
from diffoseg.data.structure_names import split_off, structure_identity
from diffoseg.io.model_made import has_header_mark, one_each
from diffoseg.io.structures import contents_of, is_slicers
from diffoseg.utils.names import identity, natural
from diffoseg.utils.problems import collect, some

# Stands for all of a file that names no structures.
_WHOLE = ""


def leave_out_machines(found: Found, options: DataOptions, candidate: str | None) -> None:
    """Where nothing else is there, it is all read as model-made, so that `check` can show it."""
    named = _Named(options, candidate, found.names_raters)
    unnamed: list[dict[Path, set[str]]] = []
    for item in found.items:
        item.mask_files = [_with_contents(file) for file in item.mask_files]
        unnamed.append(named.left_out(item))
    if not any(unnamed):
        return
    only_machines = all(
        own.get(file.path, set()) == _held(file)
        for item, own in zip(found.items, unnamed, strict=True)
        for file in item.mask_files
    )
    left = [
        (file, own[file.path])
        for item, own in zip(found.items, unnamed, strict=True)
        for file in item.mask_files
        if file.path in own
    ]
    raters = sorted({file.rater for item in found.items for file in item.mask_files}, key=natural)
    fix = f"To count them, name the raters: --set {shlex.quote('data.raters=' + ','.join(raters))}."
    for item, own in zip(found.items, unnamed, strict=True):
        if only_machines:
            _replace_files(
                item, [file._replace(model_made=True) for file in item.mask_files], found
            )
        elif own:
            rest = (_without(file, own.get(file.path, set())) for file in item.mask_files)
            _replace_files(item, [file for file in rest if file], found)
    found.items = [
        item for item, own in zip(found.items, unnamed, strict=True) if item.mask_files or not own
    ]
    found.raters = [r for r in found.raters if any(r in i.real | i.model_made for i in found.items)]
    found.skipped += [
        f"{name} in {file.path}: made by a machine".removeprefix(" in ")
        for file, names in left
        for name in sorted(names) * (not only_machines)
    ]
    found.machines_fix = fix
    if not only_machines:
        files = some([file.path for file, _ in left], 3)
        fix += " Beside a rater's own structures, they must be in data.structures too." * any(
            names != _held(file) for file, names in left
        )
        found.warnings.append(f"Left out, as made by a machine: outlines in {files}. {fix}")


@dataclass(frozen=True)
class _Named:
    """`all_raters`: a table or a user's own layout has named each file's rater."""

    options: DataOptions
    candidate: str | None
    all_raters: bool

    def left_out(self, item: Item) -> dict[Path, set[str]]:
        made = [(file, _by_machine(file)) for file in item.mask_files if not file.model_made]
        people = {identity(file.rater) for file, own in made if _held(file) - own}
        left = {
            file.path: {name for name in own if not self._counts(file, name, people)}
            for file, own in made
        }
        return {path: names for path, names in left.items() if names}

    def _counts(self, file: MaskFile, name: str, people: set[str]) -> bool:
        rater, observers = identity(file.rater), self.options.observers
        if self.candidate and rater == identity(self.candidate):
            return True
        if split_off(name or file.rater, observers):
            return True
        if not (self.all_raters or rater in map(identity, (*self.options.raters, *observers))):
            return False
        # A consensus that was imported into someone's own set is not theirs.
        asked = map(structure_identity, self.options.structures)
        return rater not in people or not name or structure_identity(name) in asked


def _with_contents(file: MaskFile) -> MaskFile:
    if file.contents is None:
        with collect([]):  # A damaged file is reported when it is read.
            return file._replace(contents=contents_of(file.path))
    return file


def _held(file: MaskFile) -> set[str]:
    return set(file.contents.drawn) if file.contents else {_WHOLE}


def _by_machine(file: MaskFile) -> set[str]:
    if file.contents:
        return set(file.contents.machine_made) & _held(file)
    return {_WHOLE} if file.path.is_file() and has_header_mark(file.path) else set()


def _without(file: MaskFile, names: set[str]) -> MaskFile | None:
    if not names:
        return file
    if not file.contents or names == _held(file):
        return None
    drawn = tuple(name for name in file.contents.drawn if name not in names)
    return file._replace(contents=replace(file.contents, drawn=drawn))


def _replace_files(item: Item, files: list[MaskFile], found: Found) -> None:
    item.files = (*item.files, *(file.path for file in item.mask_files))
    item.mask_files = files
    if item.images is not None:
        raters = {identity(rater): rater for rater in found.raters}
        masks = {
            (raters[identity(file.rater)], file.model_made): file.path
            for file in files
            if identity(file.rater) in raters and (not file.contents or is_slicers(file.path))
        }
        item.read, item.masks = partial(read_files, item.images, one_each(masks)), tuple(masks)
