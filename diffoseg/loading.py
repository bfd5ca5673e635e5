"""Opening a model from a run folder or a bundle."""

import copy
from pathlib import Path

import torch

from diffoseg.bundle import pipeline
from diffoseg.bundle.record import (
    RECORD,
    WEIGHTS,
    Record,
    model_folder,
    read_record,
)
from diffoseg.model import Model
from diffoseg.named_raters.blending import Rater as Rater
from diffoseg.named_raters.rater import load_raters
from diffoseg.networks.backbones import BackboneFactory, is_users, stored_form
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.outputs import finish_commit
from diffoseg.utils.devices import DeviceName, choose_device
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.installed import shipped_bundles
from diffoseg.utils.tensors import load_tensors

_RESTORE = "Restore it from a copy, or train again."


def load(
    model: StrPath | Model, *, device: DeviceName = None, backbone: BackboneFactory | None = None
) -> Model:
    """The model in a run folder or a bundle, on `device` or else the fastest device present.

    "lidc" names the shipped bundle, unless the working folder holds a run of that name.

    Args:
        backbone: What `train` was given, if that was not one of MONAI's networks.

    Example:
        >>> diffoseg.load("lidc", device="cpu").raters
        ['rank1', 'rank2', 'rank3', 'rank4']
    """
    if isinstance(model, Model):
        return model if device is None else _moved(model, choose_device(device))
    folder = model_folder(model)
    record, weights = read_model(folder)
    stored = record.config.network.backbone
    if backbone is not None and not is_users(stored) and stored_form(backbone)[0] != stored:
        raise DiffosegError(
            f"was trained with {stored or 'the default encoder'}, not with this backbone.",
            "Leave backbone out.",
            folder,
        )
    try:
        network = pipeline.new_network(record.spec, backbone, prompts=has_prompts(weights))
    except DiffosegError as error:
        raise DiffosegError(error.cause, error.fix, folder) from error.__cause__
    return with_weights(network, weights, record, folder, device)


def _moved(model: Model, device: torch.device) -> Model:
    if model.device == device:
        return model
    moved = copy.copy(model)
    moved.network = copy.deepcopy(model.network)
    moved.network.place(device)
    return moved


def read_model(folder: Path) -> tuple[Record, dict]:
    finish_commit(folder)
    if not (folder / RECORD).is_file():
        raise _not_a_model(folder)
    return read_record(folder), load_tensors(folder / WEIGHTS, _RESTORE)


def has_prompts(weights: dict) -> bool:
    return any(str(name).startswith("prompt_block.") for name in weights)


def with_weights(
    network: MultiRaterNetwork, weights: dict, record: Record, folder: Path, device: DeviceName
) -> Model:
    try:
        network.load_state_dict(weights)
    except DiffosegError as error:
        raise DiffosegError(error.cause, error.fix, folder / WEIGHTS) from None
    except (RuntimeError, AttributeError):
        cause, fix = f"does not hold the weights of the network in {RECORD}.", _RESTORE
        if is_users(network.options.backbone):
            cause = "does not hold the weights of this backbone."
            fix = "Pass the backbone that it was trained with, with the same arguments."
        raise DiffosegError(cause, fix, folder / WEIGHTS) from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise DiffosegError("holds NaN or infinite weights.", _RESTORE, folder / WEIGHTS)
    network.place(choose_device(device))
    adapted = load_raters(folder, record, network.options.num_raters)
    calibrations = record.calibration, record.outlines
    return Model(network, record.spec, folder, record.patients, adapted, *calibrations)


def _not_a_model(path: Path) -> DiffosegError:
    fix = "Give the folder that `diffoseg train` wrote."
    if not path.exists():
        trained = [name for name, home in shipped_bundles().items() if (home / WEIGHTS).is_file()]
        fix += f" Or name a shipped model: {', '.join(trained)}." if trained else ""
        return DiffosegError("there is no such model folder.", fix, path)
    has_begun = (path / WEIGHTS).exists() or (path / "training").exists()
    if (path / "configs/train.json").is_file() and not has_begun:
        return DiffosegError(
            "is a bundle with no weights, so it cannot draw masks.",
            "Train with its configs/train.json, and use the run folder that this writes.",
            path,
        )
    nearby = (
        run for run in (*path.parents[:2], *sorted(path.glob("*"))) if (run / RECORD).is_file()
    )
    if run := next(nearby, None):
        fix += f" Did you mean {run}?"
    elif (path / "training").is_dir():
        fix += " If this run was interrupted, finish it with --resume."
    return DiffosegError(f"is not a trained model: it has no {RECORD}.", fix, path)
