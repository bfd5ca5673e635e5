"""Finding who drew which named structure, in the files that any layout has listed."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

from diffoseg.data.layouts.found import Found, Item, MaskFile, refuse
from diffoseg.data.layouts.segment_classes import legend_of
from diffoseg.data.manifest import order_as_prepared
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import folder_of
from diffoseg.data.reading.structures import Part, read_structures
from diffoseg.data.structure_names import (
    StructureNames,
    crossed_words,
    likely_observers,
    split_off,
    structure_identity,
)
from diffoseg.io.structures import contents_of, dicom_kind, is_slicers
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import Spellings, identity, natural, tidied
from diffoseg.utils.problems import Problems, collect, some


class _Outline(NamedTuple):
    """`name` is None for a mask file that says nothing of what it shows."""

    rater: str
    name: str | None
    part: Part
    model_made: bool


@dataclass
class _Listed:
    item: Item
    outlines: list[_Outline] = field(default_factory=list)
    problems: list[DiffosegError] = field(default_factory=list)


def name_structures(found: Found, options: DataOptions, candidate: str | None) -> None:
    """If the files name their structures, make `found` read them so."""
    if not _has_names(found, options):
        _refuse_crossed_names(found, options)
        _note_legend(found, options)
        return
    skipped: list[str] = []
    cases = [_listed(item, options, skipped) for item in found.items]
    if not options.observers:
        _suggest_observers(cases, found)
    listed = len(skipped)
    _split_observers(cases, _observers(options), skipped)
    met = {identity(each.rater) for case in cases for each in case.outlines}
    if absent := [n for n in _observers(options) if identity(n) not in met and n != candidate]:
        cause = f"has no outline by {some(absent)} (data.observers)."
        if skipped[listed:]:
            fix = f"Check the spelling. These would be left out: {some(skipped[listed:], 3)}."
            raise DiffosegError(cause, fix, found.folder)
        found.warnings.append(f"{found.folder} {cause}")
    names = StructureNames(chain(*map(_names_by_rater, cases)), options.rename, options.structures)
    if _leaves_sets_unused(cases, len(names.spellings), options):
        found.warnings.append(
            "Beside the masks lie DICOM structures, which are not read: "
            f"{some(list(names.spellings))}. To read one, name it with --set data.structures=NAME."
        )
        return
    chosen = _chosen(names, cases, found, options)
    found.structures = {name: names.spellings.get(name, []) for name in chosen}
    found.warnings += names.warnings(chosen)
    if unmatched := names.unmatched():
        found.notes.append(f"data.rename has names that no rater's file has: {unmatched}.")
    found.skipped += skipped
    raters = Spellings("rater")
    for case in cases:
        if case.item.images is not None:
            _set_reader(case, names, chosen, raters)
    kept = [c.item for c in cases if c.item.drawn or c.problems or c.item.images is None]
    if len(kept) < len(cases):
        lost = [case.item.id for case in cases if not (case.item.drawn or case.problems)]
        found.warnings.append(
            f"Left out: {counted(len(cases) - len(kept), 'case')} in which nobody drew "
            f"{some(chosen)}: {some(lost)}."
        )
    if found.observers_fix and len(raters.names) == 1:
        found.warnings.append(
            "A structure set is one observer's. If its structures' names hold several, pass "
            f"{found.observers_fix}."
        )
    found.raters = sorted(raters.names, key=natural)
    order_as_prepared(found)
    found.items, found.warnings = kept, [*dict.fromkeys(found.warnings + raters.warnings())]


def _has_names(found: Found, options: DataOptions) -> bool:
    files = [file for item in found.items for file in item.mask_files]
    if not files:
        return False
    if options.structures or options.rename or _observers(options):
        return True
    if any(file.structure or dicom_kind(file.path) for file in files):
        return True
    if options.legend or options.overlap != "error":
        return False
    legend = legend_of(files)
    found.legend = legend or {}
    return legend is None


def _names_by_rater(case: _Listed) -> Iterable[list[str]]:
    names: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for each in case.outlines:
        names[each.rater, each.model_made] += [each.name] if each.name else []
    return names.values()


def _observers(options: DataOptions) -> Sequence[str]:
    return () if _says_none(options) else options.observers


def _says_none(options: DataOptions) -> bool:
    return [name.lower() for name in options.observers[:1]] == ["none"]


def _note_legend(found: Found, options: DataOptions) -> None:
    legend = found.legend or options.legend
    if len(set(legend.values())) > 1 and any(is_slicers(f) for i in found.items for f in i.files):
        labels = some([f"{name} is {label}" for name, label in legend.items()])
        found.notes.append(f"Each segment has its label by its name (data.legend): {labels}.")


def _refuse_crossed_names(found: Found, options: DataOptions) -> None:
    if options.raters or _says_none(options) or not (words := crossed_words(found.raters)):
        return
    heads, tails = (shlex.quote(f"data.structures={','.join(each)}") for each in words)
    found.problems.append(
        DiffosegError(
            f"{some(found.raters, 4)} may be {len(found.raters)} raters, or fewer raters of "
            "several structures.",
            f"If the names hold structures, pass --set {tails} or --set {heads}. "
            "If each is a rater, pass --set data.observers=none.",
            found.folder,
        )
    )


def _listed(item: Item, options: DataOptions, skipped: list[str]) -> _Listed:
    case = _Listed(item)
    for file in item.mask_files:
        with collect(case.problems):
            contents = file.contents or contents_of(file.path)
            if contents is None or (file.structure and is_slicers(file.path)):
                case.outlines.append(_whole_file(file, options))
                continue
            case.outlines += [
                _Outline(file.rater, tidied(name), Part(file.path, name), file.model_made)
                for name in dict.fromkeys(contents.drawn)
                if not file.structure
                or structure_identity(name) == structure_identity(file.structure)
            ]
            skipped += [f"{name} in {file.path}: {why}" for name, why in contents.skipped]
    return case


def _whole_file(file: MaskFile, options: DataOptions) -> _Outline:
    rater, name = file.rater, file.structure
    if name is None and (split := split_off(rater, _observers(options))):
        rater, name = split
    elif name is None and (split := split_off(rater, [*options.structures, *options.rename])):
        name, rater = split
    return _Outline(rater, name, Part(file.path), file.model_made)


def _suggest_observers(cases: list[_Listed], found: Found) -> None:
    lone = [case for case in cases if len({each.rater for each in case.outlines}) == 1]
    files = (file.contents for case in lone for file in case.item.mask_files)
    if words := likely_observers([[*c.drawn, *c.machine_made] for c in files if c]):
        found.observers_fix = "--set " + shlex.quote(f"data.observers={','.join(words)}")


def _split_observers(cases: list[_Listed], observers: Sequence[str], skipped: list[str]) -> None:
    """Make raters of the observers in a set that holds GTV_ana and GTV_bo."""
    known = set(map(identity, observers))
    for case in cases if observers else ():
        splits = [split_off(each.name or "", observers) for each in case.outlines]
        # Beside GTV-1vis-1 and GTV-1vis-2, GTV-1 is no GTV of observer 1's.
        stems = {split[1] for split in splits if split}
        for at, each in enumerate(case.outlines):
            if any(re.match(rf"{re.escape(each.name or '')}(?!\d)", stem) for stem in stems):
                splits[at] = None
        shared = {e.rater for e, split in zip(case.outlines, splits, strict=True) if split}
        case.outlines = list(_by_observer(case.outlines, splits, shared, known, skipped))


def _by_observer(
    outlines: list[_Outline],
    splits: list[tuple[str, str] | None],
    shared: set[str],
    known: set[str],
    skipped: list[str],
) -> Iterator[_Outline]:
    for outline, split in zip(outlines, splits, strict=True):
        if split:
            yield outline._replace(rater=split[0], name=split[1])
        elif outline.rater in shared and identity(outline.rater) not in known:
            skipped.append(f"{outline.name} in {outline.part.path}: no observer in its name")
        else:
            yield outline


def _leaves_sets_unused(cases: list[_Listed], structures: int, options: DataOptions) -> bool:
    """An archive's own structure set often lies among the slices of data that has other masks."""
    named = [(case, each) for case in cases for each in case.outlines if each.name]
    if options.structures or not named:
        return False
    return all(
        any(other.name is None or is_slicers(other.part.path) for other in case.outlines)
        and (is_slicers(each.part.path) or dicom_kind(each.part.path))
        and (structures > 1 or each.part.path.parent in map(folder_of, case.item.images or ()))
        for case, each in named
    ) and any(each.name is None for case in cases for each in case.outlines)


def _chosen(
    names: StructureNames, cases: list[_Listed], found: Found, options: DataOptions
) -> tuple[str, ...]:
    present = list(names.spellings)
    if not options.structures:
        if not present and not any(case.problems for case in cases):
            fix = "Export the structures with their closed contours, or check data.observers."
            raise DiffosegError("holds no named structure that anyone drew.", fix, found.folder)
        return tuple(present)
    chosen = tuple(dict.fromkeys(map(names, options.structures)))
    plain = any(each.name is None for case in cases for each in case.outlines)
    for name in chosen:
        if name not in present and not (plain and len(chosen) == 1):
            fix = f"{suggest(name, present)} data.rename maps the files' names to yours."
            cause = f"has no structure {name!r} (data.structures)."
            if not present:
                fix = "Its masks name no structures. Save a file per rater and structure."
            raise DiffosegError(cause, fix, found.folder)
    return chosen


def _set_reader(
    case: _Listed, names: StructureNames, chosen: tuple[str, ...], raters: Spellings
) -> None:
    parts: dict[tuple[str, bool], dict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for outline in case.outlines:
        if outline.name is None and len(chosen) != 1:
            cause = f"does not say which of the structures {some(chosen)} it shows."
            fix = f"Move it to {outline.rater}/STRUCTURE, or choose one with data.structures."
            case.problems.append(DiffosegError(cause, fix, outline.part.path))
        elif (name := names(outline.name) if outline.name else chosen[0]) in chosen:
            rater = raters.first(outline.rater)
            own = parts[rater, outline.model_made][name]
            own.append(outline.part)
            _check_parts(own, rater, name, case.problems, names)
    item = case.item
    # A real outline takes the place of a model-made one.
    used = {rater: dict(parts.get((rater, False), own)) for (rater, _), own in parts.items()}
    item.masks, item.drawn = tuple(parts), {rater: tuple(own) for rater, own in used.items()}
    item.files = (*item.files, *(file.path for file in item.mask_files))
    if case.problems:
        error = Problems(case.problems) if case.problems[1:] else case.problems[0]
        item.read = partial(refuse, error)
    else:
        dicom = {
            f.path: f.contents for f in item.mask_files if f.contents and not is_slicers(f.path)
        }
        item.read = partial(read_structures, item.images or (), used, chosen, dicom)


def _check_parts(
    parts: list[Part], rater: str, name: str, problems: list[DiffosegError], names: StructureNames
) -> None:
    first, last = parts[0], parts[-1]
    if last.path != first.path:
        cause = f"is a second outline of {name} by {rater}, beside {first.path.name}."
        fix = "If two observers drew them, put each file in a folder named after its observer. "
        problems.append(DiffosegError(cause, fix + "If not, remove one.", last.path))
    elif len(parts) > 1 and not names.is_renamed(name):
        cause = f"holds {first.written!r} and {last.written!r}, which are both {name} by {rater}."
        problems.append(DiffosegError(cause, "Rename one of them, and export again.", last.path))
