"""Writing a run folder as a MONAI bundle."""

import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from diffoseg import __version__
from diffoseg.bundle.card import CARD, LICENCE, METADATA, documents, metadata
from diffoseg.bundle.checkpoint import save_tensors
from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, WEIGHTS, Record
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.files import atomic, refuse_shipped, write_json, write_text

BUNDLE_FILES = (*CONFIGS.values(), METADATA, CARD, LICENCE, WEIGHTS, RECORD)


def versions() -> dict[str, str]:
    packages = ("monai", "torch", "numpy", "pytorch-ignite")
    return {
        "diffoseg": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def write_bundle(folder: Path, record: Record, network: MultiRaterNetwork) -> None:
    refuse_shipped(folder)
    prompts = network.prompt_block is not None
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    # Nothing is replaced until all is written, so a full disk leaves an earlier model whole.
    with ExitStack() as files:

        def scratch(name: str) -> Path:
            return files.enter_context(atomic(folder / name))

        # The first in is the last to land, and the record is what makes a folder a model.
        write_json(scratch(RECORD), record.model_dump(mode="json"))
        save_tensors(scratch(WEIGHTS), weights)
        write_json(scratch(METADATA), metadata(record.spec, record.versions))
        for name, config in workflow_configs(record.spec, prompts=prompts).items():
            write_json(scratch(name), config)
        for name, text in documents(folder, record).items():
            write_text(scratch(name), text)
