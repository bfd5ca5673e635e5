"""The paper's network on the middle 64 x 64 pixels of its own LIDC slices, beside `fast`.

    python benchmarks/paper_preset.py DATA OUT [--minutes 120] [--steps 10] [--cases 40]

DATA holds LIDC-IDRI-slices/ and lidc-paper-slices.csv. Both stages train on the first of four folds
by patient. `evaluate` would draw 96 chains a case, which is slow for this network, so this draws 16
for the panel and 2 for each rank, on evenly spaced test slices. Finished runs in OUT are kept.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import diffoseg
from diffoseg import metrics
from diffoseg.data import MultiRaterDataset
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap

FOLD = {"data.fold": 0, "data.folds": 4}
# The paper's rate is for 210,000 iterations.
SHORT_RUN = {"train.learning_rate": 3e-4, "train.warmup_iterations": 50, "train.stage2_share": 0.3}


def write_crops(data: Path, out: Path) -> None:
    with (data / "lidc-paper-slices.csv").open() as file:
        for row in csv.DictReader(file):
            nodule = Path(row["patient"], row["nodule"])
            for path in (data / "LIDC-IDRI-slices" / nodule).glob(f"*/slice-{row['slice']}.png"):
                (folder := out / nodule / path.parent.name).mkdir(parents=True, exist_ok=True)
                Image.open(path).crop((32, 32, 96, 96)).save(folder / path.name)


def scores(model: diffoseg.Model, images: torch.Tensor, raters: torch.Tensor, steps: int | None):
    samples = model.sample(images, 16, steps=steps)
    ranks = [
        metrics.dice_matrix(model.sample(images, 2, rater=name, steps=steps), raters)[:, :, m]
        for m, name in enumerate(model.raters)
    ]
    ged = metrics.ged(samples, raters, convention="diffoseg")
    return ged, metrics.soft_dice(samples, raters), torch.cat(ranks, 1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument("--fast-minutes", type=float, default=1)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--cases", type=int, default=40)
    arguments = parser.parse_args()
    write_crops(arguments.data, crops := arguments.out / "crops")
    test = MultiRaterDataset(crops, "test", overrides=FOLD)
    items = [test[n] for n in np.linspace(0, len(test) - 1, arguments.cases).astype(int).tolist()]
    images, raters = (torch.stack([i[k].as_tensor() for i in items]) for k in ("image", "raters"))
    runs = {
        "fast": (arguments.fast_minutes, FOLD, None),
        "paper": (arguments.minutes, FOLD | SHORT_RUN, arguments.steps),
    }
    print("| Preset | Minutes | GED | Soft Dice | Rank Dice of a sample |\n|---|---|---|---|---|")
    for preset, (minutes, settings, steps) in runs.items():
        options = {"preset": preset, "minutes": minutes, "overrides": settings, "resume": True}
        model = diffoseg.train(crops, arguments.out / preset, **options)
        table = torch.stack(scores(model, images, raters, steps), 1).numpy()
        bootstrap = Bootstrap([item["patient"] for item in items], table, np.ones_like(table))
        cells = (shown(bootstrap.estimate(column)) for column in range(3))
        print(f"| `{preset}` | {minutes:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
