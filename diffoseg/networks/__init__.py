"""The methods, Stage II's prompt block, and what a new method is built on."""

import pkgutil
from importlib import import_module

from diffoseg.networks.base import TrainingOutput
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.methods import build_network, register_method
from diffoseg.networks.prompts import ExpertPromptBlock
from diffoseg.utils.settings import setting

__all__ = [
    "EncoderNetwork",
    "ExpertPromptBlock",
    "TrainingOutput",
    "build_network",
    "register_method",
    "setting",
]

# Each method registers itself, so a new one is a new file and nothing else.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
