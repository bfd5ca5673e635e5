"""What a method is built on: its settings, and what the trainer and the inferer need of it."""

import copy
import json
import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from pydantic import ConfigDict, JsonValue, field_validator
from torch import Tensor, nn

from diffoseg.diffusion.chain import Denoiser
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.layers import padded
from diffoseg.utils.defaults import PRESET
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.settings import Overrides, Rule, Section, setting


class MethodSection(Section):
    """A method's `network.` or `prompts.` settings. Extra ones are those of other methods."""

    model_config = ConfigDict(extra="allow")

    @field_validator("*")
    @classmethod
    def _plain_data(cls, value: Any) -> Any:
        """These go into the bundle's configs, where MONAI would run such text."""
        if any(sign in json.dumps(value) for sign in ('"$', '"@', '"%', '"_target_"')):
            raise ValueError("text may not start with $, @ or %, or be _target_")
        return value

    def own(self) -> Self:
        return self.model_validate({name: getattr(self, name) for name in type(self).model_fields})


class NetworkSettings(MethodSection):
    """The `network.` settings of every method.

    Attributes:
        preset: The general settings that the method's preset changes.
        rules: The method's own rules for general settings. One that gives "auto" leaves the
            choice to the general rule.
    """

    preset: ClassVar[Overrides] = {}
    rules: ClassVar[dict[str, Rule]] = {}

    kind: str = setting(PRESET, "The method")
    backbone: str | None = setting(None, "One of MONAI's networks as the encoder, by its name")
    backbone_args: dict[str, JsonValue] = setting({}, "Its other arguments")

    @property
    def local(self) -> bool:
        """Whether raters differ from place to place, so that nothing is pooled over an image."""
        return False

    @property
    def predicts_misses(self) -> bool:
        """Whether `training_output` gives an `empty_logit`."""
        return False


class NetworkOptions(SimpleNamespace):
    """The arguments of `build_network`, which include each of the method's own settings.

    Attributes:
        local: As in `NetworkSettings`.
        spotter, given: A method that follows `ClassifiesPresence` or `ConditionsOnMask` declares
            these settings, and the trainer teaches it where they are on.
        user_backbone: What makes the backbone, if `backbone` does not name one of MONAI's.
    """

    local = spotter = given = False


@dataclass(frozen=True)
class Targets:
    """What B images should teach.

    Attributes:
        x_0: (B, T, *S) masks.
        mean: (B, K, *S), the mean of the raters' masks that those were drawn from.
        vote: The same without the masks that miss the lesion. All zeros if that leaves none.
        missed: (B,), the fraction of those raters whose mask is empty.
        prompt: Whose masks they are.
        rater_quantiles: (B, T), how generous each mask is outside this patch, from 0 to 1.
    """

    x_0: Tensor
    mean: Tensor
    vote: Tensor
    missed: Tensor
    prompt: Tensor | None
    rater_quantiles: Tensor = field(default_factory=lambda: torch.full((1, 1), 0.5))


@dataclass(frozen=True)
class TrainingOutput:
    """A network's part of one training step.

    Attributes:
        loss: What it learns from the masks without any noise.
        denoise: Its denoiser, whose diffusion loss the trainer adds.
        weight: Multiplies the diffusion loss of each mask.
        empty_logit: (B,), of an empty mask, if it predicts that apart from the shape.

    Example:
        >>> import torch
        >>> from diffoseg.networks import TrainingOutput
        >>> TrainingOutput(loss=torch.tensor(0.5)).loss
        tensor(0.5000)
    """

    loss: Tensor | float = 0.0
    denoise: Denoiser | None = None
    weight: Tensor | float = 1.0
    empty_logit: Tensor | None = None


@runtime_checkable
class ClassifiesPresence(Protocol):
    """A network that can learn whether there is a lesion at a point at all."""

    def presence_logit(self, features: Tensor, image: Tensor) -> Tensor:
        """(B,) logits that anyone would mark a lesion where the image's last channel peaks."""


@runtime_checkable
class PredictsVote(Protocol):
    """A network that has each pixel's probabilities without sampling."""

    def pixel_probabilities(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """(B, K, *S)."""


@runtime_checkable
class ConditionsOnMask(Protocol):
    """A network that can learn to draw one rater's mask from another's."""

    def condition_on_mask(
        self, features: Tensor, mask: Tensor, reference_rater: Tensor, prompt: Tensor | None
    ) -> Tensor:
        """The features once it is known that `reference_rater` (B, M) drew `mask` (B, *S).

        A rater of zeros is someone unknown. The result may have more channels.
        """


class MultiRaterNetwork(nn.Module):
    """p(mask | image, prompt) for two or three spatial axes.

    A method defines `encode`, `training_output` and `sample`, and may follow the protocols above.
    A prompt is (B, M) weights over the raters. None, or a row of zeros, asks for the panel.

    Attributes:
        Settings, PromptSettings: Its own `network.` and `prompts.` settings. A run that starts
            from another may change only the second.
        size_multiple: Every spatial size must be a multiple of this.
        window_multiple: The edges of the windows that `sample` gets are multiples of this.
        pixels_at_once: Samples times pixels in one call. It bounds memory.
        pool_factor: How many masks to draw for each one of a representative set.
        whole_images: It looks at all of its input at once, so it must not train on small patches.
        tiled: A large image may be cut into tiles.
        panel_is_raters: A sample of the panel is a sample of a random rater, once it has prompts.
        diffuses: Its `sample` runs the reverse chain, and so takes a number of steps.
        normalises_per_image: Its features depend on how much of the image `encode` sees.
        prompt_block: The Stage II plug-in, or None before `add_prompts`.
    """

    Settings: ClassVar[type[NetworkSettings]] = NetworkSettings
    PromptSettings: ClassVar[type[MethodSection]] = MethodSection
    size_multiple: ClassVar[int] = 1
    window_multiple: ClassVar[int] = 2
    pixels_at_once: ClassVar[int] = 2**19
    pool_factor: ClassVar[int] = 5
    whole_images: ClassVar[bool] = False
    tiled: ClassVar[bool] = True
    panel_is_raters: ClassVar[bool] = False
    diffuses: bool = False

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__()
        self.options, self.dims = options, options.spatial_dims
        self.num_classes = options.num_classes
        self.normalises_per_image = False
        self.prompt_block: Any = None

    def encode(self, image: Tensor) -> Tensor:
        """(B, C, *S) -> (B, D, *S). Any window of the result can be sampled."""
        return image

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        """For learning `targets`. Costly parts take only the first `count` masks of an image.

        If `train.denoiser_share` is below 1, `count` is 0 until that much of Stage I is left.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no `training_output`")

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        """(B * N, K, *S) probabilities, whose most likely labels are N samples of each image."""
        raise NotImplementedError(f"{type(self).__name__} defines no `sample`")

    def add_prompts(self, num_raters: int) -> None:
        """Set `prompt_block` to one that changes no output until it is trained."""
        raise NotImplementedError(f"{type(self).__name__} has no Stage II")

    def candidates(self, features: Tensor) -> Tensor:
        """(B, *S) booleans: where a mask can be anything but background."""
        return torch.ones_like(features[:, 0], dtype=torch.bool)

    def without_diffusion(self) -> "MultiRaterNetwork | None":
        """Its own encoder's level sets, if it has any. A benchmark shows what the rest adds."""
        return None

    def compile_core(self) -> None:
        """Put the part that takes most of the time through torch.compile."""

    def place(self, device: torch.device) -> None:
        """Move to `device`, with convolutions in the layout that runs fastest there."""
        self.to(device)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = in_fast_layout(module.weight.data)

    def typical_logits(self, image: Tensor) -> Tensor:
        """(B, K, *S), of the panel's median sample."""
        median = self.sample(self.encode(image), None, SamplingNoise.median(image))
        return median.clamp_min(1e-30).log()

    def forward(self, image: Tensor) -> Tensor:
        """Logits of a typical mask, for images of any size. This is what MONAI's exports hold."""
        logits = self.typical_logits(padded(image, self.size_multiple, "replicate"))
        return logits[:, :, *map(slice, image.shape[2:])]

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot compile MONAI's attention, or just any backbone. It can trace them."""
        network = copy.deepcopy(self).eval()
        example = next(self.parameters()).new_zeros(2, self.options.in_channels, *[32] * self.dims)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return nn.Sequential(torch.jit.trace(network, example, check_trace=False))


def without_evidence(denoise: Denoiser, image: Tensor, num_classes: int) -> Tensor:
    """A denoiser's logits where alpha_bar is 0. Any noisy mask will do, as it says nothing."""
    background = torch.ones_like(image[:, :1])
    noisy = torch.cat([background, *[0 * background] * (num_classes - 1)], 1)
    return denoise(noisy, image.new_zeros(image.shape[0]))
