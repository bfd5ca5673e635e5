"""Training a refiner on patches of a few cases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.config.training import TrainSettings
from diffoseg.named_raters.correction import RaterCorrection, Refiner, WorkingGrid, window_of
from diffoseg.training.budget import Budget
from diffoseg.training.optimiser import Optimiser
from diffoseg.transforms.augmentation import AugmentSettings, augment
from diffoseg.utils.rng import seeded

_PATCH = {2: (32, 32), 3: (16, 20, 20)}
_BATCH = {2: 4, 3: 2}
_LEARNING_RATE = 0.02
_WARMUP = 10
_WEIGHT_DECAY = 0.05
_CONTRAST = 0.2


@dataclass(frozen=True)
class Surroundings:
    """What a correction can reach around one outline.

    Attributes:
        inputs: The image's channels, then each class's distances.
        points: (P, axes) pixels that either the outline or the new rater marks.
    """

    inputs: Tensor
    truth: Tensor
    points: Tensor


def surroundings(
    image: Tensor, mask: Tensor, truth: Tensor, correction: RaterCorrection, grid: WorkingGrid
) -> list[Surroundings]:
    """One for each plane that both masks mark. A miss says nothing about an outline."""
    space = mask.shape[-grid.dims :]
    images = image.reshape(len(image), -1, *space).unbind(1)
    outlines = []
    for seen, known, new in zip(
        images, mask.reshape(-1, *space), truth.reshape(-1, *space), strict=True
    ):
        if known.any() and new.any():
            box = window_of(known.numpy() > 0, grid)
            inputs = torch.cat([seen[:, *box], correction.distances(known[box].numpy(), grid)])
            outlines.append(
                Surroundings(inputs, new[box], ((known[box] > 0) | (new[box] > 0)).nonzero())
            )
    return outlines


def train_refiner(
    outlines: Sequence[Surroundings],
    grid: WorkingGrid,
    own: AugmentSettings,
    budget: Budget,
    seed: int,
) -> Refiner:
    generator, channels = seeded(seed, "refiner"), grid.channels
    refiner = _fresh(grid, generator)
    optimiser = Optimiser(refiner, TrainSettings(optimiser="muon", weight_decay=_WEIGHT_DECAY))
    # Not zoom or free rotation, which would blur margins of a pixel.
    settings = AugmentSettings(flips=own.flips, turns=own.turns, contrast=_CONTRAST).without_data()
    random = np.random.default_rng(seed)
    while (progress := budget.progress) < 1:
        patches = [
            _patch(outlines[index], _PATCH[grid.dims], random)
            for index in random.integers(len(outlines), size=_BATCH[grid.dims])
        ]
        inputs, truth = (torch.stack(parts) for parts in zip(*patches, strict=True))
        inputs, truth = augment(
            inputs, truth, settings, image_channels=channels, generator=generator
        )
        with torch.enable_grad():
            logits = refiner(inputs[:, channels:], inputs[:, :channels])
            refiner.zero_grad()
            functional.cross_entropy(logits, truth[:, 0].long()).backward()
        optimiser.step(_LEARNING_RATE * min((budget.done + 1) / _WARMUP, 2 * (1 - progress), 1))
        budget.done += 1
    return refiner.requires_grad_(False)


def _fresh(grid: WorkingGrid, generator: torch.Generator) -> Refiner:
    refiner = Refiner.blank(grid)
    for name, weight in refiner.named_parameters():
        if weight.ndim > 1 and not name.startswith("leave"):
            nn.init.kaiming_uniform_(weight, nonlinearity="linear", generator=generator)
    return refiner


def _patch(
    around: Surroundings, size: Sequence[int], random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Around a marked pixel, repeating the edge where the patch runs past it."""
    centre = around.points[random.integers(len(around.points))].tolist()
    sides = []
    for middle, side, length in zip(centre, size, around.truth.shape, strict=True):
        start = np.clip(middle - random.integers(side), 0, max(length - side, 0))
        sides.append(np.minimum(start + np.arange(side), length - 1))
    box = np.ix_(*sides)
    return around.inputs[:, *box], around.truth[box].unsqueeze(0)
