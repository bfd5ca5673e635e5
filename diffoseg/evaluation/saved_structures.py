"""Named structures that any tool has saved for one case, and whose they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from diffoseg.data.io import file_kind, split_suffix
from diffoseg.data.listing import composed, natural, tidied
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.files import Part, Parts, contents_of
from diffoseg.data.structures.names import StructureNames
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# The author of a case's only outline of a structure.
SOLE = ""
SLICER_FILE = "masks.seg.nrrd"
NOT_MASKS = ("image", "probability", "uncertainty", "overlay")
_AUTHORED = re.compile(r"(?:(.+?)_)??(sample_\d+|consensus|rater_.+)")


def saved_parts(
    path: Path, structures: Sequence[str], options: DataOptions, *, any_name: bool
) -> Parts:
    """By author, such as "sample_00" or SOLE, and by structure. Others are passed over.

    Args:
        any_name: The data has only numbered labels, so a lone structure may have any name.
    """
    name_of = StructureNames((), options.rename, structures)
    parts: dict[str, dict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
    outlines = list(_outlines(path, SOLE, top=True))
    authors = Counter(author for author, *_ in outlines)
    for author, written, part in outlines:
        name = name_of(written) if written else None
        # The only outline of a data set's only structure may have any name.
        if len(structures) == 1 and (
            name is None or (authors[author] == 1 and (any_name or not part.written))
        ):
            name = structures[0]
        if name is not None and name in structures:
            parts[author][name].append(part)
    if not parts and (met := [written or part.path.name for _, written, part in outlines]):
        raise DiffosegError(
            f"holds {some(met, 4)}, and none of the structures {some(structures)}.",
            "Save a structure set, or a folder with a file per structure. data.rename maps names.",
            path,
        )
    return parts


def _outlines(
    path: Path, author: str, *, top: bool = False
) -> Iterator[tuple[str, str | None, Part]]:
    stem = unquote(composed(split_suffix(path.name)[0]))
    if path.is_dir():
        for child in _files(path):
            if top and child.is_dir():
                yield from _outlines(child, unquote(composed(child.name)))
            elif not child.is_dir():
                yield from _outlines(child, author)
        return
    contents = contents_of(path)
    if contents is None:
        is_author = not top and author == SOLE and _AUTHORED.fullmatch(stem)
        if is_author:
            yield is_author[2], is_author[1], Part(path)
        else:
            yield author, None if top else stem, Part(path)
        return
    own = stem if not top and author == SOLE and _AUTHORED.fullmatch(stem) else author
    for written in dict.fromkeys(contents.drawn):
        match = _AUTHORED.fullmatch(tidied(written))
        yield match[2] if match else own, match[1] if match else written, Part(path, written)


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir(), key=lambda path: natural(path.name))
        if not path.name.startswith((".", "__MACOSX"))
        and split_suffix(path.name)[0] not in NOT_MASKS
        and (path.is_dir() or file_kind(path))
    ]
