"""Opening a run folder or a bundle."""

from pathlib import Path

from diffoseg.bundle.record import RECORD, WEIGHTS, load_tensors, read_record
from diffoseg.bundle.shipped import model_folder, shipped_bundles
from diffoseg.inference.model import Model
from diffoseg.inference.raters.prompt import load_prompts
from diffoseg.networks.methods import build_network
from diffoseg.utils.devices import DeviceName, choose_device
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath


def load(model: StrPath | Model, *, device: DeviceName = None) -> Model:
    """The model in a run folder or a bundle, on `device` or else the fastest device present.

    "lidc" names the shipped bundle, unless the working folder holds a run of that name.
    """
    if isinstance(model, Model):
        return model if device is None else load(model.path, device=device)
    folder = model_folder(model)
    if not (folder / RECORD).is_file():
        raise _not_a_model(folder)
    record = read_record(folder)
    restore = "Restore it from a copy, or train again."
    weights = load_tensors(folder / WEIGHTS, restore)
    prompts = any(str(name).startswith("prompt_block.") for name in weights)
    network = build_network(**record.spec.network_arguments(prompts=prompts))
    try:
        network.load_state_dict(weights)
    except (RuntimeError, AttributeError):
        cause = f"does not hold the weights of the network in {RECORD}."
        raise DiffosegError(cause, restore, folder / WEIGHTS) from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise DiffosegError("holds NaN or infinite weights.", restore, folder / WEIGHTS)
    network.place(choose_device(device))
    adapted = load_prompts(folder, record, len(record.facts.raters) if prompts else 0)
    return Model(network, record.spec, folder, frozenset(record.training_patients), adapted)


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
