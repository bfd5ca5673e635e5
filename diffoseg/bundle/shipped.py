"""The bundles that come with diffoseg: finding one by name, and keeping it unchanged."""

import os
from pathlib import Path

from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

_PREFIX = "diffoseg_"
# Any of these makes a folder somebody's run, even if it is unfinished or damaged.
_SIGNS_OF_A_RUN = ("configs/diffoseg.json", "configs/metadata.json", "models/model.pt")
_CHECKPOINTS = "training/checkpoint*.pt"


def shipped_bundles() -> dict[str, Path]:
    """Each bundle's folder, by its short name."""
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the bundles inside the package. A checkout keeps them beside it.
    home = package if (package / "bundles").is_dir() else package.parent
    folders = sorted(home.glob(f"bundles/{_PREFIX}*"))
    return {folder.name.removeprefix(_PREFIX): folder for folder in folders}


def model_folder(model: str | os.PathLike[str]) -> Path:
    """The folder that MODEL means: a run of that name first, and else the shipped bundle."""
    name, own = os.fspath(model), Path(model)
    shipped = shipped_bundles().get(name.removeprefix(_PREFIX))
    if shipped is None or own.resolve() == shipped.resolve():
        return own
    if any((own / sign).is_file() for sign in _SIGNS_OF_A_RUN) or any(own.glob(_CHECKPOINTS)):
        other = name.removeprefix(_PREFIX) if name == shipped.name else shipped.name
        log.info("%s is the run in ./%s. For the shipped model, write %s.", name, name, other)
        return own
    if own.exists():
        log.info("%s is the shipped model, because ./%s holds no run.", name, name)
    return shipped


def refuse_shipped(out: str | os.PathLike[str]) -> None:
    """Raise if `out` is a shipped bundle, or lies in one."""
    target = Path(out).resolve()
    for folder in shipped_bundles().values():
        if target.is_relative_to(folder.resolve()):
            raise DiffosegError(
                f"is in the shipped bundle {folder.name}, which is never written to.",
                "Write to a folder outside it. To train on from it, name it with --init.",
                out,
            )
