"""The outlines in a tool's files, and which is its answer for each of the data's structures."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from diffoseg.data.dataset import Dataset
from diffoseg.data.reading.structures import Part, Parts
from diffoseg.data.structure_names import StructureNames, structure_identity
from diffoseg.evaluation.locating import Place, masks_in, visible
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.regions import label_name
from diffoseg.io.structures import contents_of, is_slicers
from diffoseg.utils.defaults import BAND
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import composed, folded, tidied
from diffoseg.utils.problems import some

# The author of a case's only outline of a structure.
SOLE = ""
NOT_MASKS = ("image", "probability", "uncertainty", "overlay")
_AUTHORED = re.compile(r"(?:(.+?)_)??(sample_\d+|consensus|rater_.+)")
# Words that say what kind of file it is, and not what it shows.
_GENERIC = re.compile(
    r"(?i)((auto)?(mask|seg|segment(ation|ed)?|contour)|pred(iction|icted)?|label(map)?|out(put)?"
    r"|result|inference|binary|final|best|post|processed|trans|auto|ai|model|tool|(nn)?unet"
    r"|sample|fold|roi|outline|foreground|image|img|ct|mri?|v|)s?\d*"
)
# A planning system makes these by itself, in anyone's set.
_ROUTINE = re.compile(r"(?i)body|external|skin|patient|outer.?contour|couch.*|table.*")
# What diffoseg, Slicer and a SEG without labels call a class that has only a number.
_NUMBERED = re.compile(r"(?i)(?:label|segment)[-_ ]?(\d+)")


class Outline(NamedTuple):
    """Attributes:
    name: None for a file that names no structure.
    part: None where nothing is drawn.
    by_machine: None for a kind of file that does not say.
    """

    author: str
    name: str | None
    part: Part | None
    by_machine: bool | None = None

    @property
    def by_hand(self) -> bool:
        return self.part is not None and self.by_machine is False


# The names that the data's files give each label.
Legend = Mapping[int, set[str]]
Outlines = Mapping[Place, Sequence[Outline]]
TargetOf = Callable[[Outline], str | None]


@dataclass(frozen=True)
class Targets:
    """The data's structures, or its classes as `label_N`.

    Attributes:
        find: The target that a name in a tool's files stands for, if any.
        legend: The label of each name that the data gives a class. None for named structures.
        rename: The user's `data.rename`.
    """

    names: Sequence[str]
    find: Callable[[str], str | None]
    legend: Mapping[str, int] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, cohort: Dataset, labels: Sequence[int], legend: Legend) -> Self:
        if structures := cohort.structures:
            name_of = StructureNames((), cohort.options.rename, structures)

            def known(name: str) -> str | None:
                return name_of(name) if name_of(name) in structures else None

            return cls(structures, known, rename=cohort.options.rename)
        given = {name: label for label, own in legend.items() for name in sorted(own)}
        given |= {folded(name): label for name, label in cohort.options.legend.items()}
        given = {name: label for name, label in given.items() if not name.startswith("#")}
        alike = {structure_identity(name): label for name, label in given.items()}

        def find(name: str) -> str | None:
            label = given.get(folded(name), alike.get(structure_identity(name)))
            if label is None and (number := _NUMBERED.fullmatch(name)):
                # Slicer numbers new segments in order, which says nothing of a class with a name.
                is_named = any(not _NUMBERED.fullmatch(own) for own in given)
                label = None if is_named and name.lower()[0] == "s" else int(number[1])
            return label_name(label) if label and label in labels else None

        return cls([label_name(label) for label in labels[1:]], find, given)

    def is_exact(self, name: str) -> bool:
        return name in (*self.names, *self.rename) or folded(name) in (self.legend or ())

    def is_joined(self, name: str) -> bool:
        """Whether a setting, or the data's legend, says what it is a part of."""
        given = self.rename if self.legend is None else self.legend
        return structure_identity(name) in map(structure_identity, given)

    @property
    def have_names(self) -> bool:
        """False where they have only numbers."""
        return not all(map(_NUMBERED.fullmatch, self.names if self.legend is None else self.legend))

    def is_other(self, file_name: str) -> bool:
        """Whether a mask file's name is that of a structure which the data does not have."""
        # What may be a structure's name: Parotid_L of mask_Parotid_L, and nothing of pred_01.
        words = "_".join(w for w in re.split(r"[-_. ]+", file_name) if not _GENERIC.fullmatch(w))
        return self.have_names and bool(words) and not self.find(words)

    def takes_as_only_one(self, outline: Outline) -> bool:
        """Whether a tool's only outline stands for the only target, though no name says so."""
        if outline.name is None:
            return True
        if outline.part and outline.part.written is None:
            return not self.is_other(outline.name)
        if self.legend is None:
            return False
        return not self.have_names or bool(_NUMBERED.fullmatch(outline.name))

    def shown(self, *targets: str) -> str:
        """For a message, by the first name that the data gives each."""
        names = {
            label_name(label): name for name, label in reversed([*(self.legend or {}).items()])
        }
        return some([names.get(target, target) for target in targets])

    def setting(self, targets: Mapping[str, str]) -> str:
        """The option that makes each of these names stand for its target."""
        if self.legend is None:
            text = f"data.rename={json.dumps({**self.rename, **targets})}"
        else:
            labels = {name: int(target.rpartition("_")[2]) for name, target in targets.items()}
            text = f"data.legend={json.dumps({**self.legend, **labels})}"
        return f"--set {shlex.quote(text)}"

    def fix(self, missing: Sequence[str], strangers: Sequence[str]) -> str:
        fixes, left, paired = [], {folded(name): name for name in strangers}, {}
        for target in missing:
            for nearest in get_close_matches(folded(self.shown(target)), left, 1, 0):
                paired[left.pop(nearest)] = target
        if paired and self.legend is not None:
            fixes.append(f"Say which label each name has, for example {self.setting(paired)}.")
        elif paired:
            example = self.setting(paired)
            fixes.append(f"If they are named differently, say so, for example {example}.")
        if self.legend is None and (kept := ",".join(n for n in self.names if n not in missing)):
            fixes.append(f"If the tool does not draw them, pass --set 'data.structures={kept}'.")
        return " ".join(fixes)


def saved_parts(places: Iterable[Place], targets: Targets) -> dict[Place, Parts]:
    """Each case's outlines by author, such as "sample_00" or SOLE, and by target.

    Names are judged over all the cases. A target that one case lacks is one that the tool did not
    find there. One that every case lacks, beside names that match nothing, may be misnamed.
    A case whose files hold only labels is left out.
    """
    outlines: Outlines = {p: _without_bands(p) for p in places if _has_names(p, targets)}
    target_of = _by_name(outlines, targets)
    outlines = _without_hand_drawn(outlines, target_of)
    found: dict[Place, Parts] = {}
    strangers: dict[str, Path] = {}
    for place, own in outlines.items():
        _refuse_unclear_author(own, target_of, targets)
        parts: dict[str, dict[str, list[Part]]] = defaultdict(dict)
        joined: dict[tuple[str, str], Outline] = {}
        for outline in own:
            target, part = target_of(outline), outline.part
            if target or _AUTHORED.fullmatch(outline.author):
                drawn = parts[outline.author]
                if target and part:
                    first = joined.setdefault((outline.author, target), outline)
                    _refuse_second(first, outline, target, targets)
                    drawn.setdefault(target, []).append(part)
            if part and not target:
                if outline.name is None:
                    cause = f"does not say which of {targets.shown(*targets.names)} it holds."
                    fix = "Save a structure set, or a folder with a file per structure."
                    raise DiffosegError(cause, fix, part.path)
                strangers.setdefault(outline.name, part.path)
        found[place] = dict(parts)
    known = {target_of(each) for own in outlines.values() for each in own if each.name or each.part}
    if strangers and (missing := [name for name in targets.names if name not in known]):
        raise DiffosegError(
            f"no prediction holds {targets.shown(*missing)}, and the data "
            f"has nothing called {some(list(strangers), 4)}.",
            targets.fix(missing, list(strangers)),
            next(iter(strangers.values())),
        )
    return found


def _has_names(place: Place, targets: Targets) -> bool:
    path = place.path
    files = visible(path) if path.is_dir() else [path]
    if targets.legend is None or place.dicom or any(map(is_slicers, files)):
        return True
    if not (targets.legend and path.is_dir()):
        return False
    # A folder may hold a file for each class, named as the raters' segments are.
    names = [_own_name(file, path.name) for file in masks_in(path).values()]
    if any(map(targets.find, names)):
        return True
    masks = [name for name in names if name not in NOT_MASKS]
    is_plain = len(targets.names) == 1 and not any(map(_AUTHORED.fullmatch, masks))
    return is_plain and any(map(targets.is_other, masks))


def _by_name(outlines: Outlines, targets: Targets) -> TargetOf:
    apart = _alike_in_one_set(outlines)
    matched = {
        name: targets.find(name)
        for name in {outline.name for own in outlines.values() for outline in own if outline.name}
        if name not in apart or targets.is_exact(name)
    }
    has_one = len(targets.names) == 1
    is_alone = has_one and not any(matched.values()) and _has_one_structure(outlines)

    def target_of(outline: Outline) -> str | None:
        if (has_one and outline.name is None) or (is_alone and targets.takes_as_only_one(outline)):
            return targets.names[0]
        return matched.get(outline.name or "")

    return target_of


def _without_hand_drawn(outlines: Outlines, target_of: TargetOf) -> Outlines:
    """A tool may add its outline to a copy of a clinician's set.

    Where it then finds nothing, the clinician's is left alone in the file, and is still no answer.
    """
    both: set[str | None] = set()
    for own in outlines.values():
        made = {(each.author, target_of(each)) for each in own if each.part and each.by_machine}
        by_hand = {(each.author, target_of(each)) for each in own if each.by_hand}
        both |= {target for _, target in made & by_hand if target}
    return {
        place: [each for each in own if not (each.by_hand and target_of(each) in both)]
        for place, own in outlines.items()
    }


def _refuse_unclear_author(own: Sequence[Outline], target_of: TargetOf, targets: Targets) -> None:
    made = [e for e in own if e.part and e.by_machine and not _ROUTINE.fullmatch(e.name or "")]
    unclear = {
        target: each.part.path
        for each in own
        if each.part and each.by_hand and (target := target_of(each))
        if targets.rename.get(target) != target
    }
    if not (made and unclear):
        return
    fix = targets.fix(list(unclear), [e.name for e in made if e.name and not target_of(e)])
    if targets.legend is None:
        meant = f"pass {targets.setting({target: target for target in unclear})}"
    else:
        meant = "export them without the others"
    raise DiffosegError(
        f"has {targets.shown(*unclear)} drawn by hand, beside "
        f"{some([each.name or each.author for each in made], 4)} made by a machine, so it is not "
        "clear what is to be judged.",
        f"{fix} If the hand-drawn outlines are meant, {meant}.".strip(),
        next(iter(unclear.values())),
    )


def _refuse_second(first: Outline, other: Outline, target: str, targets: Targets) -> None:
    """Two outlines make one answer only where the user has joined both of their names."""
    if first is other or not (first.part and other.part):
        return
    names, shown = [first.name or "", other.name or ""], targets.shown(target)
    are_two = all(names) and names[0] != names[1]
    if are_two and all(map(targets.is_joined, names)):
        return
    if first.part.path == other.part.path:
        cause = f"holds {first.part.written!r} and {other.part.written!r}, which are both {shown}."
    else:
        cause = f"is a second outline of {shown} in its case, beside {first.part.path}."
    fix = "Keep only the one that is to be judged."
    if are_two:
        fix += f" If they are its parts, pass {targets.setting(dict.fromkeys(names, target))}."
    raise DiffosegError(cause, fix, other.part.path)


def _alike_in_one_set(outlines: Outlines) -> set[str]:
    """Names such as Lung-GTV and Lung_GTV, which are two things where they stand together."""
    alike: dict[tuple[Place, str, str], set[str]] = defaultdict(set)
    for place, own in outlines.items():
        for author, name, *_ in own:
            if name:
                alike[place, author, structure_identity(name)].add(name)
    return {name for names in alike.values() if len(names) > 1 for name in names}


def _has_one_structure(outlines: Outlines) -> bool:
    """Files are often named after their case, but a segment has one name throughout."""
    counts: Counter[tuple[Place, str]] = Counter()
    segments = set()
    for place, own in outlines.items():
        for author, name, part, _ in own:
            counts[place, author] += part is not None
            if name and part and part.written:
                segments.add(structure_identity(name))
    return max(counts.values(), default=0) <= 1 and len(segments) <= 1


def _without_bands(place: Place) -> list[Outline]:
    """Beside samples, `inner` and `outer` are those of `predict --coverage`, and no structures."""

    def is_band(outline: Outline) -> bool:
        written = (outline.name or "") if outline.author == SOLE else outline.author
        return written.rpartition("_")[2] in BAND and not _AUTHORED.fullmatch(outline.author)

    outlines = list(_outlines_in(place))
    has_samples = any(outline.author.startswith("sample_") for outline in outlines)
    return [outline for outline in outlines if not (has_samples and is_band(outline))]


def _outlines_in(place: Place) -> Iterator[Outline]:
    path = place.path
    if place.is_named and path.is_dir():
        for child in _masks(path, place):
            if not child.is_dir():
                yield from _in_file(child, SOLE, path.name)
                continue
            author = unquote(composed(child.name))
            if not place.dicom or _AUTHORED.fullmatch(author):
                yield Outline(author, None, None)
            for file in _masks(child, place):
                if not file.is_dir():
                    yield from _in_file(file, author, path.name)
    elif place.is_named and path not in place.dicom:
        yield from _in_file(path, SOLE, None)
    for file in place.dicom:
        author = unquote(composed(file.parent.name))
        if place.dicom == (path,):
            yield from _in_file(file, SOLE, None)
        elif file.parent != path and _AUTHORED.fullmatch(author):
            yield from _in_file(file, author, path.name)
        else:
            yield from _in_file(file, SOLE, path.name)


def _own_name(file: Path, case: str) -> str:
    """A file's name without its suffix, and without its case's name at either end."""
    stem, case = unquote(composed(split_suffix(file.name)[0])), re.escape(composed(case))
    return re.sub(rf"(?i)^{case}([-_. ]+|$)|[-_. ]+{case}$", "", stem)


def _in_file(path: Path, author: str, case: str | None) -> Iterator[Outline]:
    """`case` is the name of the case's folder, or None if the file stands for the whole case."""
    stem = "" if case is None else _own_name(path, case)
    named = _AUTHORED.fullmatch(stem) if author == SOLE else None
    author = named[2] if named else author
    if (contents := contents_of(path)) is None:
        yield Outline(author, named[1] if named else stem or None, Part(path))
        return
    if author != SOLE:
        yield Outline(author, None, None)
    # An empty sample is an answer too, so outlines with nothing drawn still name their author.
    for written in dict.fromkeys([*contents.drawn, *(name for name, _ in contents.skipped)]):
        part = Part(path, written) if written in contents.drawn else None
        by_machine = written in contents.machine_made
        if match := _AUTHORED.fullmatch(tidied(written)):
            yield Outline(match[2], match[1], part, by_machine)
        else:
            yield Outline(author, written, part, by_machine)


def _masks(folder: Path, place: Place) -> Iterator[Path]:
    """With its folders, but without the DICOM files of a case that lists its own."""
    for path in visible(folder):
        kind = "folder" if path.is_dir() else file_kind(path)
        is_listed = kind == "DICOM" and place.dicom
        if kind and not is_listed and split_suffix(path.name)[0] not in NOT_MASKS:
            yield path
