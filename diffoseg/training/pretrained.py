"""How a run takes up `network.pretrained`: from its source, or from the model that it continues."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from diffoseg.bundle import pipeline
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.model import Model
from diffoseg.networks.pretrained import starting_weights, stored_name
from diffoseg.training.trainer import Weights
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import AUTO

SOURCE, DEPTH = "network.pretrained", "network.resnet"
_RESNET = "encoder.pretrained.resnet"


def for_its_resnet(requested: Config, earlier: Model | None) -> Config:
    """A new ResNet is as deep as its weights. One that is continued goes by its stored name."""
    asked = requested.flat()
    if earlier is None:
        return requested.updated({DEPTH: AUTO}) if DEPTH in asked else requested
    if not (source := asked.get(SOURCE)):
        return requested
    if stored_name(source) == earlier.config.flat().get(SOURCE):
        _refuse_other_file(source, earlier)
    return requested.updated({SOURCE: stored_name(source)})


def _refuse_other_file(source: str, earlier: Model) -> None:
    if Path(source).expanduser().is_file():
        resnet = earlier.network.get_submodule(_RESNET)
        own, given = resnet.state_dict(), starting_weights(source, resnet, 1)
        del given["conv1.weight"]  # It is fitted to the channels.
        if not all(torch.equal(own[name], each.to(own[name])) for name, each in given.items()):
            cause = f"is not the file that {earlier.path} started from, though it has its name."
            raise DiffosegError(cause, f"Leave out {SOURCE}, or train a new model.", source)


def new_start(
    spec: ModelSpec, requested: Config, given: Collection[str]
) -> tuple[ModelSpec, Weights | None]:
    """The weights that a new network starts from, and `spec` without the path of a file."""
    own, depth = spec.config.flat(), requested.flat().get(DEPTH)
    if DEPTH in given and depth != own.get(DEPTH):
        cause = f"{DEPTH} is {depth}, but {SOURCE} is {own.get(SOURCE) or 'not set'}."
        raise DiffosegError(cause, f"Leave {DEPTH} out. It follows from the weights.")
    if not (source := own.get(SOURCE)):
        return spec, None
    resnet = pipeline.new_network(spec, prompts=False).get_submodule(_RESNET)
    weights = starting_weights(source, resnet, spec.fingerprint.channels)
    named = {f"{_RESNET}.{key}": weight for key, weight in weights.items()}
    return replace(spec, config=spec.config.updated({SOURCE: stored_name(source)})), named
