"""Train the shipped model.

    python scripts/train_lidc.py DATA RUN

DATA holds LIDC-IDRI-slices/ and lidc-nodules.csv.
"""

import csv
import tempfile
from pathlib import Path

import click
from torch.utils.data import Subset

import diffoseg
from diffoseg.bundle.record import RECORD, read_record
from diffoseg.data import MultiRaterDataset
from diffoseg.utils.files import write_json

# Stage I on all slices alike, Stage I again with more ground glass, and Stage II.
ITERATIONS = (23_000, 2_500, 2_000)
SETTINGS = {"network.width": 16, "augment.contrast": 0.05}
GENTLY = {"train.learning_rate": 1.2e-3, "train.decay_share": 1, "train.denoiser_share": 0.3}
AS_USUAL = {"train.learning_rate": 4e-3, "train.decay_share": 0.6, "train.denoiser_share": 0.15}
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


def with_whole_budget(run: Path) -> None:
    """Or `--config lidc` would train only as long as the last part did."""
    record, total = read_record(run), sum(ITERATIONS)
    budget = {"train.iterations": total, "train.stage2_share": round(ITERATIONS[-1] / total, 2)}
    record = record.model_copy(update={"config": record.config.updated(budget | AS_USUAL)})
    write_json(run / RECORD, record.model_dump(mode="json"))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("run", type=click.Path(path_type=Path))
def main(data: Path, run: Path) -> None:
    first, second, third = ITERATIONS
    slices = with_ground_glass_repeated(data)
    with tempfile.TemporaryDirectory() as folder:
        plain, further = Path(folder, "plain"), Path(folder, "further")
        diffoseg.train(slices.dataset, plain, stage=1, iterations=first, overrides=SETTINGS)
        diffoseg.train(slices, further, stage=1, init=plain, iterations=second, overrides=GENTLY)
        diffoseg.train(slices, run, stage=2, init=further, iterations=third, overrides=AS_USUAL)
    with_whole_budget(run)


if __name__ == "__main__":
    main()
