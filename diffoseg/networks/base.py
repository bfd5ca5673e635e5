"""What the trainer and the inferer need from a network."""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.local_noise import LocalNoise
from diffoseg.utils.rng import seeded

# One-hot noisy masks (B * N, K, *S), N for each of B images, and their alpha_bar (B * N,)
# -> logits of x_0. The fast networks also take one number as the alpha_bar of all.
Denoiser = Callable[[Tensor, Any], Tensor]


@dataclass(frozen=True)
class NetworkOptions:
    """The arguments of `build_network`.

    Attributes:
        user_backbone: What makes the backbone, if `backbone` does not name one of MONAI's.
    """

    kind: str
    spatial_dims: int
    in_channels: int
    num_classes: int
    num_raters: int
    width: int
    readings: int
    spotter: bool = False
    conditioning: str = "auto"
    given: bool = False
    backbone: str | None = None
    backbone_args: Mapping[str, Any] = field(default_factory=dict)
    user_backbone: Callable[..., nn.Module] | None = None
    latent: str = "global"
    field_rho: float = 1.0
    field_sigma: float = 16.0
    loss_weight: float | None = None

    @property
    def local(self) -> bool:
        return self.latent == "local"


@dataclass(frozen=True)
class Targets:
    """What B images should teach.

    Attributes:
        x_0: (B, T, *S) masks.
        mean: (B, K, *S), the mean of the raters' masks that those were drawn from.
        vote: The same without the masks that miss the lesion. All zeros if that leaves none.
        missed: (B,), the fraction of those raters whose mask is empty.
        prompt: Whose masks they are.
        habit: (B, T), how generous each mask is outside this patch, as a quantile of the panel.
    """

    x_0: Tensor
    mean: Tensor
    vote: Tensor
    missed: Tensor
    prompt: Tensor | None
    habit: Tensor = field(default_factory=lambda: torch.full((1, 1), 0.5))


@dataclass(frozen=True)
class TrainingOutput:
    """A network's part of one training step.

    Attributes:
        loss: What it learns from the masks without any noise.
        denoise: Its denoiser, whose diffusion loss the trainer adds.
        weight: Multiplies the diffusion loss of each mask.
        empty_logit: (B,), of an empty mask, if it predicts that apart from the shape.
    """

    loss: Tensor | float = 0.0
    denoise: Denoiser | None = None
    weight: Tensor | float = 1.0
    empty_logit: Tensor | None = None


@dataclass(frozen=True)
class SamplingNoise:
    """The randomness of N samples.

    Attributes:
        quantiles: (N,) uniform numbers, the latent quantile of each sample: tight at 0 and
            generous at 1. A sample keeps its own in every slice and tile.
        stratified: Whether the samples should cover the range evenly. Their quantiles then do.
        local: Noise that is tied to places in the image, and so is the same in every tile.
    """

    quantiles: Tensor
    generator: torch.Generator
    stratified: bool = False
    local: LocalNoise | None = None


class MultiRaterNetwork(nn.Module):
    """p(mask | image, prompt) for two or three spatial axes.

    A method defines `training_output`, and either `sample` or, if it diffuses, `denoiser`.
    A prompt is (B, M) weights over the raters. None, or a row of zeros, asks for the panel.

    Attributes:
        size_multiple: Every spatial size must be a multiple of this.
        pixels_at_once: Samples times pixels in one call. It bounds memory.
        pool_factor: How many masks to draw for each one of a representative set.
        whole_images: It looks at all of its input at once, so it must not train on small patches.
        tiled: A large image may be cut into tiles.
        default_conditioning: What `prompts.conditioning=auto` stands for.
        default_loss_weight: What `network.loss_weight=auto` stands for, if the method has one.
        panel_is_raters: A sample of the panel is a sample of a random rater, once it has prompts.
        pools_features: It halves the features up to `size_multiple`, so boxes keep to that grid.
        normalises_per_image: Its features depend on how much of the image `encode` sees.
        prompt_block: The Stage II plug-in, or None before `add_prompts`.
    """

    size_multiple: ClassVar[int] = 1
    pixels_at_once: ClassVar[int] = 2**19
    pool_factor: ClassVar[int] = 5
    whole_images: ClassVar[bool] = False
    tiled: ClassVar[bool] = True
    default_conditioning: ClassVar[str] = "auto"
    default_loss_weight: ClassVar[float | None] = None
    panel_is_raters: ClassVar[bool] = False
    pools_features: ClassVar[bool] = False
    diffuses: ClassVar[bool] = False
    can_classify_presence: ClassVar[bool] = False
    can_condition_on_mask: ClassVar[bool] = False

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__()
        self.options, self.dims = options, options.spatial_dims
        self.num_classes = options.num_classes
        weight = self.default_loss_weight if options.loss_weight is None else options.loss_weight
        self.loss_weight = weight or 0.0
        self.normalises_per_image = False
        self.prompt_block: Any = None

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        """For learning `targets`. Costly parts take only the first `count` masks of an image."""
        raise NotImplementedError(f"{type(self).__name__} defines no `training_output`")

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        """(B * N, K, *S) probabilities, whose most likely labels are N samples of each image."""
        raise NotImplementedError(f"{type(self).__name__} defines no `sample`")

    def denoiser(self, features: Tensor, prompt: Tensor | None, quantiles: Tensor) -> Denoiser:
        """p(x_0 | x_t) for these images, with all work on the images alone already done."""
        raise NotImplementedError(f"{type(self).__name__} defines no `denoiser`")

    def add_prompts(self, num_raters: int) -> None:
        """Set `prompt_block` to one that changes no output until it is trained."""
        raise NotImplementedError(f"{type(self).__name__} has no Stage II")

    def encode(self, image: Tensor) -> Tensor:
        """(B, C, *S) -> (B, D, *S). Any box of the result with even edges can be sampled."""
        return image

    def candidates(self, features: Tensor) -> Tensor:
        """(B, *S) booleans: where a mask can be anything but background."""
        return torch.ones_like(features[:, 0], dtype=torch.bool)

    def empty_probability(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """(B,): a sample with a lower latent quantile is sure to be empty, and is skipped."""
        return features.new_zeros(len(features))

    def condition_on_mask(
        self, features: Tensor, mask: Tensor, reference_rater: Tensor, prompt: Tensor | None
    ) -> Tensor:
        """The features once it is known that `reference_rater` (B, M) drew `mask` (B, *S).

        A rater of zeros is someone unknown. The result may have more channels.
        """
        raise NotImplementedError(f"{type(self).__name__} takes no given mask")

    def presence_logit(self, features: Tensor, image: Tensor) -> Tensor:
        """(B,) logits that anyone would mark a lesion where the image's last channel peaks."""
        raise NotImplementedError(f"{type(self).__name__} has no presence classifier")

    def compile_core(self) -> None:
        """Put the part that takes most of the time through torch.compile."""

    def place(self, device: torch.device) -> None:
        """Move to `device`, with convolutions in the layout that runs fastest there."""
        self.to(device)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = in_fast_layout(module.weight.data)

    def forward(self, image: Tensor) -> Tensor:
        """Logits of a typical mask, (B, K, *S). This is what MONAI's exports hold."""
        features, median = self.encode(image), image.new_full((1,), 0.5)
        if not self.diffuses:
            return self.sample(features, None, SamplingNoise(median, seeded(0))).log()
        # Where alpha_bar is 0 the noisy mask says nothing, so any will do.
        background = torch.ones_like(image[:, :1])
        noisy = torch.cat([background, *[0 * background] * (self.num_classes - 1)], 1)
        return self.denoiser(features, None, median)(noisy, image.new_zeros(image.shape[0]))

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot compile MONAI's attention, or just any backbone. It can trace them."""
        network = copy.deepcopy(self).eval()
        example = next(self.parameters()).new_zeros(2, self.options.in_channels, *[32] * self.dims)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return nn.Sequential(torch.jit.trace(network, example, check_trace=False))
