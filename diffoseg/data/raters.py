"""Who drew what, as labels or as named structures, settled once for every layout and command."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from diffoseg.data.case import LABEL_MAP, CaseFiles, MaskFile, files_of, folder_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.options import DataOptions, set_flag
from diffoseg.data.reading.legends import legend_of
from diffoseg.data.structure_names import (
    StructureNames,
    crossed_words,
    is_target,
    last_word,
    likely_observers,
    split_off,
    structure_identity,
)
from diffoseg.io import read_raster
from diffoseg.io.model_made import has_header_mark
from diffoseg.io.structures import contents_of, dicom_kind, is_slicers
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import Spellings, identity, natural, tidied
from diffoseg.utils.problems import collect, some

_CASES_COMPARED = 5
# The share of one mask that lies in another, where both are readings of one thing.
_ALIKE, _INSIDE = 0.75, 0.99


def name_raters(dataset: Dataset, candidate: str | None = None) -> None:
    """Settle the cases' `outlines`, raters and structures. A `candidate` may be a machine."""
    options = dataset.options
    if candidate and options.observers:
        options = options.model_copy(update={"observers": (*options.observers, candidate)})
    if not any(case.mask_files for case in dataset.entries):
        return
    for case in dataset.entries:
        case.mask_files = [*map(_with_contents, case.mask_files)]
    _leave_out_machines(dataset, options, candidate)
    for case in dataset.entries:
        case.outlines = case.mask_files
    if _has_names(dataset, options):
        return _name_structures(dataset, options, candidate)
    _join_raters(dataset)
    _refuse_crossed_names(dataset, options)
    legend = dataset.options.legend
    if len(set(legend.values())) > 1 and any(map(is_slicers, files_of(dataset.entries))):
        labels = some([f"{name} is {label}" for name, label in legend.items()])
        dataset.notes.append(f"Each segment has its label by its name (data.legend): {labels}.")


def _with_contents(file: MaskFile) -> MaskFile:
    with collect([]):  # A damaged file is reported when it is read.
        return file._replace(contents=file.contents or contents_of(file.path))
    return file


def _has_names(dataset: Dataset, options: DataOptions) -> bool:
    """Slicer's segments are read as labels where that loses nothing, and then get a legend."""
    files = [file for case in dataset.entries for file in case.mask_files]
    if options.structures or options.rename or _observers(options):
        return bool(files)
    if any(file.structure or dicom_kind(file.path) for file in files):
        return True
    if options.legend or options.overlap != "error":
        return False
    if legend := legend_of(files):
        dataset.options = dataset.options.model_copy(update={"legend": legend})
    return legend is None


def _join_raters(dataset: Dataset, names: StructureNames | None = None) -> None:
    """Give each rater one spelling, and refuse two outlines of one thing by one rater."""
    raters = Spellings("rater")
    for case in dataset.entries:
        case.outlines = [each._replace(rater=raters.first(each.rater)) for each in case.outlines]
        firsts: dict[tuple[str, bool, str | None], MaskFile] = {}
        for each in case.outlines:
            first = firsts.setdefault((each.rater, each.model_made, each.structure), each)
            if first is not each and (problem := _repeated(first, each, names)):
                case.problems += (problem,)
    # A prepared folder has given their order.
    order = {name: place for place, name in enumerate(dataset.raters)}
    by_name = sorted(raters.names, key=natural)
    dataset.raters = tuple(sorted(by_name, key=lambda name: order.get(name, len(order))))
    dataset.warnings += raters.warnings()


def _repeated(
    first: MaskFile, last: MaskFile, names: StructureNames | None
) -> DiffosegError | None:
    rater, name = last.rater, last.structure or ""
    if names is None:
        cause = f"is a second mask by {rater}, beside {first.path.name}."
        return DiffosegError(cause, "Remove or rename one of them.", last.path)
    if last.path != first.path:
        cause = f"is a second outline of {name} by {rater}, beside {first.path.name}."
        fix = "If two observers drew them, put each file in a folder named after its observer. "
        return DiffosegError(cause, fix + "If not, remove one.", last.path)
    if names.is_renamed(name):  # The user has made them parts of one structure.
        return None
    cause = f"holds {first.written!r} and {last.written!r}, which are both {name} by {rater}."
    return DiffosegError(cause, "Rename one of them, and export again.", last.path)


def _name_structures(dataset: Dataset, options: DataOptions, candidate: str | None) -> None:
    cases = [case for case in dataset.entries if not case.problems]
    skipped = [line for case in cases for line in _list_structures(case, options)]
    if not options.observers:
        lone = [case for case in cases if len({each.rater for each in case.outlines}) == 1]
        held = (file.contents for case in lone for file in case.mask_files)
        if words := likely_observers([[*c.drawn, *c.machine_made] for c in held if c]):
            dataset.observers_fix = set_flag("observers", ",".join(words))
    skipped += _split_observers(cases, dataset, _observers(options), candidate)
    names = StructureNames(chain(*map(_names_by_rater, cases)), options.rename, options.structures)
    if _leaves_sets_unused(cases, len(names.spellings), options):
        dataset.warnings.append(
            "Beside the masks lie DICOM structures, which are not read: "
            f"{some(list(names.spellings))}. To read one, name it with --set data.structures=NAME."
        )
        for case in cases:
            plain = [f for f in case.mask_files if not (f.structure or dicom_kind(f.path))]
            case.outlines, case.problems = plain, ()
        return _join_raters(dataset)
    chosen = _chosen(names, cases, dataset.folder, options)
    dataset.spellings = {name: names.spellings.get(name, []) for name in chosen}
    dataset.warnings += names.warnings(chosen)
    dataset.skipped += skipped
    if unmatched := names.unmatched():
        dataset.notes.append(f"data.rename has names that no rater's file has: {unmatched}.")
    for case in cases:
        _keep_chosen(case, names, chosen)
    if lost := [case.id for case in cases if not (case.outlines or case.problems)]:
        dataset.entries = [case for case in dataset.entries if case.outlines or case.problems]
        dataset.warnings.append(
            f"Left out: {counted(len(lost), 'case')} in which nobody drew {some(chosen)}: "
            f"{some(lost)}."
        )
    _join_raters(dataset, names)
    if dataset.observers_fix and len(dataset.raters) == 1:
        dataset.warnings.append(
            "A structure set is one observer's. If its structures' names hold several, pass "
            f"{dataset.observers_fix}."
        )


def _list_structures(case: CaseFiles, options: DataOptions) -> list[str]:
    """Make an outline of each structure in the case's files, and say what gives no mask."""
    outlines: list[MaskFile] = []
    problems: list[DiffosegError] = []
    skipped, known = [], [*options.structures, *options.rename]
    for file in case.mask_files:
        with collect(problems):
            contents = file.contents or contents_of(file.path)
            if contents is None or (file.structure and is_slicers(file.path)):
                # Its name may hold both its rater and its structure, as GTV_ana does.
                if file.structure is None and (split := split_off(file.rater, _observers(options))):
                    file = file._replace(rater=split[0], structure=split[1])
                elif file.structure is None and (split := split_off(file.rater, known)):
                    file = file._replace(structure=split[0], rater=split[1])
                outlines.append(file)
                continue
            outlines += [
                file._replace(structure=tidied(name), written=name)
                for name in dict.fromkeys(contents.drawn)
                if not file.structure
                or structure_identity(name) == structure_identity(file.structure)
            ]
            skipped += [f"{name} in {file.path}: {why}" for name, why in contents.skipped]
    case.outlines, case.problems = outlines, tuple(problems)
    return skipped


def _split_observers(
    cases: list[CaseFiles], dataset: Dataset, observers: Sequence[str], candidate: str | None
) -> list[str]:
    """Make raters of the observers in a set that holds GTV_ana and GTV_bo. Says what is left."""
    skipped = []
    for case in cases if observers else ():
        splits = [split_off(each.structure or "", observers) for each in case.outlines]
        # Beside GTV-1vis-1 and GTV-1vis-2, GTV-1 is no GTV of observer 1's.
        stems = {split[1] for split in splits if split}
        for at, each in enumerate(case.outlines):
            if any(re.match(rf"{re.escape(each.structure or '')}(?!\d)", stem) for stem in stems):
                splits[at] = None
        pairs, outlines = list(zip(case.outlines, splits, strict=True)), []
        shared = {each.rater for each, split in pairs if split}
        for each, split in pairs:
            if split:
                outlines.append(each._replace(rater=split[0], structure=split[1]))
            elif each.rater in shared and identity(each.rater) not in map(identity, observers):
                skipped.append(f"{each.structure} in {each.path}: no observer in its name")
            else:
                outlines.append(each)
        case.outlines = outlines
    met = {identity(each.rater) for case in cases for each in case.outlines}
    if absent := [name for name in observers if identity(name) not in met and name != candidate]:
        cause = f"has no outline by {some(absent)} (data.observers)."
        if skipped:
            fix = f"Check the spelling. These would be left out: {some(skipped, 3)}."
            raise DiffosegError(cause, fix, dataset.folder)
        dataset.warnings.append(f"{dataset.folder} {cause}")
    return skipped


def _keep_chosen(case: CaseFiles, names: StructureNames, chosen: tuple[str, ...]) -> None:
    outlines = []
    for each in case.outlines:
        if each.structure is None and len(chosen) != 1:
            cause = f"does not say which of the structures {some(chosen)} it shows."
            fix = f"Move it to {each.rater}/STRUCTURE, or choose one with data.structures."
            case.problems += (DiffosegError(cause, fix, each.path),)
        elif (name := names(each.structure) if each.structure else chosen[0]) in chosen:
            outlines.append(each._replace(structure=name))
    case.outlines = outlines
    case.files += tuple(file.path for file in case.mask_files)


def _leaves_sets_unused(cases: list[CaseFiles], structures: int, options: DataOptions) -> bool:
    """An archive's own structure set often lies among the slices of data that has other masks."""
    named = [(case, each) for case in cases for each in case.outlines if each.structure]
    if options.structures or not named:
        return False
    return all(
        any(other.structure is None or is_slicers(other.path) for other in case.outlines)
        and (is_slicers(each.path) or dicom_kind(each.path))
        and (structures > 1 or each.path.parent in map(folder_of, case.images))
        for case, each in named
    ) and any(each.structure is None for case in cases for each in case.outlines)


def _chosen(
    names: StructureNames, cases: list[CaseFiles], path: Path, options: DataOptions
) -> tuple[str, ...]:
    present = list(names.spellings)
    if not options.structures:
        if not present and not any(case.problems for case in cases):
            fix = "Export the structures with their closed contours, or check data.observers."
            raise DiffosegError("holds no named structure that anyone drew.", fix, path)
        return tuple(present)
    chosen = tuple(dict.fromkeys(map(names, options.structures)))
    plain = any(each.structure is None for case in cases for each in case.outlines)
    for name in chosen:
        if name not in present and not (plain and len(chosen) == 1):
            fix = f"{suggest(name, present)} data.rename maps the files' names to yours."
            cause = f"has no structure {name!r} (data.structures)."
            if not present:
                fix = "Its masks name no structures. Save a file per rater and structure."
            raise DiffosegError(cause, fix, path)
    return chosen


def _names_by_rater(case: CaseFiles) -> Iterable[list[str]]:
    names: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for each in case.outlines:
        names[each.rater, each.model_made] += [each.structure] if each.structure else []
    return names.values()


def _observers(options: DataOptions) -> Sequence[str]:
    says_none = options.observers and options.observers[0].lower() == "none"
    return () if says_none else options.observers


def _refuse_crossed_names(dataset: Dataset, options: DataOptions) -> None:
    if options.raters or options.observers or not (words := crossed_words(dataset.raters)):
        return
    heads, tails = (set_flag("structures", ",".join(each)) for each in words)
    cause = (
        f"{some(dataset.raters, 4)} may be {len(dataset.raters)} raters, or fewer raters of "
        "several structures."
    )
    fix = (
        f"If the names hold structures, pass {tails} or {heads}. "
        "If each is a rater, pass --set data.observers=none."
    )
    if _outline_one_thing(dataset.entries, words):
        dataset.warnings.append(f"{cause} All outline the same thing, so each is a rater. {fix}")
    else:
        dataset.problems.append(DiffosegError(cause, fix, dataset.folder))


def _outline_one_thing(cases: list[CaseFiles], words: tuple[list[str], list[str]]) -> bool:
    """Two structures lie apart, or one inside the other. Two readings of one do neither."""
    if any(map(is_target, chain(*words))):
        return False
    overlaps = defaultdict(list)
    for case in cases[:: max(len(cases) // _CASES_COMPARED, 1)][:_CASES_COMPARED]:
        marked = {}
        for file in case.mask_files:
            with collect([]):  # A damaged mask is reported when it is read.
                marked[last_word(file.rater)] = np.flatnonzero(read_raster(file.path).values)
        for one, other in combinations(sorted(marked), 2):
            differ = tuple(pair for pair in zip(one, other, strict=True) if pair[0] != pair[1])
            if len(differ) == 1 and all(sizes := (len(marked[one]), len(marked[other]))):
                shared = np.intersect1d(marked[one], marked[other], assume_unique=True)
                overlaps[differ].append(np.divide(len(shared), sizes))
    usual = [np.median(own, axis=0) for own in overlaps.values()]
    return bool(usual) and all(_ALIKE < own.min() <= own.max() < _INSIDE for own in usual)


def _leave_out_machines(dataset: Dataset, options: DataOptions, candidate: str | None) -> None:
    """What a machine made is no rater's, unless the user names it as one.

    Where nothing else is there, it is all read as model-made, so that `check` can show it.
    """
    unnamed = [_unnamed(case, options, candidate, dataset.names_raters) for case in dataset.entries]
    files = (file for case in dataset.entries for file in case.mask_files)
    listed = list(zip(files, chain(*unnamed), strict=True))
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
    paths = some([file.path for file, _ in left], 3)
    dataset.warnings.append(f"Left out, as made by a machine: outlines in {paths}. {fix}")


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
    return set(file.contents.drawn) if file.contents else {LABEL_MAP}


def _by_machine(file: MaskFile) -> set[str]:
    if file.model_made:  # It is marked as such already.
        return set()
    if file.contents:
        return set(file.contents.machine_made) & _held(file)
    return {LABEL_MAP} if file.path.is_file() and has_header_mark(file.path) else set()


def _without(file: MaskFile, names: set[str]) -> MaskFile | None:
    if not names:
        return file
    if not file.contents or names == _held(file):
        return None
    drawn = tuple(name for name in file.contents.drawn if name not in names)
    return file._replace(contents=replace(file.contents, drawn=drawn))
