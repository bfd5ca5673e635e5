"""Listing a data folder once, without the litter that archives and file managers leave."""

import os
from collections.abc import Collection
from pathlib import Path

from diffoseg.outputs import finish_commit
from diffoseg.outputs.manifest import DATA_KINDS, MANIFEST, Manifest
from diffoseg.utils.defaults import FUSIONS
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import natural

# A folder, as its names below the root, and the names of the files in each.
Place = tuple[str, ...]
Listing = dict[Place, list[str]]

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


def list_tree(root: Path, *, deep: bool = True) -> Listing:
    """Every folder under `root`, parents first, without the results that diffoseg wrote there."""
    listing: Listing = {}
    results: set[str] = set()

    def visit(folder: Path, parts: Place, links: frozenset[Path]) -> None:
        try:
            finish_commit(folder)
            with os.scandir(folder) as found:
                items = {item.name: item for item in found}
            children = {name for name, item in items.items() if item.is_dir()}
            for name, file in Manifest(folder).files.items() if MANIFEST in items else ():
                if file.kind not in DATA_KINDS:
                    results.add("/".join((*parts, name)))
        except OSError as error:
            cause = f"cannot be listed ({error.strerror})."
            raise DiffosegError(cause, "Check its permissions.", folder) from error
        names = {name for name in items if name[0] != "." and name.lower() not in _LITTER}
        is_triage = len(names) == 2 and {n.partition(".")[0] for n in names} == set(TRIAGE_MAPS)
        if parts and (is_prediction(names) or is_triage):
            return
        if MANIFEST not in items:
            names -= _unlisted_results(folder, names)
        listing[parts] = sorted(n for n in names - children if "/".join((*parts, n)) not in results)
        for name in sorted(names & children, key=natural) if deep else ():
            child = folder / name
            if not items[name].is_symlink():
                visit(child, (*parts, name), links)
            # A link that leads back to where it lies would never end.
            elif not ((to := child.resolve()) in links or folder.resolve().is_relative_to(to)):
                visit(child, (*parts, name), links | {to})

    visit(root, (), frozenset())
    return listing


def _unlisted_results(folder: Path, names: set[str]) -> set[str]:
    """The parts of a run or a report that has no ledger, as releases before it left."""
    if "configs" in names and (folder / "configs" / "metadata.json").exists():
        return {"configs", "models", "docs", "tensorboard", "curve.csv", "samples.png"}
    if "report.html" in names and names & {"scores.json", "raters.json"}:
        return {"cases.csv", *FUSIONS}
    return set()
