"""The targets and the loss of one batch, in either stage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffoseg.consensus.target import draw_mask, mix_masks, present_raters
from diffoseg.consensus.weights import draw_weights
from diffoseg.diffusion.losses import cross_entropy, kl_loss
from diffoseg.diffusion.process import add_noise, one_hot
from diffoseg.draws import uniform
from diffoseg.inference.description import Description
from diffoseg.networks.base import DiffusionNetwork

# When Stage II may change Stage I's weights, this share of images keeps teaching the panel.
_PANEL_SHARE = 0.25


@dataclass(frozen=True)
class Targets:
    """Masks (B, T, *S), the vote of the non-empty masks behind them, and whose they are."""

    x_0: Tensor
    vote: Tensor
    prompt: Tensor | None


def draw_targets(
    raters: Tensor, description: Description, stage: int, generator: torch.Generator
) -> Targets:
    """Stage I draws from the consensus. Stage II takes one rater's own mask for each image."""
    consensus, frozen = description.config.consensus, description.config.train.freeze_stage1
    draws = consensus.draws
    if stage == 2 and frozen:
        draws = min(draws, description.config.train.noisy_draws)
    heard = present_raters(raters)
    prompt = None
    if stage == 2:
        prompt = draw_weights(heard, law="single", generator=generator)
        if not frozen:
            prompt = prompt * (uniform((len(prompt), 1), generator, prompt.device) >= _PANEL_SHARE)
        heard = torch.where(prompt.any(1, keepdim=True), prompt > 0, heard)
    weights = draw_weights(
        heard.repeat_interleave(draws, 0),
        law=consensus.law,
        alpha=consensus.alpha,
        generator=generator,
    )
    x_0 = draw_mask(mix_masks(raters, weights, description.num_classes), generator=generator)
    # Whether a rater marks a lesion is learnt apart from its shape, so a miss casts no vote.
    marked = raters.flatten(2).amax(2) > 0
    voters = heard & (marked | ~marked.any(1, keepdim=True))
    vote_weights = voters / voters.sum(1, keepdim=True).clamp_min(1)
    vote = mix_masks(raters, vote_weights, description.num_classes)
    return Targets(x_0.unflatten(0, (len(raters), draws)), vote, prompt)


def batch_loss(
    network: DiffusionNetwork,
    inputs: Tensor,
    targets: Targets,
    description: Description,
    generator: torch.Generator,
) -> Tensor:
    """Encode each image once, and denoise several noisy targets of it."""
    config, num_classes = description.config, description.num_classes
    count = min(config.train.noisy_draws, targets.x_0.shape[1])
    x_0 = targets.x_0[:, :count].flatten(0, 1)
    # One level from each equal part of the range: the same expected loss, with less variance.
    lots = torch.arange(len(x_0), device=x_0.device) + uniform((len(x_0),), generator, x_0.device)
    a, b = description.schedule.training_levels((lots / len(x_0)).clamp_max(1 - 1e-6))
    x_a = add_noise(x_0, alpha_bar=a, num_classes=num_classes, generator=generator)
    features = network.encode(inputs)
    lesson = network.lesson(features, targets.prompt, targets.x_0, targets.vote, count)
    logits = lesson.denoise(x_a, a)
    if config.diffusion.loss == "kl":
        denoising = kl_loss(logits, x_0, x_a, a=a, b=b)
    else:
        denoising = cross_entropy(logits, one_hot(x_0, num_classes))
    return (lesson.weight * denoising).mean() + lesson.own_loss
