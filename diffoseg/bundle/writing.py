"""Writing a run folder as a MONAI bundle."""

import platform
from importlib.metadata import version
from pathlib import Path

from diffoseg import __version__
from diffoseg.bundle.card import CARD, LICENCE, METADATA, documents, is_users, metadata
from diffoseg.bundle.checkpoint import save_tensors
from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, WEIGHTS, Record
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.utils.files import write_json, write_text

CURVE, ADAPTATION = "curve.csv", "adaptation.json"
# Runs of format 4 or earlier have this picture of patients. Training on in the folder removes it.
PICTURE = "samples.png"
PROMPTS = "models/raters"
MODEL_FILES = (WEIGHTS, RECORD, *CONFIGS.values(), METADATA, CURVE, ADAPTATION)
_EVENTS = "tensorboard/stage?/events.out.*"


def versions() -> dict[str, str]:
    packages = ("monai", "torch", "numpy", "pytorch-ignite")
    return {
        "diffoseg": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def _unlisted(run: Path) -> list[Path]:
    files = beside(RECORD, *MODEL_FILES, PICTURE, f"{PROMPTS}/*.pt", _EVENTS)(run)
    files += [run / name for name in (CARD, LICENCE) if files and not is_users(run / name)]
    # An unfinished run has these and no record.
    if (run / CURVE).is_file() and (run / CURVE).read_bytes().startswith(b"stage,iteration,"):
        files += [run / CURVE, run / PICTURE, *run.glob(_EVENTS)]
    return files


MODEL = ResultKind("model", _unlisted, editable=(CARD, LICENCE, CURVE, PICTURE, "tensorboard/"))


def write_bundle(folder: Path, record: Record, network: MultiRaterNetwork, output: Output) -> None:
    """Write into the `folder` that `output` gave. A card or licence of the user's stays."""
    prompts = network.prompt_block is not None
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_json(folder / RECORD, record.shareable().model_dump(mode="json"))
    save_tensors(folder / WEIGHTS, weights)
    write_json(folder / METADATA, metadata(record.spec, record.versions))
    for name, config in workflow_configs(record.spec, prompts=prompts).items():
        write_json(folder / name, config)
    for name, text in documents(record).items():
        if output.may_write(name):
            write_text(folder / name, text)
