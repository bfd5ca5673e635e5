"""What the trainer and the sampler need from a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from diffoseg.devices import channels_last

# N noisy masks for each of B images (B * N, *S), and their levels (B * N,) -> logits of x_0.
Denoiser = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Lesson:
    """A network made ready to learn from known masks.

    Attributes:
        weight: Multiplies the denoising loss of each mask.
        own_loss: What the network learns from the masks without any noise.
    """

    denoise: Denoiser
    weight: Tensor | float = 1.0
    own_loss: Tensor | float = 0.0


class DiffusionNetwork(nn.Module, ABC):
    """p(x_0 | x_a, image, prompt) for two or three spatial axes.

    A prompt is (B, M) weights over the raters. None, or a row of zeros, asks for the panel.

    Attributes:
        size_multiple: Every spatial size must be a multiple of this.
        pixels_at_once: Samples times pixels in one call of the denoiser. It bounds memory.
        prompt_block: The Stage II plug-in, or None before `add_prompts`.
    """

    size_multiple: ClassVar[int]
    pixels_at_once: ClassVar[int]
    prompt_block: nn.Module | None

    @abstractmethod
    def add_prompts(self, num_raters: int) -> None:
        """Add a prompt block that changes no output until it is trained."""

    @abstractmethod
    def encode(self, image: Tensor) -> Tensor:
        """(B, C, *S) -> (B, D, *S). Any box of the result with even edges can be denoised."""

    @abstractmethod
    def candidates(self, features: Tensor) -> Tensor:
        """(B, *S) booleans: where a mask can be anything but background."""

    def empty_below(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """(B,): a sample with a lower leaning is sure to be empty, and needs no denoising."""
        return features.new_zeros(len(features))

    @abstractmethod
    def denoiser(self, features: Tensor, prompt: Tensor | None, leaning: Tensor) -> Denoiser:
        """The denoiser for these images, with all work on the images alone already done.

        Args:
            leaning: (N,) uniform numbers, one per sample, from tight at 0 to generous at 1.
                A network that leaves everything to the noise ignores them.
        """

    @abstractmethod
    def lesson(
        self, features: Tensor, prompt: Tensor | None, x_0: Tensor, vote: Tensor, count: int
    ) -> Lesson:
        """For training on the masks `x_0` (B, T, *S), of which the first `count` get noise.

        Args:
            vote: (B, K, *S), the mean of the raters' masks without those that miss the lesion.
                It is all zeros if that leaves none.
        """

    def place(self, device: torch.device) -> None:
        """Move to `device`, with convolutions in the channels-last layout that runs fastest."""
        self.to(device)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                layout = channels_last(module.weight.ndim - 2)
                module.weight.data = module.weight.data.contiguous(memory_format=layout)

    def forward(self, image: Tensor) -> Tensor:
        """Logits of a typical mask, (B, K, *S). At level 0 the noisy mask says nothing."""
        blank = torch.zeros_like(image[:, 0], dtype=torch.long)
        denoise = self.denoiser(self.encode(image), None, image.new_full((1,), 0.5))
        return denoise(blank, image.new_zeros(len(image)))
