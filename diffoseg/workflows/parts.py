"""Refusing the parts that a config may name, but that diffoseg's workflows cannot use."""

import inspect
from typing import Any

from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.schedules import TIMESTEPS
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.errors import DiffosegError


def checked_network(network: object) -> MultiRaterNetwork:
    if not isinstance(network, MultiRaterNetwork):
        raise DiffosegError(
            f"network_def is a {type(network).__name__}, which draws no samples.",
            "Keep diffoseg.networks.build_network. To train with another network inside it, "
            "override network_def#backbone.",
        )
    return network


def checked_scheduler(scheduler: object) -> CategoricalScheduler:
    if (
        not isinstance(scheduler, CategoricalScheduler)
        or scheduler.num_train_timesteps != TIMESTEPS
    ):
        raise DiffosegError(
            f"diffoseg's networks need a CategoricalScheduler of {TIMESTEPS} timesteps.",
            "Override its schedule or its levels. For fewer sampling steps, override steps.",
        )
    return scheduler


def checked_loss(loss: Any) -> Any:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*[None] * 4)
    except TypeError:
        raise DiffosegError(
            f"the loss is a {type(loss).__name__}, which does not take a denoiser's output.",
            "It must take (logits, label, noisy, timesteps), as CategoricalDiffusionLoss does.",
        ) from None
    return loss
