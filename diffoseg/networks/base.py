"""What the trainer and the sampler need from a network."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn


class Denoiser(ABC):
    """A network bound to B images and their prompts, with all work on them alone already done."""

    @abstractmethod
    def __call__(self, x_a: Tensor, alpha_bar: Tensor) -> Tensor:
        """N noisy masks per image (B, N, *S) at levels (B, N) -> logits of x_0, (B * N, K, *S)."""

    def extra_loss(self, x_0: Tensor, vote: Tensor) -> Tensor | float:
        """The network's own training terms for the last call.

        Args:
            x_0: The clean masks, (B, N, *S).
            vote: The distribution that they were drawn from, (B, K, *S).
        """
        return 0.0


class DiffusionNetwork(nn.Module, ABC):
    """p(x_0 | x_a, image, prompt) for two or three spatial axes.

    A prompt is (B, M) weights over the raters. None, or a row of zeros, asks for the panel.

    Attributes:
        size_multiple: Every spatial size must be a multiple of this.
        prompt_block: The Stage II plug-in, or None before `add_prompts`.
    """

    size_multiple: ClassVar[int]
    prompt_block: nn.Module | None

    @abstractmethod
    def add_prompts(self, num_raters: int) -> None:
        """Add a prompt block that changes no output until it is trained."""

    @abstractmethod
    def encode(self, image: Tensor) -> Tensor:
        """(B, C, *S) -> (B, D, *S). Any box of the result can be given to `bind`."""

    @abstractmethod
    def candidates(self, features: Tensor) -> Tensor:
        """(B, *S) booleans: where a mask can be anything but background."""

    @abstractmethod
    def bind(
        self, features: Tensor, prompt: Tensor | None = None, leaning: Tensor | None = None
    ) -> Denoiser:
        """The denoiser for these images.

        Args:
            leaning: (N,) numbers in [0, 1), from tight to generous, for samples that must agree
                with those of other slices or tiles. A network that cannot use them ignores them.
        """

    def forward(self, image: Tensor) -> Tensor:
        """Logits of the panel's vote, (B, K, *S): at level 0 the noisy mask says nothing."""
        blank = torch.zeros_like(image[:, :1], dtype=torch.long)
        return self.bind(self.encode(image))(blank, image.new_zeros(len(image), 1))
