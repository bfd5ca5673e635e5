"""Writing a run folder as a MONAI bundle.

MONAI evaluates config strings that start with $, @ or %. So no text of the user's goes into the
files that MONAI parses: rater names and patient ids stay in the model's own record.
"""

import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.card import CARD, LICENCE, METADATA, documents, metadata
from diffoseg.bundle.record import RECORD, WEIGHTS, Record, save_tensors
from diffoseg.bundle.shipped import refuse_shipped
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.files import atomic, write_json, write_text

CONFIGS = {
    name: f"configs/{name}.json" for name in ("inference", "evaluate", "train", "multi_gpu_train")
}
BUNDLE_FILES = (*CONFIGS.values(), METADATA, CARD, LICENCE, WEIGHTS, RECORD)

_TORCHRUN = (
    "Start it with: torchrun --nproc_per_node=GPUS -m monai.bundle run ... "
    "Training joins the process group that torchrun makes."
)


def versions() -> dict[str, str]:
    packages = ("monai", "torch", "numpy", "pytorch-ignite")
    return {
        "diffoseg": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def write_bundle(folder: Path, record: Record, network: MultiRaterNetwork) -> None:
    refuse_shipped(folder)
    arguments = record.spec.network_arguments(prompts=network.prompt_block is not None)
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    # Nothing is replaced until all is written, so a full disk leaves an earlier model whole.
    with ExitStack() as files:

        def scratch(name: str) -> Path:
            return files.enter_context(atomic(folder / name))

        # The first in is the last to land, and the record is what makes a folder a model.
        write_json(scratch(RECORD), record.model_dump(mode="json"))
        save_tensors(scratch(WEIGHTS), weights)
        write_json(scratch(METADATA), metadata(record.spec, record.versions))
        for name, config in workflow_configs(arguments).items():
            write_json(scratch(name), config)
        for name, text in documents(folder, record).items():
            write_text(scratch(name), text)


def workflow_configs(network: dict[str, Any], preset: str | None = None) -> dict[str, Any]:
    """Each config by its path. Training follows `preset`, or else the bundle's own settings."""

    def calling(command: str, inputs: dict[str, str], **options: Any) -> dict[str, Any]:
        options |= {"overrides": None, "device": None, "force": False}
        call = {"_target_": "diffoseg.workflows.run", "command": command, **inputs}
        return {
            "bundle_root": ".",
            "dataset_dir": "data",
            "output_dir": "output",
            **options,
            "network_def": {"_target_": "diffoseg.networks.build_network", **network},
            "run": [call | {"out": "@output_dir"} | {name: f"@{name}" for name in options}],
        }

    sampling = {"num_samples": NUM_SAMPLES, "representative": False, "steps": None, "seed": SEED}
    model, data = {"model": "@bundle_root"}, {"data": "@dataset_dir"}
    settings = {"preset": preset} if preset else {"config": "@bundle_root"}
    train = calling(
        "train", data | settings, minutes=None, iterations=None, seed=None, resume=False
    )
    configs = {
        "inference": calling(
            "predict", model | {"inputs": "@dataset_dir"}, at=None, rater=None, **sampling
        ),
        "evaluate": calling("evaluate", model | data, split=None, **sampling),
        "train": train,
        "multi_gpu_train": {"_desc_": _TORCHRUN} | train,
    }
    return {CONFIGS[name]: config for name, config in configs.items()}
