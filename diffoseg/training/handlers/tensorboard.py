"""A run's curve for TensorBoard, if that is installed: `tensorboard --logdir RUN`."""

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
    with SummaryWriter(str(run / folder_of(stage)), purge_step=iteration) as writer:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, iteration)
