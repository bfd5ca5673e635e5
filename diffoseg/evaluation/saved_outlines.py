"""The outlines in a tool's files for one case, with the name and the author that each has."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from diffoseg.data.reading.structures import Part
from diffoseg.evaluation.locating import Place, visible
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.structures import contents_of
from diffoseg.utils.names import composed, tidied

# The author of a case's only outline of a structure.
SOLE = ""
NOT_MASKS = ("image", "probability", "uncertainty", "overlay")
AUTHORED = re.compile(r"(?:(.+?)_)??(sample_\d+|consensus|rater_.+)")
# Words that say what kind of file it is, and not what it shows.
_GENERIC = re.compile(
    r"(?i)((auto)?(mask|seg|segment(ation|ed)?|contour)|pred(iction|icted)?|label(map)?|out(put)?"
    r"|result|inference|binary|final|best|post|processed|trans|auto|ai|model|tool|(nn)?unet"
    r"|sample|fold|roi|outline|foreground|image|img|ct|mri?|v|)s?\d*"
)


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


def outlines_in(place: Place) -> Iterator[Outline]:
    path = place.path
    if place.is_named and path.is_dir():
        for child in _masks(path, place):
            if not child.is_dir():
                yield from _in_file(child, SOLE, path.name)
                continue
            author = unquote(composed(child.name))
            if not place.dicom or AUTHORED.fullmatch(author):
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
        elif file.parent != path and AUTHORED.fullmatch(author):
            yield from _in_file(file, author, path.name)
        else:
            yield from _in_file(file, SOLE, path.name)


def own_name(file: Path, case: str) -> str:
    """A file's name without its suffix, and without its case's name at either end."""
    stem, case = unquote(composed(split_suffix(file.name)[0])), re.escape(composed(case))
    return re.sub(rf"(?i)^{case}([-_. ]+|$)|[-_. ]+{case}$", "", stem)


def telling_words(name: str) -> str:
    """What may be a structure's name: Parotid_L of mask_Parotid_L, and nothing of pred_01."""
    return "_".join(word for word in re.split(r"[-_. ]+", name) if not _GENERIC.fullmatch(word))


def _in_file(path: Path, author: str, case: str | None) -> Iterator[Outline]:
    """Args:
    case: The name of the case's folder. None for a file that stands for the whole case.
    """
    stem = "" if case is None else own_name(path, case)
    named = AUTHORED.fullmatch(stem) if author == SOLE else None
    if (contents := contents_of(path)) is None:
        if named:
            yield Outline(named[2], named[1], Part(path))
        else:
            yield Outline(author, stem or None, Part(path))
        return
    author = named[2] if named else author
    if author != SOLE:
        yield Outline(author, None, None)
    # An empty sample is an answer too, so outlines with nothing drawn still name their author.
    for written in dict.fromkeys([*contents.drawn, *(name for name, _ in contents.skipped)]):
        part = Part(path, written) if written in contents.drawn else None
        by_machine = written in contents.machine_made
        if match := AUTHORED.fullmatch(tidied(written)):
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
