"""Train the shipped model.

    python scripts/train_lidc.py DATA RUN

DATA holds LIDC-IDRI-slices/ and lidc-nodules.csv. The same command resumes an interrupted run.
"""

import csv
from pathlib import Path

import click
from torch.utils.data import Subset

import diffoseg
from diffoseg.data import MultiRaterDataset

ITERATIONS = 35_000
SETTINGS = {
    "network.width": 16,
    # Nearly 10,000 slices are not scarce, but a run of this length would learn them by heart.
    "augment.rotation": 180,
    "augment.zoom": 0.2,
    "augment.warped_share": 0.5,
    "augment.contrast": 0.1,
    "train.stage2_share": 0.07,
}
# Large ground glass is 4% of the slices. Texture runs from 1 to 5, which is solid.
MOST_TEXTURE, LEAST_PIXELS, REPEATS = 3, 200, 4


def with_ground_glass_repeated(data: Path) -> Subset:
    with (data / "lidc-nodules.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if float(row["texture"]) <= MOST_TEXTURE]
    faint = {f"{row['patient']}_{row['nodule']}" for row in rows}
    slices = MultiRaterDataset(data / "LIDC-IDRI-slices", "train", labels=[0, 1])
    large = [
        index
        for index, item in enumerate(slices.data)
        if item["case"].id.rpartition("_")[0] in faint
        and slices[index]["raters"].flatten(1).sum(1).max() > LEAST_PIXELS
    ]
    return Subset(slices, [*range(len(slices)), *large * (REPEATS - 1)])


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("run", type=click.Path(path_type=Path))
def main(data: Path, run: Path) -> None:
    slices = with_ground_glass_repeated(data)
    diffoseg.train(slices, run, iterations=ITERATIONS, overrides=SETTINGS, resume=run.exists())


if __name__ == "__main__":
    main()
