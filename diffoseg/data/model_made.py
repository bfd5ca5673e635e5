"""Masks that a model drew. The mark is in the file's name, so it goes wherever the file goes."""

import re
from collections.abc import Mapping
from pathlib import Path

MARK = "model-made"
# Anywhere in the name, because copying a file may add to it.
_MARKED = re.compile(r"[-_. ]*model[-_ ]made", re.IGNORECASE)

# One case's mask files, by rater and by whether the file is model-made.
MaskFiles = Mapping[tuple[str, bool], Path]


def is_marked(name: str) -> bool:
    return bool(_MARKED.search(name))


def marked(stem: str) -> str:
    return f"{stem}.{MARK}"


def unmarked(name: str) -> str:
    """Whose mask it stands for: alice.model-made is the model's guess at alice's."""
    if not is_marked(name):
        return name
    return _MARKED.sub("", name).strip("-_. ") or "model"


def one_each(files: MaskFiles) -> dict[str, Path]:
    """Each rater's file. A real mask takes the place of a model-made one."""
    return {rater: files.get((rater, False), path) for (rater, _), path in files.items()}
