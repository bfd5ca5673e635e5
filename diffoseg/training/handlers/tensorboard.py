"""A run's curve for TensorBoard, if that is installed: `tensorboard --logdir RUN`."""

import time
from collections.abc import Mapping
from pathlib import Path

from monai.utils import optional_import

SummaryWriter, _installed = optional_import("torch.utils.tensorboard", name="SummaryWriter")


def folder_of(stage: int) -> str:
    return f"tensorboard/stage{stage}"


def add_point(run: Path, stage: int, iteration: int, values: Mapping[str, float | None]) -> None:
    if not _installed:
        return
    # The purge hides the points that a killed run wrote after its last checkpoint.
    folder, now = run / folder_of(stage), f".{time.time_ns()}"
    with SummaryWriter(str(folder), purge_step=iteration, filename_suffix=now) as writer:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, iteration)
    # Files are read in the order of their names, and within a second PyTorch's put 10 before 9.
    for written in folder.glob(f"*{now}"):
        written.rename(folder / f"events.out.tfevents{now}")
