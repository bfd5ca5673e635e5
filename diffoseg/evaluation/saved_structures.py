"""Named structures that any tool has saved, whose they are, and which of the data's they match."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from diffoseg.data.cohort import Cohort
from diffoseg.data.io import file_kind, split_suffix
from diffoseg.data.listing import composed, folded, natural, tidied
from diffoseg.data.structures.files import Part, Parts, contents_of
from diffoseg.data.structures.names import StructureNames, structure_identity
from diffoseg.data.structures.regions import label_name
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# The author of a case's only outline of a structure.
SOLE = ""
SLICER_FILE = "masks.seg.nrrd"
NOT_MASKS = ("image", "probability", "uncertainty", "overlay")
_AUTHORED = re.compile(r"(?:(.+?)_)??(sample_\d+|consensus|rater_.+)")
# What diffoseg, Slicer and a SEG without labels call a class that has only a number.
_NUMBERED = re.compile(r"(?i)(?:label|segment)[-_ ]?(\d+)")

# The names that the data's files give each label.
Legend = Mapping[int, set[str]]


class Outline(NamedTuple):
    """`name` is None for a file that names no structure, and `part` where nothing is drawn."""

    author: str
    name: str | None
    part: Part | None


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
    def of(cls, cohort: Cohort, labels: Sequence[int], legend: Legend) -> Self:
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

    def takes_as_only_one(self, outline: Outline) -> bool:
        """Whether a tool's only outline stands for the only target, whatever it is called."""
        if outline.name is None or (outline.part and outline.part.written is None):
            return True
        if self.legend is None:
            return False
        return all(map(_NUMBERED.fullmatch, self.legend)) or bool(_NUMBERED.fullmatch(outline.name))

    def shown(self, target: str) -> str:
        own = [name for name, label in (self.legend or {}).items() if label_name(label) == target]
        return own[0] if own else target

    def fix(self, missing: Sequence[str], strangers: Sequence[str]) -> str:
        if self.legend is not None:
            labels = [int(name.rpartition("_")[2]) for name in missing]
            example = json.dumps({**self.legend, **dict(zip(strangers, labels, strict=False))})
            return f"Say which label each name has, for example --set 'data.legend={example}'."
        example = json.dumps({**self.rename, **dict(zip(strangers, missing, strict=False))})
        fix = f"If they are named differently, say so, for example --set 'data.rename={example}'."
        if kept := ",".join(name for name in self.names if name not in missing):
            fix += f" If the tool does not draw them, pass --set 'data.structures={kept}'."
        return fix


def saved_parts(paths: Sequence[Path], targets: Targets) -> dict[Path, Parts]:
    """Each case's outlines by author, such as "sample_00" or SOLE, and by target.

    Names are judged over all the cases. A target that one case lacks is one that the tool did not
    find there. One that every case lacks, beside names that match nothing, may be misnamed.
    """
    outlines = {path: list(_outlines(path, SOLE, top=True)) for path in paths}
    every = [outline for own in outlines.values() for outline in own]
    apart = _alike_in_one_set(outlines)
    matched = {
        name: targets.find(name)
        for name in {outline.name for outline in every if outline.name}
        if name not in apart or targets.is_exact(name)
    }
    has_one = len(targets.names) == 1
    is_alone = has_one and not any(matched.values()) and _has_one_structure(outlines)

    def target_of(outline: Outline) -> str | None:
        if (has_one and outline.name is None) or (is_alone and targets.takes_as_only_one(outline)):
            return targets.names[0]
        return matched.get(outline.name or "")

    found: dict[Path, Parts] = {}
    strangers: dict[str, Path] = {}
    for path, own in outlines.items():
        parts: dict[str, dict[str, list[Part]]] = defaultdict(dict)
        for outline in own:
            target, part = target_of(outline), outline.part
            if target or _AUTHORED.fullmatch(outline.author):
                drawn = parts[outline.author]
                if target and part:
                    drawn.setdefault(target, []).append(part)
            if part and not target:
                if outline.name is None:
                    raise _unnamed(part.path, targets)
                strangers.setdefault(outline.name, part.path)
        found[path] = dict(parts)
    known = {target_of(outline) for outline in every if outline.name or outline.part}
    if strangers and (missing := [name for name in targets.names if name not in known]):
        raise DiffosegError(
            f"no prediction holds {some([targets.shown(name) for name in missing])}, and the data "
            f"has nothing called {some(list(strangers), 4)}.",
            targets.fix(missing, list(strangers)),
            next(iter(strangers.values())),
        )
    return found


def _alike_in_one_set(outlines: Mapping[Path, Sequence[Outline]]) -> set[str]:
    """Names such as Lung-GTV and Lung_GTV, which are two things where they stand together."""
    alike: dict[tuple[Path, str, str], set[str]] = defaultdict(set)
    for path, own in outlines.items():
        for author, name, _ in own:
            if name:
                alike[path, author, structure_identity(name)].add(name)
    return {name for names in alike.values() if len(names) > 1 for name in names}


def _unnamed(path: Path, targets: Targets) -> DiffosegError:
    return DiffosegError(
        f"does not say which of {some([targets.shown(name) for name in targets.names])} it holds.",
        "Save a structure set, or a folder with a file per structure.",
        path,
    )


def _has_one_structure(outlines: Mapping[Path, Sequence[Outline]]) -> bool:
    """Files are often named after their case, but a segment has one name throughout."""
    counts: Counter[tuple[Path, str]] = Counter()
    segments = set()
    for path, own in outlines.items():
        for author, name, part in own:
            counts[path, author] += part is not None
            if name and part and part.written:
                segments.add(structure_identity(name))
    return max(counts.values(), default=0) <= 1 and len(segments) <= 1


def _outlines(path: Path, author: str, *, top: bool = False) -> Iterator[Outline]:
    stem = unquote(composed(split_suffix(path.name)[0]))
    if path.is_dir():
        if author != SOLE:
            yield Outline(author, None, None)
        for child in _files(path):
            if top and child.is_dir():
                yield from _outlines(child, unquote(composed(child.name)))
            elif not child.is_dir():
                yield from _outlines(child, author)
        return
    named = _AUTHORED.fullmatch(stem) if author == SOLE and not top else None
    if (contents := contents_of(path)) is None:
        if named:
            yield Outline(named[2], named[1], Part(path))
        else:
            yield Outline(author, None if top else stem, Part(path))
        return
    if named:
        author = named[2]
        yield Outline(author, None, None)
    # An empty sample is an answer too, so outlines with nothing drawn still name their author.
    for written in dict.fromkeys([*contents.drawn, *(name for name, _ in contents.skipped)]):
        part = Part(path, written) if written in contents.drawn else None
        if match := _AUTHORED.fullmatch(tidied(written)):
            yield Outline(match[2], match[1], part)
        else:
            yield Outline(author, written, part)


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir(), key=lambda path: natural(path.name))
        if not path.name.startswith((".", "__MACOSX"))
        and split_suffix(path.name)[0] not in NOT_MASKS
        and (path.is_dir() or file_kind(path))
    ]
