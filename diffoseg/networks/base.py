"""What the trainer and the sampler need from a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from diffoseg.inferers.chain import sample
from diffoseg.utils.devices import channels_last

# N noisy masks for each of B images (B * N, *S), and their levels (B * N,) -> logits of x_0.
Denoiser = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Targets:
    """What B images should teach.

    Attributes:
        x_0: (B, T, *S) masks.
        mean: (B, K, *S), the mean of the raters' masks that those were drawn from.
        vote: The same without the masks that miss the lesion. All zeros if that leaves none.
        missed: (B,), the share of those raters whose mask is empty.
        prompt: Whose masks they are.
    """

    x_0: Tensor
    mean: Tensor
    vote: Tensor
    missed: Tensor
    prompt: Tensor | None


@dataclass(frozen=True)
class TrainingOutput:
    """A network made ready to learn from known masks.

    Attributes:
        denoise: None for a network without diffusion.
        weight: Multiplies the denoising loss of each mask.
        own_loss: What the network learns from the masks without any noise.
        miss_logit: (B,), of an empty mask, if the network predicts that apart from the shape.
    """

    denoise: Denoiser | None
    weight: Tensor | float = 1.0
    own_loss: Tensor | float = 0.0
    miss_logit: Tensor | None = None


@dataclass(frozen=True)
class SamplingNoise:
    """The randomness of N samples.

    Attributes:
        leaning: (N,) uniform numbers, from tight at 0 to generous at 1. A network that leaves
            everything to the noise ignores them.
        levels: The reverse chain's, for a network that has one.
        spread: Whether the samples should cover the range evenly. Their leanings then do.
    """

    quantile: Tensor
    levels: Sequence[float]
    generator: torch.Generator
    spread: bool = False


@dataclass(frozen=True)
class PromptOptions:
    """How a rater enters the network, and whether one rater's mask can be given."""

    conditioning: str = "auto"
    given: bool = False


class MultiRaterNetwork(nn.Module, ABC):
    """p(mask | image, prompt) for two or three spatial axes.

    A prompt is (B, M) weights over the raters. None, or a row of zeros, asks for the panel.

    Attributes:
        size_multiple: Every spatial size must be a multiple of this.
        pixels_at_once: Samples times pixels in one call of `draw`. It bounds memory.
        pool_times: How many masks to draw for each one of a representative set.
        prompt_block: The Stage II plug-in, or None before `add_prompts`.
    """

    size_multiple: ClassVar[int]
    pixels_at_once: ClassVar[int]
    pool_times: ClassVar[int] = 5
    num_classes: int
    prompt_block: nn.Module | None

    @abstractmethod
    def add_prompts(self, num_raters: int, options: PromptOptions | None = None) -> None:
        """Add a prompt block that changes no output until it is trained."""

    @abstractmethod
    def encode(self, image: Tensor) -> Tensor:
        """(B, C, *S) -> (B, D, *S). Any box of the result with even edges can be drawn from."""

    @abstractmethod
    def candidates(self, features: Tensor) -> Tensor:
        """(B, *S) booleans: where a mask can be anything but background."""

    def empty_below(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """(B,): a sample with a lower leaning is sure to be empty, and need not be drawn."""
        return features.new_zeros(len(features))

    @abstractmethod
    def draw(self, features: Tensor, prompt: Tensor | None, chance: SamplingNoise) -> Tensor:
        """(B * N, K, *S) probabilities, whose most likely labels are N samples of each image."""

    @abstractmethod
    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        """For training on `targets`. Costly parts take only the first `count` masks of an image."""

    def condition_on_mask(
        self, features: Tensor, mask: Tensor, reference_rater: Tensor, prompt: Tensor | None
    ) -> Tensor:
        """The features once it is known that `reference_rater` (B, M) drew `mask` (B, *S).

        A giver of zeros is someone unknown. The result may have more channels.
        """
        raise NotImplementedError(f"{type(self).__name__} takes no given mask")

    def spot(self, features: Tensor, image: Tensor) -> Tensor:
        """(B,) logits that anyone would mark a lesion where the image's last channel peaks."""
        raise NotImplementedError(f"{type(self).__name__} has no spotter")

    @abstractmethod
    def compile_core(self) -> None:
        """Put the part that takes most of the time through torch.compile."""

    def place(self, device: torch.device) -> None:
        """Move to `device`, with convolutions in the channels-last layout that runs fastest."""
        self.to(device)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                layout = channels_last(module.weight.ndim - 2)
                module.weight.data = module.weight.data.contiguous(memory_format=layout)

    @abstractmethod
    def forward(self, image: Tensor) -> Tensor:
        """Logits of a typical mask, (B, K, *S)."""


class DiffusionNetwork(MultiRaterNetwork):
    """A network that draws by running the reverse chain."""

    @abstractmethod
    def denoiser(self, features: Tensor, prompt: Tensor | None, quantile: Tensor) -> Denoiser:
        """p(x_0 | x_a) for these images, with all work on the images alone already done."""

    def draw(self, features: Tensor, prompt: Tensor | None, chance: SamplingNoise) -> Tensor:
        return sample(
            self.denoiser(features, prompt, chance.quantile),
            (len(features) * len(chance.quantile), *features.shape[2:]),
            num_classes=self.num_classes,
            levels=chance.levels,
            generator=chance.generator,
            device=features.device,
        )

    def forward(self, image: Tensor) -> Tensor:
        # At level 0 the noisy mask says nothing.
        blank = torch.zeros_like(image[:, 0], dtype=torch.long)
        denoise = self.denoiser(self.encode(image), None, image.new_full((1,), 0.5))
        return denoise(blank, image.new_zeros(len(image)))
