"""A run's curve for TensorBoard, if that is installed: `tensorboard --logdir RUN`."""

from collections.abc import Mapping
from pathlib import Path

from monai.utils import optional_import

SummaryWriter, _installed = optional_import("torch.utils.tensorboard", name="SummaryWriter")


def _folder(run: Path, stage: int) -> Path:
    return run / "tensorboard" / f"stage{stage}"


def add_point(run: Path, stage: int, iteration: int, values: Mapping[str, float | None]) -> None:
    if not _installed:
        return
    # The purge hides the points that a killed run wrote after its last checkpoint.
    with SummaryWriter(str(_folder(run, stage)), purge_step=iteration) as writer:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, iteration)


def clear(run: Path, *, from_stage: int) -> None:
    """Remove the points of an earlier run in this folder."""
    for stage in range(from_stage, 3):
        for events in _folder(run, stage).glob("events.out.tfevents.*"):
            events.unlink()
