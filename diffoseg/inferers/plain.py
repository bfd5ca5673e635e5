"""Any network of the form network(cat([noisy, image]), timesteps), as the inferer takes one."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffoseg.diffusion.chain import reverse_chain
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions
from diffoseg.utils.errors import DiffosegError


class PlainDenoiser(MultiRaterNetwork):
    """It is never tiled, because nothing is known of how far it sees."""

    pixels_at_once = 2**18
    diffuses = True
    tiled = False

    def __init__(
        self, network: Callable[..., Tensor], scheduler: CategoricalScheduler, inputs: Tensor
    ) -> None:
        sizes = {"spatial_dims": inputs.ndim - 2, "in_channels": inputs.shape[1], "num_raters": 0}
        super().__init__(NetworkOptions(**sizes, num_classes=scheduler.num_classes))
        self.network, self.scheduler = network, scheduler

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        images = features.repeat_interleave(noise.count, 0)
        rater = () if prompt is None else (prompt.repeat_interleave(noise.count, 0),)

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            timesteps = self.scheduler.timesteps_at(alpha_bar).round().long().clamp_min(0)
            logits = self.network(torch.cat([noisy, images], 1), timesteps, *rater)
            if (shape := getattr(logits, "shape", None)) != noisy.shape:
                got = type(logits).__name__ if shape is None else tuple(shape)
                raise DiffosegError(
                    f"the network returned {got}, but {tuple(noisy.shape)} was expected.",
                    "network(cat([noisy, image], 1), timesteps) must give a logit for each class.",
                )
            return logits.as_subclass(Tensor)

        return reverse_chain(denoise, noise)
