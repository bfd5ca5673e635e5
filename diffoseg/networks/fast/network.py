"""The default network: the image is encoded once, and each step costs little.

    p(x_0 | image) = sum_j weight_j(image) * p_diffusion(x_0 | component j, image)

A sample draws one mixture component and cuts it at a smooth random threshold. A denoiser of three
convolutions at half resolution then mends its pieces.
"""

import copy
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from diffoseg.diffusion.chain import Denoiser, reverse_chain
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import (
    MethodSection,
    NetworkOptions,
    Targets,
    TrainingOutput,
    without_evidence,
)
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.encoder_settings import LatentSettings
from diffoseg.networks.fast.mixture import Mixture, MixtureHead
from diffoseg.networks.fast.prompts import MaskConditioningBlock, MixturePromptBlock, OneHotPrompt
from diffoseg.networks.fast.thresholds import mended, thresholded, with_threshold
from diffoseg.networks.foreground import (
    all_background,
    any_lesion_logit,
    lesion_map,
    lesion_summary,
    level_sets,
    pixel_weight,
    with_background,
)
from diffoseg.networks.layers import (
    conv,
    for_each_sample,
    halve,
    over_space,
    pointwise,
    pool_where,
    resize,
    zeroed,
)
from diffoseg.networks.prompts import Conditioning, conditioning
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.settings import AUTO, setting

_DENOISER_WIDTH = 16
_DENOISER_WEIGHT = 0.5
_NEVER = -1e4
# Joining vessels takes longer to learn than dropping specks.
_DENOISER_SHARES = {"all": AUTO, "drop": 0.15, "join": 0.35}


def _steps(data: Any, config: Any) -> int | str:
    if not config.network.has_field:
        return AUTO
    # Each step drops more pieces, and where objects are many and small, most are real.
    return 5 if data.thin_objects else 1 if data.many_objects else 2


def _edits(data: Any, config: Any) -> str:
    asked = config.diffusion
    if asked.schedule != "geometric" or asked.lowest_level != AUTO:
        return "all"  # Such a chain may start from more noise than a threshold's mask survives.
    return "join" if data.thin_objects else "drop"


class FastSettings(LatentSettings):
    # After a threshold, the chain starts from a mask that is nearly right, and so at little noise.
    rules = {
        "diffusion.lowest_level": lambda _, config: 0.5 if config.network.has_field else AUTO,
        "diffusion.steps": _steps,
        "train.denoiser_share": lambda _, config: _DENOISER_SHARES[config.network.edits],
    }

    readings: int = setting(12, "Mixture components, the empty one included", ge=2)
    edits: Literal["all", "drop", "join"] = setting(
        "all",
        "What the denoiser may do to a thresholded mask: `drop` pieces, or if thin `join` too",
        auto=_edits,
    )
    spotter: bool = setting(
        False,
        "Also learn whether there is a lesion at the centre, for `--at`",
        auto=lambda _, config: config.input.position == "centre",
        only_with="input.position=centre",
    )

    @property
    def has_field(self) -> bool:
        return self.latent != "global" or self.edits != "all"

    @property
    def predicts_misses(self) -> bool:
        return not self.local


class FastPromptSettings(MethodSection):
    conditioning: Conditioning = conditioning("block")
    given: bool = setting(
        False,
        "Also learn to draw from another rater's mask",
        auto=lambda data, _: any(len(case.raters) > 1 for case in data.cases),
        only_with="cases that two raters read",
    )


class FastNetwork(EncoderNetwork):
    """Layers keep the names that stored weights have: `spotter` is the presence classifier."""

    Settings, PromptSettings = FastSettings, FastPromptSettings
    pixels_at_once = 2**20
    diffuses = True

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        width = self.width
        self.head = MixtureHead(self.dims, width, self.num_classes, options.readings)
        self._add_denoiser()
        if options.spotter:
            self.spotter = nn.Sequential(nn.Linear(2 * width + 1, 64), nn.SiLU(), nn.Linear(64, 1))

    def _add_denoiser(self) -> None:
        dims, width, lesions = self.dims, self.width, self.num_classes - 1
        self.from_image = conv(dims, width, _DENOISER_WIDTH, 1)
        self.from_level = nn.Linear(2, _DENOISER_WIDTH)
        self.from_masks = conv(dims, 2 * lesions, _DENOISER_WIDTH)
        self.correct = nn.Sequential(
            nn.ReLU(inplace=True),
            conv(dims, _DENOISER_WIDTH, _DENOISER_WIDTH, dilation=2),
            nn.ReLU(inplace=True),
            zeroed(conv(dims, _DENOISER_WIDTH, lesions)),
        )

    def add_prompts(self, num_raters: int) -> None:
        options = self.options
        sizes = (self.width, num_raters, options.readings)
        if options.conditioning == "one-hot":
            self.prompt_block = OneHotPrompt(*sizes)
        else:
            both = options.conditioning == "both"
            self.prompt_block = MixturePromptBlock(self.dims, *sizes, one_hot=both)
        if options.given:
            # Inside the prompt block, so that it is trained and stored with Stage II.
            self.prompt_block.given = MaskConditioningBlock(
                self.dims, self.width, self.num_classes, num_raters, options.readings
            )

    def foreground(self, features: Tensor) -> Tensor:
        return lesion_map(pointwise(self.head.vote, features[:, : self.width]))

    def condition_on_mask(
        self, features: Tensor, mask: Tensor, reference_rater: Tensor, prompt: Tensor | None
    ) -> Tensor:
        marked = one_hot(mask, self.num_classes)[:, 1:]
        prompt = torch.zeros_like(reference_rater) if prompt is None else prompt
        residual, shift = self.prompt_block.given(
            features,
            self.foreground(features),
            marked,
            reference_rater,
            prompt,
            pooled=not self.options.local,
        )
        # The weights' shift travels as constant channels, so any box of the features has it.
        shift = over_space(shift, features).expand(-1, -1, *features.shape[2:])
        return torch.cat([features + residual, shift], 1)

    def presence_logit(self, features: Tensor, image: Tensor) -> Tensor:
        at_centre = pool_where(features, (image[:, -1:] / 2) ** 4)
        summary = lesion_summary(features, self.foreground(features))
        return self.spotter(torch.cat([at_centre, summary], 1))[:, 0].float()

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        if not self.diffuses and self.options.edits == "all":
            return level_sets(self._vote_logits(features, None), noise.rater_quantiles)
        features, mixture = self._mixture(features, prompt)
        chosen = mixture.given(noise).at(noise.rater_quantiles)
        if noise.level_sets:
            return with_background(_component_logits(mixture, chosen, features)).softmax(1)
        if not len(marked := chosen.flatten().nonzero()[:, 0]):
            return all_background(features, noise.count, self.num_classes)
        logits = _component_logits(mixture, chosen, features)[marked]
        denoiser = partial(self._around, features, logits, noise.count, marked)
        if (edits := self.options.edits) == "all":
            drawn = reverse_chain(denoiser(), noise, marked)
        else:
            cut, shift = thresholded(logits, noise, self.options, marked)
            # The weights alone say how many samples are empty.
            is_marked = over_space(cut.flatten(1).amax(1, keepdim=True) > 0, cut)
            cut, shift = torch.where(is_marked, cut, logits), shift * is_marked
            if self.diffuses:
                start = noise.obeyed(with_background(cut), marked)
                drawn = reverse_chain(with_threshold(denoiser(), shift), noise, marked, start)
                drawn = mended(start, drawn, shift, noise, marked, edits)
            else:
                drawn = with_background(cut).softmax(1)
        return all_background(features, noise.count, self.num_classes).index_copy_(0, marked, drawn)

    def without_diffusion(self) -> Self:
        own = copy.deepcopy(self)
        own.diffuses, own.prompt_block = False, None
        return own

    def pixel_probabilities(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        return with_background(self._vote_logits(features, prompt).float()).softmax(1)

    def _vote_logits(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        # The vote is that of the raters who mark anything, so it is scaled by their fraction.
        logits = self.head.vote(self._prompted(features, prompt, self.foreground(features)))
        foreground, marking = lesion_map(logits), 1 - self.empty_probability(features, prompt)
        scaled = (foreground * over_space(marking.unsqueeze(1), foreground)).logit(1e-7)
        return logits - any_lesion_logit(logits, 1) + scaled

    def empty_probability(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """(B,): a sample with a lower rater quantile is empty."""
        return self._weight_logits(features, self.foreground(features), prompt).softmax(1)[:, 0]

    def denoiser(self, features: Tensor, prompt: Tensor | None, quantiles: Tensor) -> Denoiser:
        """p(x_0 | x_t) at (B, N) rater quantiles, with all work on the images alone done."""
        features, mixture = self._mixture(features, prompt)
        logits = _component_logits(mixture, mixture.at(quantiles), features)
        return self._around(features, logits, int(quantiles.shape[1]))

    def typical_logits(self, image: Tensor) -> Tensor:
        features, median = self.encode(image), image.new_full((1, 1), 0.5)
        if self.options.edits == "all":
            return without_evidence(self.denoiser(features, None, median), image, self.num_classes)
        return with_background(self._median_logits(features, median))

    def _median_logits(self, features: Tensor, quantile: Tensor) -> Tensor:
        features, mixture = self._mixture(features, None)
        return _component_logits(mixture, mixture.at(quantile), features)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        features, mixture = self._mixture(features, targets.prompt)
        masks = one_hot(targets.x_0.flatten(0, 1), self.num_classes)[:, 1:].flatten(2)
        masks = masks.unflatten(0, targets.x_0.shape[:2])
        with torch.autocast(features.device.type, enabled=False):
            assigned = mixture.assign(masks)
            loss = mixture.loss(masks, assigned, targets.vote.flatten(2))
        empty_logit = mixture.log_weights[:, 0] - mixture.log_weights[:, 1:].logsumexp(1)
        if not count:
            return TrainingOutput(loss, empty_logit=empty_logit)
        weight = _DENOISER_WEIGHT * masks.shape[-1] * pixel_weight(mixture.vote_logits)
        logits = _component_logits(mixture, assigned[:, :count].argmax(2), features)
        denoise = self._around(features, logits.detach(), count)
        return TrainingOutput(loss, denoise, weight.repeat_interleave(count), empty_logit)

    def _mixture(self, features: Tensor, prompt: Tensor | None) -> tuple[Tensor, Mixture]:
        foreground = self.foreground(features)
        weight_logits = self._weight_logits(features, foreground, prompt)
        features = self._prompted(features, prompt, foreground)
        return features, self.head(features, weight_logits)

    def _prompted(self, features: Tensor, prompt: Tensor | None, pooling: Tensor) -> Tensor:
        if features.shape[1] > self.width:
            features = features[:, : self.width]
        features = in_fast_layout(features)
        if prompt is None or self.prompt_block is None:
            return features
        return self.prompt_block(features, prompt, pooling)

    def _weight_logits(self, features: Tensor, foreground: Tensor, prompt: Tensor | None) -> Tensor:
        features, given = features[:, : self.width], features[:, self.width :]
        logits = self.head.shares(lesion_summary(features, foreground))
        if given.shape[1]:
            logits = logits + given.flatten(2)[:, :, 0]
        if prompt is None or self.prompt_block is None:
            return logits
        return logits + self.prompt_block.weight_shift(features, prompt, foreground)

    def _around(
        self, features: Tensor, base: Tensor, count: int, rows: Tensor | None = None
    ) -> Denoiser:
        """The denoiser for the logits of `count` samples of each image, or of some `rows`."""
        space = features.shape[2:]
        expected = with_background(base).softmax(1)[:, 1:]
        outline = halve(2 * expected - 1)
        image = for_each_sample(self.from_image(halve(features)), count, rows)
        background = torch.zeros_like(base[:, :1])

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            strength, level = noise_level(alpha_bar, self.num_classes, base)
            evidence = halve(noisy[:, 1:] - noisy[:, :1]) * strength
            hidden = self.from_masks(torch.cat([evidence, outline], 1))
            hidden = hidden.add_(image).add_(over_space(self.from_level(level), base))
            logits = base + resize(self.correct(hidden).float(), space)
            return torch.cat([background, logits], 1)

        return denoise


def _component_logits(mixture: Mixture, chosen: Tensor, like: Tensor) -> Tensor:
    """(B, N) components -> (B * N, K - 1, *S)."""
    logits = mixture.logits_of(chosen).masked_fill(chosen.view(-1, 1, 1) == 0, _NEVER)
    return logits.view(-1, logits.shape[1], *like.shape[2:])


def noise_level(alpha_bar: Tensor, num_classes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """log q(x_a | class) - log q(x_a | background) where x_a is that class, and (a, sqrt(a))."""
    a = alpha_bar.unsqueeze(1)
    strength = over_space(torch.log1p(a * num_classes / (1 - a)), like)
    return strength, torch.cat([a, a.sqrt()], 1)
