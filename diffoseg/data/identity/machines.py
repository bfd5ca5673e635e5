"""What a machine made is no rater's, unless the user names it as one."""

from dataclasses import replace

from diffoseg.data.case import CaseFiles, MaskFile
from diffoseg.data.dataset import Dataset
from diffoseg.data.options import DataOptions, set_flag
from diffoseg.data.structure_names import split_off, structure_identity
from diffoseg.io.model_made import has_header_mark
from diffoseg.utils.names import identity, natural
from diffoseg.utils.problems import some

# Stands for all of a file that names no structures.
_WHOLE = ""


def leave_out_machines(dataset: Dataset, options: DataOptions, candidate: str | None) -> None:
    """Where nothing else is there, it is all read as model-made, so that `check` can show it."""
    unnamed = [_unnamed(case, options, candidate, dataset.names_raters) for case in dataset.entries]
    listed = [
        (file, names)
        for case, own in zip(dataset.entries, unnamed, strict=True)
        for file, names in zip(case.mask_files, own, strict=True)
    ]
    if not (left := [(file, names) for file, names in listed if names]):
        return
    raters = ",".join(sorted({file.rater for file, _ in listed}, key=natural))
    fix = f"To count them, name the raters: {set_flag('raters', raters)}."
    dataset.machines_fix = fix
    only_machines = all(names == _held(file) for file, names in listed)
    kept = []
    for case, own in zip(dataset.entries, unnamed, strict=True):
        if only_machines or any(own):
            case.files += tuple(file.path for file in case.mask_files)
        if only_machines:
            case.mask_files = [file._replace(model_made=True) for file in case.mask_files]
        else:
            case.mask_files = list(filter(None, map(_without, case.mask_files, own)))
        if case.mask_files or not any(own):
            kept.append(case)
    dataset.entries = kept
    if only_machines:
        return
    dataset.skipped += [
        f"{name} in {file.path}: made by a machine".removeprefix(" in ")
        for file, names in left
        for name in sorted(names)
    ]
    if any(names != _held(file) for file, names in left):
        fix += " Beside a rater's own structures, they must be in data.structures too."
    files = some([file.path for file, _ in left], 3)
    dataset.warnings.append(f"Left out, as made by a machine: outlines in {files}. {fix}")


def _unnamed(
    case: CaseFiles, options: DataOptions, candidate: str | None, all_named: bool
) -> list[set[str]]:
    """For each of a case's files, what a machine made in it that does not count."""
    made = [(file, _by_machine(file)) for file in case.mask_files]
    people = {identity(f.rater) for f, own in made if _held(f) - own and not f.model_made}

    def counts(file: MaskFile, name: str) -> bool:
        rater, observers = identity(file.rater), options.observers
        if (candidate and rater == identity(candidate)) or split_off(name or file.rater, observers):
            return True
        if not (all_named or rater in map(identity, (*options.raters, *observers))):
            return False
        # A consensus that was imported into someone's own set is not theirs.
        asked = map(structure_identity, options.structures)
        return rater not in people or not name or structure_identity(name) in asked

    return [{name for name in own if not counts(file, name)} for file, own in made]


def _held(file: MaskFile) -> set[str]:
    return set(file.contents.drawn) if file.contents else {_WHOLE}


def _by_machine(file: MaskFile) -> set[str]:
    if file.model_made:  # It is marked as such already.
        return set()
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
