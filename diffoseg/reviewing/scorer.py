"""The learned scorer: a sub-score for each kind of error, whose sum is the score.

It learns from pairs of outlines of one image, by ER2Score's method (Liu et al., arXiv 2411.17301).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.margins import margin_loss
from diffoseg.reviewing.reference import FEATURES, Reference
from diffoseg.reviewing.spoiling import ERRORS, WAYS, Spoiler
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import global_seed

# Sub-scores and the true amounts, each (outlines, 1 + spoilt copies, errors) -> a loss.
Loss = Callable[[Tensor, Tensor], Tensor]

_AMOUNTS = (0.6, 2.0)
# Of the terms of the loss. A real outline is one in eight, so it counts more in the second.
_MARGINS, _ANY_ERROR, _REAL = 0.1, 0.3, 4
_HIDDEN, _STEPS, _BATCH = 48, 600, 48
_RATE, _DECAY = 5e-3, 0.1


@dataclass(frozen=True)
class Examples:
    """One real outline, which comes first, and spoilt copies of it.

    Attributes:
        amounts: (copies, errors), by how much each was spoilt in each way.
    """

    features: np.ndarray
    amounts: np.ndarray

    @classmethod
    def of(cls, reference: Reference, mask: np.ndarray, random: np.random.Generator) -> Self:
        """With a copy for each kind of error, and one with two."""
        spoiler, ways = Spoiler(mask, reference.steps, random), list(WAYS.values())
        masks, amounts = [mask], np.zeros((len(ways) + 2, len(ways)), np.float32)
        for row, kind in enumerate([*range(len(ways)), None], start=1):
            source = masks[earlier := 0 if kind is not None else random.integers(1, row)]
            if kind is None:
                # Not its own kind again, nor the margin that would undo it.
                done = {0, 1} if earlier <= 2 else {earlier - 1}
                kind = random.choice([each for each in range(len(ways)) if each not in done])
                spoiler, amounts[row] = Spoiler(source, reference.steps, random), amounts[earlier]
            spoilt = ways[kind](spoiler, amount := np.exp(random.uniform(*np.log(_AMOUNTS))))
            # A mask may be too small to spoil in some way.
            is_spoilt = spoilt.any() and (spoilt != source).any()
            masks.append(spoilt if is_spoilt else source)
            amounts[row, kind] += amount * is_spoilt
        return cls(np.stack([reference.features(each) for each in masks]), amounts)


def anchored_margin_loss(scores: Tensor, amounts: Tensor) -> Tensor:
    """Margins compare the outlines of one image, but a flag compares images, and needs a scale.

    So a score is also fitted as -log of the chance that there is no such error. Those of
    independent errors add up, as sub-scores do.
    """

    def likelihood(score: Tensor, amount: Tensor) -> Tensor:
        return torch.where(amount > 0, -torch.log(1e-6 - torch.expm1(-score)), score)

    total = amounts.sum(2)
    any_error = likelihood(scores.sum(2), total) * torch.where(total > 0, 1, _REAL)
    anchor = likelihood(scores, amounts).mean() + _ANY_ERROR * any_error.mean()
    return _MARGINS * margin_loss(scores, amounts) + anchor


class Scorer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(inputs), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(inputs), requires_grad=False)
        self.layers = nn.Sequential(
            *(nn.Linear(inputs, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU()),
            nn.Linear(_HIDDEN, len(ERRORS)),
        )

    def forward(self, features: Tensor) -> Tensor:
        logits = self.layers(((features - self.centre) / self.scale).clamp(-6, 6))
        return functional.softplus(logits - 2)

    @torch.no_grad()
    def scores(self, features: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(features)).numpy()

    @classmethod
    def fitted(cls, examples: Sequence[Examples], seed: int, loss: Loss) -> Self:
        features = torch.from_numpy(np.stack([each.features for each in examples]))
        amounts = torch.from_numpy(np.stack([each.amounts for each in examples]))
        with global_seed(seed, "reviewer", device=torch.device("cpu")), torch.enable_grad():
            scorer = cls(features.shape[2])
            scorer.centre.copy_(features.mean((0, 1)))
            scorer.scale.copy_(features.std((0, 1)).clamp_min(0.05))
            optimiser = torch.optim.AdamW(scorer.layers.parameters(), weight_decay=_DECAY)
            rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=_STEPS)
            for rows in torch.randint(len(features), (_STEPS, _BATCH)):
                optimiser.zero_grad()
                loss(scorer(features[rows]), amounts[rows]).backward()
                optimiser.step()
                rates.step()
        return scorer

    def packed(self) -> bytes:
        """Its numbers as little-endian 16-bit floats."""
        return (
            nn.utils.parameters_to_vector(self.parameters())
            .detach()
            .numpy()
            .astype("<f2")
            .tobytes()
        )

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        with torch.random.fork_rng(devices=[]):
            scorer = cls(FEATURES)
        if len(packed) != len(scorer.packed()):
            raise DiffosegError("the model's reviewer is damaged.", "Calibrate the model again.")
        values = torch.from_numpy(np.frombuffer(packed, "<f2").astype(np.float32))
        nn.utils.vector_to_parameters(values, scorer.parameters())
        return scorer
