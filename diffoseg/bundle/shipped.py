"""Finding a bundle that comes with diffoseg by its name."""

import os
from pathlib import Path

from diffoseg.utils.console import log
from diffoseg.utils.installed import BUNDLE_PREFIX, shipped_bundles

# Any of these makes a folder somebody's run, even if it is unfinished or damaged.
_SIGNS_OF_A_RUN = ("configs/diffoseg.json", "configs/metadata.json", "models/model.pt")
_CHECKPOINTS = "training/checkpoint*.pt"


def model_folder(model: str | os.PathLike[str]) -> Path:
    """The folder that MODEL means: a run of that name first, and else the shipped bundle."""
    name, own = os.fspath(model), Path(model)
    shipped = shipped_bundles().get(name.removeprefix(BUNDLE_PREFIX))
    if shipped is None or own.resolve() == shipped.resolve():
        return own
    if any((own / sign).is_file() for sign in _SIGNS_OF_A_RUN) or any(own.glob(_CHECKPOINTS)):
        other = name.removeprefix(BUNDLE_PREFIX) if name == shipped.name else shipped.name
        log.info("%s is the run in ./%s. For the shipped model, write %s.", name, name, other)
        return own
    if own.exists():
        log.info("%s is the shipped model, because ./%s holds no run.", name, name)
    return shipped
