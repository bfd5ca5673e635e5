"""The targets and the loss of one batch, in either stage."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.consensus.target import draw_mask, mix_masks, present_raters
from diffoseg.consensus.weights import draw_weights
from diffoseg.diffusion.process import add_noise, one_hot
from diffoseg.losses.diffusion import cross_entropy, kl_loss
from diffoseg.networks.base import MultiRaterNetwork, Targets
from diffoseg.networks.layers import over_space
from diffoseg.transforms.resampling import pad_to
from diffoseg.utils.rng import uniform

# Wherever Stage II can change the panel's masks, this share of images keeps teaching them.
_PANEL_SHARE = 0.25
_UNKNOWN_REFERENCE_SHARE = 0.2
_IMAGES_PER_GIVEN = 2
_PRESENCE_WEIGHT = 0.5


def draw_targets(
    raters: Tensor,
    spec: ModelSpec,
    stage: int,
    generator: torch.Generator,
    *,
    heard: Tensor | None = None,
) -> Targets:
    """Stage I draws from the consensus. Stage II takes one rater's own mask for each image.

    Args:
        heard: (B, M), the raters to draw from when another's mask is given.
    """
    consensus, frozen = spec.config.consensus, spec.config.train.freeze_stage1
    draws = consensus.draws
    if stage == 2 and frozen:
        draws = min(draws, spec.config.train.noisy_draws)
    teach_panel = heard is not None or not frozen
    heard = present_raters(raters) if heard is None else heard
    prompt = None
    if stage == 2:
        prompt = draw_weights(heard, law="single", generator=generator)
        if teach_panel:
            prompt = prompt * (uniform((len(prompt), 1), generator, prompt.device) >= _PANEL_SHARE)
        heard = torch.where(prompt.any(1, keepdim=True), prompt > 0, heard)
    weights = draw_weights(
        heard.repeat_interleave(draws, 0),
        law=consensus.law,
        alpha=consensus.alpha,
        generator=generator,
    )
    mixed = mix_masks(raters, weights, spec.num_classes)
    x_0 = draw_mask(mixed, generator=generator, hardening=consensus.hardening)
    # Whether a rater marks a lesion is learnt apart from its shape, so a miss casts no vote.
    marked = raters.flatten(2).amax(2) > 0
    chosen = torch.stack([heard, heard & (marked | ~marked.any(1, keepdim=True))], 1)
    shares = chosen / chosen.sum(2, keepdim=True).clamp_min(1)
    means = mix_masks(raters, shares.flatten(0, 1), spec.num_classes)
    missed = (shares[:, 0] * ~marked).sum(1)
    return Targets(x_0.unflatten(0, (len(raters), draws)), means[0::2], means[1::2], missed, prompt)


class Objective(nn.Module):
    """The loss as a module's forward, which is what DistributedDataParallel wraps."""

    def __init__(self, network: MultiRaterNetwork, spec: ModelSpec, *, bfloat16: bool) -> None:
        super().__init__()
        self.network, self._spec, self._bfloat16 = network, spec, bfloat16
        self._stage = 1 if network.prompt_block is None else 2

    def forward(
        self, inputs: Tensor, raters: Tensor, negatives: int, generator: torch.Generator
    ) -> Tensor:
        """Encode each image once, and learn from several targets of it."""
        real = len(inputs) - negatives
        targets = draw_targets(raters[:real], self._spec, self._stage, generator)
        with self._precision(inputs):
            features = self.network.encode(inputs)
            loss = self._loss(features[:real], targets, generator)
            if negatives:
                marked = (raters.flatten(1).amax(1) > 0).float()
                spotted = self.network.spot(features, inputs)
                missed = functional.binary_cross_entropy_with_logits(spotted, marked)
                loss = loss + _PRESENCE_WEIGHT * missed
        if self._stage == 2 and derived(self._spec.config.prompts.given):
            again = -(-real // _IMAGES_PER_GIVEN)
            given = self._loss_given_one(features[:again], raters[:again], generator)
            loss = torch.lerp(loss, given, again / (real + again))
        return loss

    def _precision(self, like: Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self._bfloat16)

    def _loss_given_one(
        self, features: Tensor, raters: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Learn the other raters' masks from one rater's. A case with no other is not told it."""
        present = present_raters(raters)
        reference_rater = draw_weights(present, law="single", generator=generator)
        several = present.sum(1, keepdim=True) > 1
        others = present & ~(several & (reference_rater > 0))
        targets = draw_targets(raters, self._spec, 2, generator, heard=others)
        mask = (raters * over_space(reference_rater > 0, raters)).sum(1)
        known = (
            uniform((len(reference_rater), 1), generator, reference_rater.device)
            >= _UNKNOWN_REFERENCE_SHARE
        )
        with self._precision(features):
            condition_on_mask = self.network.condition_on_mask(
                features, mask, reference_rater * known, targets.prompt
            )
            plain = pad_to(features, condition_on_mask.shape[1:])
            told = torch.where(over_space(several, features), condition_on_mask, plain)
            return self._loss(told, targets, generator)

    def _loss(self, features: Tensor, targets: Targets, generator: torch.Generator) -> Tensor:
        config, num_classes = self._spec.config, self._spec.num_classes
        count = min(config.train.noisy_draws, targets.x_0.shape[1])
        training_output = self.network.training_output(features, targets, count)
        if training_output.denoise is None:
            return torch.as_tensor(training_output.own_loss)
        x_0 = targets.x_0[:, :count].flatten(0, 1)
        # One level from each equal part of the range: the same expected loss, with less variance.
        uniforms = uniform((2, len(x_0)), generator, x_0.device)
        uniforms = (uniforms[0].argsort() + uniforms[1]) / len(x_0)
        a, b = self._spec.schedule.training_levels(uniforms.clamp_max(1 - 1e-6))
        x_a = add_noise(x_0, alpha_bar=a, num_classes=num_classes, generator=generator)
        logits = training_output.denoise(x_a, a)
        if config.diffusion.loss == "kl":
            denoising = kl_loss(logits, x_0, x_a, a=a, b=b)
        else:
            denoising = cross_entropy(logits, one_hot(x_0, num_classes))
        loss = (training_output.weight * denoising).mean() + training_output.own_loss
        if training_output.miss_logit is None:
            return loss
        misses = functional.binary_cross_entropy_with_logits(
            training_output.miss_logit, targets.missed
        )
        return loss + config.train.miss_weight * misses
