"""Listing a data folder once, without the litter that archives and file managers leave."""

import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from diffoseg.utils.errors import DiffosegError

# File names by folder, each folder given as its parts below the root.
Listing = dict[tuple[str, ...], list[str]]

TRIAGE_MAPS = ("between_raters", "against_panel")
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "dicomdir"}


def natural(name: str) -> list[str | int]:
    """A sort key that puts slice-2 before slice-10."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def composed(name: str) -> str:
    """One spelling of accents: macOS stores them apart from their letters."""
    # Bytes that are not UTF-8, as old archives leave in names, could not be printed or saved.
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def tidied(name: str) -> str:
    """`name` with every run of blanks, such as no-break spaces, as one plain space."""
    return " ".join(composed(name).replace("\0", " ").split())


def folded(name: str) -> str:
    """A key under which spellings that look alike are equal."""
    return tidied(unicodedata.normalize("NFKC", name)).casefold()


def existing(path: Path) -> Path:
    if not path.exists():
        raise DiffosegError("no such file or folder.", "Check the path.", path)
    return path


def full_path(path: Path) -> Path:
    """Absolute and without `..`, but keeping the names of links, which name cases."""
    return Path(os.path.normpath(path.absolute()))


def is_prediction(files: Collection[str]) -> bool:
    """Whether `predict` wrote the folder that holds `files`. Users have summary.json files too."""
    return "summary.json" in files and any(name.startswith("sample_0") for name in files)


def is_triage(files: Collection[str]) -> bool:
    """Whether `files` are the maps that `triage` writes for one case, and nothing else."""
    return sorted(name.partition(".")[0] for name in files) == sorted(TRIAGE_MAPS)


def _is_report(files: Collection[str]) -> bool:
    return "report.html" in files and ("scores.json" in files or "raters.json" in files)


def list_tree(root: Path) -> Listing:
    """Every folder under `root`, parents first. Runs and predictions kept there are left out."""
    listing: Listing = {}
    _list_into(listing, str(root), (), frozenset())
    return listing


def _list_into(
    listing: Listing, folder: str, parts: tuple[str, ...], links: frozenset[str]
) -> None:
    try:
        with os.scandir(folder) as found:
            items = [i for i in found if i.name[0] != "." and i.name.lower() not in _LITTER]
        children = {item.name: item for item in items if item.is_dir()}
    except OSError as error:
        raise DiffosegError(
            f"cannot be listed ({error.strerror}).", "Check its permissions.", folder
        ) from error
    files = [item.name for item in items if item.name not in children]
    is_run = "configs" in children and Path(folder, "configs", "metadata.json").exists()
    if parts and (is_run or is_prediction(files) or is_triage(files) or _is_report(files)):
        return
    listing[parts] = sorted(files)
    for name in sorted(children, key=natural):
        child, followed = children[name], links
        if child.is_symlink():
            target = Path(child.path).resolve()
            if str(target) in links or Path(folder).resolve().is_relative_to(target):
                continue
            followed = links | {str(target)}
        _list_into(listing, child.path, (*parts, name), followed)
