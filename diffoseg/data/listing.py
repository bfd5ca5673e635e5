"""Listing a data folder once, without the litter that archives and file managers leave."""

import os
from collections.abc import Collection
from pathlib import Path

from diffoseg.outputs import finish_commit
from diffoseg.outputs.manifest import DATA_KINDS, MANIFEST, Manifest
from diffoseg.utils.defaults import FUSIONS
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import natural

# File names by folder, each folder given as its parts below the root.
Listing = dict[tuple[str, ...], list[str]]

TRIAGE_MAPS = ("between_raters", "against_panel")
_SAMPLES = ("sample_0", "consensus.dcm", "masks.seg.nrrd")
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "dicomdir"}


def existing(path: Path) -> Path:
    if not path.exists():
        raise DiffosegError("no such file or folder.", "Check the path.", path)
    return path


def full_path(path: Path) -> Path:
    """Absolute and without `..`, but keeping the names of links, which name cases."""
    return Path(os.path.normpath(path.absolute()))


def is_prediction(files: Collection[str]) -> bool:
    """Whether `predict` wrote the folder that holds `files`. Users have summary.json files too."""
    return "summary.json" in files and any(name.startswith(_SAMPLES) for name in files)


def is_triage(files: Collection[str]) -> bool:
    """Whether `files` are the maps that `triage` writes for one case, and nothing else."""
    return sorted(name.partition(".")[0] for name in files) == sorted(TRIAGE_MAPS)


def list_tree(root: Path, *, deep: bool = True) -> Listing:
    """Every folder under `root`, parents first, without the results that diffoseg wrote there."""
    listing: Listing = {}
    _list_into(listing, root, (), frozenset(), set(), deep)
    return listing


def _list_into(
    listing: Listing,
    folder: Path,
    parts: tuple[str, ...],
    links: frozenset[str],
    results: set[str],
    deep: bool,
) -> None:
    try:
        items = _scan(folder)
        children = {name: item for name, item in items.items() if item.is_dir()}
        if MANIFEST in items:
            written = Manifest(folder).files.items()
            results |= {
                "/".join((*parts, name)) for name, file in written if file.kind not in DATA_KINDS
            }
    except OSError as error:
        raise DiffosegError(
            f"cannot be listed ({error.strerror}).", "Check its permissions.", folder
        ) from error
    names = {name for name in items if name[0] != "." and name.lower() not in _LITTER}
    if parts and (is_prediction(names) or is_triage(names)):
        return
    if MANIFEST not in items:
        names -= _unlisted_results(folder, names)
    files = names - set(children)
    listing[parts] = sorted(name for name in files if "/".join((*parts, name)) not in results)
    for name in sorted(names - files, key=natural) if deep else ():
        child, followed = children[name], links
        if child.is_symlink():
            target = Path(child.path).resolve()
            if str(target) in links or folder.resolve().is_relative_to(target):
                continue
            followed = links | {str(target)}
        _list_into(listing, Path(child.path), (*parts, name), followed, results, deep)


def _scan(folder: Path) -> dict[str, os.DirEntry]:
    finish_commit(folder)
    with os.scandir(folder) as found:
        return {item.name: item for item in found}


def _unlisted_results(folder: Path, names: set[str]) -> set[str]:
    """The parts of a run or a report that has no ledger, as releases before it left."""
    if "configs" in names and (folder / "configs" / "metadata.json").exists():
        return {"configs", "models", "docs", "tensorboard", "curve.csv", "samples.png"}
    if "report.html" in names and names & {"scores.json", "raters.json"}:
        return {"cases.csv", *FUSIONS}
    return set()
