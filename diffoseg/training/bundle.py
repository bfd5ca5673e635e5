"""Writing a run folder as a MONAI bundle.

MONAI evaluates config strings that start with $, @ or %. So no text of the user's goes into the
files that MONAI parses: rater names and patient ids stay in the model's own record.
"""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.config import derived
from diffoseg.defaults import NUM_SAMPLES, SEED
from diffoseg.files import write_json
from diffoseg.inference.stored import RECORD, WEIGHTS, Record, save_tensors
from diffoseg.networks.base import DiffusionNetwork

_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"


def versions() -> dict[str, str]:
    packages = ("monai", "torch", "numpy", "pytorch-ignite")
    return {
        "diffoseg": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def write_bundle(folder: Path, record: Record, network: DiffusionNetwork) -> None:
    arguments = record.description.network_arguments(prompts=network.prompt_block is not None)
    shared = {
        "bundle_root": ".",
        "dataset_dir": "data",
        "output_dir": "output",
        "force": False,
        "network_def": {"_target_": "diffoseg.networks.build_network", **arguments},
    }
    for name, workflow in _workflows().items():
        write_json(folder / "configs" / f"{name}.json", shared | workflow)
    write_json(folder / "configs/metadata.json", _metadata(record, arguments))
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    save_tensors(folder / WEIGHTS, weights)
    write_json(folder / RECORD, record.model_dump(mode="json"))


def _workflows() -> dict[str, dict[str, Any]]:
    def calling(function: str, arguments: dict[str, str], **options: Any) -> dict[str, Any]:
        references = {name: f"@{name}" for name in options}
        common = {"out": "@output_dir", "force": "@force"}
        call = {"_target_": f"diffoseg.{function}", **arguments, **common, **references}
        return options | {"run": [call]}

    sampling = {"num_samples": NUM_SAMPLES, "steps": None, "seed": SEED}
    model, data = {"model": "@bundle_root"}, {"data": "@dataset_dir"}
    return {
        "inference": calling("predict", model | {"inputs": "@dataset_dir"}, rater=None, **sampling),
        "evaluate": calling("evaluate", model | data, split=None, **sampling),
        "train": calling(
            "train", data | {"config": "@bundle_root"}, minutes=None, iterations=None, seed=None
        ),
    }


def _metadata(record: Record, arguments: dict[str, Any]) -> dict[str, Any]:
    facts, used = record.facts, record.versions
    tensor = {
        "spatial_shape": list(derived(record.config.train.patch_size)),
        "dtype": "float32",
        "value_range": [],
        "is_patch_data": True,
    }
    channels = ["image"] * facts.channels
    channels += ["position"] * (arguments["in_channels"] - facts.channels)
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": "Trained with diffoseg."},
        "monai_version": used["monai"],
        "pytorch_version": used["torch"],
        "numpy_version": used["numpy"],
        "required_packages_version": {name: used[name] for name in ("diffoseg", "pytorch-ignite")},
        "name": "diffoseg run",
        "task": "Multi-rater segmentation",
        "description": f"Draws the masks of a panel of raters. Its settings are in {RECORD}.",
        "authors": "Not stated",
        "copyright": "Not stated",
        "intended_use": "Research only. Not for clinical decisions.",
        "network_data_format": {
            "inputs": {
                "image": {
                    "type": "image",
                    "format": "magnitude",
                    "modality": {"ct": "CT", "mr": "MR"}.get(
                        record.config.input.normalisation, "n/a"
                    ),
                    "num_channels": len(channels),
                    "channel_def": dict(enumerate(channels)),
                    **tensor,
                }
            },
            "outputs": {
                "pred": {
                    "type": "image",
                    "format": "segmentation",
                    "num_channels": len(facts.labels),
                    "channel_def": {k: f"label {label}" for k, label in enumerate(facts.labels)},
                    **tensor,
                }
            },
        },
    }
