"""How often the sampler draws a disputed region, when the denoiser is exact.

python benchmarks/sampler_bias.py
"""

import math
from itertools import pairwise

import torch

from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.process import posterior
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.utils.rng import seeded

DRAWS = 200_000


def share_marked(x_a_ones: torch.Tensor, size: int, truth: float, a: float) -> torch.Tensor:
    """p(the region is marked | its count of noisy ones), by Bayes' rule."""
    odds = math.log(truth / (1 - truth)) + (2 * x_a_ones - size) * math.log((1 + a) / (1 - a))
    return odds.sigmoid()


def frequency(size: int, truth: float, steps: int, draws: int = DRAWS) -> float:
    """The sampler's chain on counts. The region's pixels are alike, so the count is the state."""
    generator = seeded(size, truth, steps)

    def binomial(count: torch.Tensor, chance: torch.Tensor) -> torch.Tensor:
        return torch.binomial(count, chance.double().clamp(0, 1), generator=generator)

    levels = CategoricalScheduler(
        schedule="geometric", lowest_level=lowest_level(size)
    ).sampling_alpha_bars(steps)
    ones = binomial(torch.full((draws,), float(size)).double(), torch.full((draws,), 0.5))
    for a, b in pairwise(levels):
        # The posterior is linear in p_0, so those of an empty and of a marked region are enough.
        ends = posterior(torch.eye(2).expand(2, -1, -1), torch.eye(2)[..., None], a=a, b=b)[:, 1]
        step = ends[0] + share_marked(ones, size, truth, a)[:, None] * (ends[1] - ends[0])
        ones = binomial(size - ones, step[:, 0]) + binomial(ones, step[:, 1])
    return float((share_marked(ones, size, truth, levels[-1]) > 0.5).float().mean())


def main() -> None:
    truths = (0.1, 0.25, 0.5)
    print("| Pixels | Steps |", " | ".join(f"True share {t:.0%}" for t in truths), "|")
    print("|---" * (2 + len(truths)) + "|")
    for size in (10, 1_000, 100_000):
        for steps in (default_steps(lowest_level(size)), 32, 128):
            cells = " | ".join(f"{frequency(size, truth, steps):.1%}" for truth in truths)
            print(f"| {size:,} | {steps} | {cells} |")


if __name__ == "__main__":
    main()
