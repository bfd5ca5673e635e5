"""Real panels: raters who read different cases, and readings that lack some structures."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from diffoseg.consensus import draw_mask
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.noise import NoiseSource, SamplingNoise
from diffoseg.io.regions import MOST_COMBINED
from diffoseg.networks.base import MultiRaterNetwork, PredictsVote
from diffoseg.training.balance import balanced
from diffoseg.utils.boxes import whole_box

# Or a rater with a case or two would make the model learn those by heart.
MOST_WEIGHT = 20
_MOST_REPEATS = 4
_VOTERS = 8


class Readings:
    """Draws cases, and some of each one's raters, so that every rater teaches equally often.

    A reading weighs 1 / its rater's count of readings. Methods weigh the raters that they are shown
    alike, so the weights are met by showing those who weigh more than a random level.

    Args:
        present: (cases, M), who read what.
        undrawn: (cases, M), the structures that each reading lacks, as bits.
        repeats: (cases,), how often the user's dataset holds each.
        groups: Each case's, if they are to be drawn equally often. That goes before the raters.
    """

    def __init__(
        self,
        present: np.ndarray,
        undrawn: np.ndarray,
        repeats: Sequence[int],
        groups: Sequence[str] = (),
    ) -> None:
        self._undrawn = undrawn
        self._by_nobody = np.bitwise_and.reduce(undrawn, 1, where=present)
        known = ~self._by_nobody[:, None] >> np.arange(MOST_COMBINED) & 1
        # Most patches would otherwise teach nothing about a structure that few cases have.
        rarity = (known / np.maximum(known.mean(0), 1 / _MOST_REPEATS)).max(1)
        often = rarity * repeats
        often = balanced(often, groups) if groups else often
        counts = often @ present
        self._weights = present / np.maximum(counts, counts.max() / MOST_WEIGHT)
        shares = often * self._weights.sum(1)
        shares = balanced(shares, groups) if groups else shares
        self._shares = None if np.ptp(shares) == 0 else shares / shares.sum()

    def unknown(self, cases: list[int], *, by_name: bool) -> Tensor:
        """(B, M) bits to impute. Another rater's outline serves the panel, but not a prompt."""
        bits = self._undrawn[cases]
        return torch.from_numpy(bits if by_name else bits & self._by_nobody[cases, None])

    def cases(self, count: int, rng: np.random.Generator) -> list[int]:
        return rng.choice(len(self._weights), count, p=self._shares).tolist()

    def shown(self, cases: list[int], rng: np.random.Generator) -> np.ndarray:
        """(B, M) booleans. The level lies below the weight of a rater who is drawn by weight."""
        weights = self._weights[cases]
        drawn = (weights / rng.exponential(size=weights.shape)).argmax(1, keepdims=True)
        return weights > rng.random(drawn.shape) * np.take_along_axis(weights, drawn, 1)


@torch.no_grad()
def imputed(
    raters: Tensor, undrawn: Tensor, labels: Tensor, vote: Tensor, generator: Generator
) -> Tensor:
    """One rater's (B, *S) classes, with the structures that they did not draw taken from `vote`.

    This is stochastic EM: the draw is the network's own, so on average it teaches nothing.

    Args:
        undrawn: (B,), those structures as bits.
        labels: (K,), each class's structures as bits.
        vote: (B, K, *S) probabilities.
    """
    agree = (labels[:, None] ^ labels) & ~undrawn.view(-1, 1, 1) == 0
    rows = torch.arange(len(raters), device=raters.device).view(-1, *[1] * (raters.ndim - 1))
    allowed = agree[rows, raters.long()].movedim(-1, 1)
    drawn = draw_mask(vote.float().clamp_min(1e-12) * allowed, generator=generator)
    return torch.where(raters < 0, raters, drawn.to(raters.dtype))


@torch.no_grad()
def vote_of(
    network: MultiRaterNetwork,
    features: Tensor,
    prompt: Tensor | None,
    scheduler: CategoricalScheduler,
) -> Tensor:
    """(B, K, *S): each pixel's probabilities, from a few samples if the method has no vote."""
    if isinstance(network, PredictsVote):
        return network.pixel_probabilities(features, prompt)
    quantiles = (torch.arange(_VOTERS, device=features.device)[None] + 0.5) / _VOTERS
    source = NoiseSource(0, range(_VOTERS), whole_box(features.shape[2:]))
    noisiest = scheduler.sampling_alpha_bars(1)[:1]
    noise = SamplingNoise(quantiles, [source], True, True, scheduler, noisiest)
    prompts = [None] * len(features) if prompt is None else prompt.split(1)
    each = zip(features.split(1), prompts, strict=True)
    return torch.stack([network.sample(*own, noise).mean(0) for own in each])
