"""The networks, Stage II's prompt block, and what a new method is built on."""

from diffoseg.networks.base import TrainingOutput
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.methods import build_network, register_method
from diffoseg.networks.prompts import ExpertPromptBlock

__all__ = [
    "EncoderNetwork",
    "ExpertPromptBlock",
    "TrainingOutput",
    "build_network",
    "register_method",
]
