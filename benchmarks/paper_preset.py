"""Whether the paper's network learns: both stages on 32 x 32 phantoms with synthetic raters.

    python benchmarks/paper_preset.py OUT [--minutes 40] [--steps 50] [--cases 30]

A finished run in OUT is scored without training again. `evaluate` would draw 96 chains a case,
which is slow for this network, so this draws 16 for the panel and 3 for each prompt.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import diffoseg
from diffoseg import metrics
from diffoseg.data import MultiRaterDataset, write_phantoms
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap


def estimates(values: torch.Tensor) -> list[str]:
    """(cases, columns) -> each column's mean with its interval."""
    table = values.numpy()
    bootstrap = Bootstrap([str(n) for n in range(len(table))], table, np.ones_like(table))
    return [shown(bootstrap.estimate(column)) for column in range(table.shape[1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cases", type=int, default=30)
    arguments = parser.parse_args()
    data, run = arguments.out / "data", arguments.out / "run"
    write_phantoms(data, cases=300, shape=(32, 32), force=True)
    model = diffoseg.train(data, run, preset="paper", minutes=arguments.minutes, resume=True)

    items = list(MultiRaterDataset(data, split="test"))[: arguments.cases]
    images, raters = (torch.stack([i[k].as_tensor() for i in items]) for k in ("image", "raters"))
    samples = model.sample(images, 16, steps=arguments.steps)
    majority = raters.float().mean(1, keepdim=True) >= 0.5
    ours, theirs = estimates(torch.stack([metrics.ged(m, raters) for m in (samples, majority)], 1))
    print(f"GED: {ours}. The raters' majority: {theirs}.", flush=True)

    marked = raters.flatten(2).any(2).all(1)
    print(f"Dice on the {int(marked.sum())} cases that every rater marked:")
    print("| Prompt |", " | ".join(model.raters), "|")
    for name in model.raters:
        own = model.sample(images[marked], 3, rater=name, steps=arguments.steps)
        dice = metrics.dice_matrix(own, raters[marked]).mean(1)
        print(f"| {name} |", " | ".join(estimates(dice)), "|", flush=True)


if __name__ == "__main__":
    main()
