"""What happens at each of the trainer's reports: validation, and a point on the curve."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import cast

import torch
from monai.utils import optional_import
from torch import Tensor

from diffoseg.bundle import pipeline
from diffoseg.bundle.writing import CURVE
from diffoseg.consensus import present_raters
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.metrics import ged
from diffoseg.training.run import TrainingRun
from diffoseg.training.trainer import Trainer, TrainerEvents
from diffoseg.transforms import AddPositiond
from diffoseg.utils.console import counted, log
from diffoseg.utils.files import write_text
from diffoseg.utils.settings import checked_arguments

SummaryWriter, _has_tensorboard = optional_import("torch.utils.tensorboard", name="SummaryWriter")

# Keys of `engine.state.metrics`.
GED, CASES = "validation_ged", "validation_cases"

_COLUMNS = ("stage", "iteration", "seconds", "loss", GED, CASES)
_MOST_STEPS = 12
_FEW, _PATIENCE_FOR_FEW = 4, 4
_SHARE_OF_TIME, _LEAST_SECONDS = 0.03, 1


class GEDValidationHandler:
    """At each report, scores the moving average of the weights.

    It scores the same cases throughout a command: as many as fitted in the first report's time.
    A 2-D model is scored on one marked slice of each volume.

    Args:
        inferer: Says how to sample. It gets the run's scheduler, and what else it leaves unsaid.

    Example:
        `train` has one already. A bundle's train.json lists it:

        >>> from monai.bundle import ConfigParser
        >>> config = ConfigParser.load_config_file("diffoseg-demo/run/configs/train.json")
        >>> config["train"]["handlers"][0]
        {'_target_': 'diffoseg.training.GEDValidationHandler', 'inferer': '@train#inferer'}
    """

    @checked_arguments
    def __init__(self, inferer: CategoricalDiffusionInferer | None = None) -> None:
        self.inferer = inferer

    def attach(self, engine: Trainer) -> None:
        engine.add_event_handler(TrainerEvents.REPORT, self._validate)

    def _validate(self, engine: Trainer) -> None:
        run = cast(TrainingRun, engine.training_run)
        own = pipeline.inferer(run.record.spec).build()
        asked = self.inferer or own.replace(steps=None)
        inferer = asked.replace(
            scheduler=own.scheduler,
            steps=asked.steps or min(own.steps, _MOST_STEPS),
            patch_size=asked.patch_size or own.patch_size,
            centred=own.centred if asked.centred is None else asked.centred,
        )
        network, count = engine.average.network, engine.state.metrics.get(CASES)
        allowed = max(_SHARE_OF_TIME * engine.budget.elapsed, _LEAST_SECONDS)
        started, scores = time.monotonic(), []
        for name, inputs, raters in islice(_cases(run), count):
            key = name if inferer.seed is None else (inferer.seed, name)
            samples = inferer(inputs[None], network, keys=[key])
            scores.append(float(ged(samples, raters[None], run.record.spec.num_classes)))
            patience = _PATIENCE_FOR_FEW if len(scores) < _FEW else 1
            if count is None and time.monotonic() - started > patience * allowed:
                break
        if scores:
            mean = sum(scores) / len(scores)
            engine.state.metrics |= {GED: mean, CASES: len(scores)}
            engine.validation = f"validation GED {mean:.3f} on {counted(len(scores), 'case')}"


def _cases(run: TrainingRun) -> Iterator[tuple[str, Tensor, Tensor]]:
    cache, settings = run.validation, run.record.config.input
    position = AddPositiond("image", settings.position, settings.spatial_dims)
    for index, name in enumerate(cache.ids):
        image, raters = map(torch.from_numpy, cache.arrays(index))
        raters = raters[torch.tensor(cache.undrawn[index]) == 0]
        if not present_raters(raters[None]).any():
            continue
        if image.ndim - 1 > settings.spatial_dims:
            points = cache.points[index]
            plane = points[len(points) // 2, 0] if len(points) else image.shape[1] // 2
            image, raters = image[:, plane], raters[:, plane]
        yield name, position.apply(image, {}), raters


class CurveHandler:
    """At each report, adds a row to curve.csv, and a point for TensorBoard if that is installed.

    List it after `GEDValidationHandler`, whose GED it writes.

    Example:
        >>> from pathlib import Path
        >>> Path("diffoseg-demo/run/curve.csv").read_text().split()[0]
        'stage,iteration,seconds,loss,validation_ged,validation_cases'
    """

    def attach(self, engine: Trainer) -> None:
        engine.add_event_handler(TrainerEvents.REPORT, self._add_point)

    def _add_point(self, engine: Trainer) -> None:
        stage, budget, metrics = engine.stage, engine.budget, engine.state.metrics
        output, ged = engine.training_run.folder.output, metrics.get(GED)
        # A stage's first point replaces an earlier run's, of this stage and the next.
        is_first = all(int(row[0]) != stage for row in engine.curve)
        events = [f"tensorboard/stage{number}" for number in (stage, stage + 1)]
        point = [stage, budget.done, round(budget.elapsed, 1), float(f"{engine.loss:.4g}")]
        engine.curve.append([*point, "" if ged is None else round(ged, 4), metrics.get(CASES, 0)])
        try:
            with output.writing(*events * is_first) as folder:
                if output.may_write(CURVE):
                    rows = (",".join(map(str, row)) + "\n" for row in [_COLUMNS, *engine.curve])
                    write_text(folder / CURVE, "".join(rows))
                else:
                    log.warning("%s has been changed, so it is not updated.", output.folder / CURVE)
                if _has_tensorboard:
                    _add_event(folder / events[0], budget.done, {"loss": engine.loss, GED: ged})
        except OSError as error:  # The curve is not worth stopping a run for.
            reason = error.strerror or error
            log.warning("%s could not be written (%s).", output.folder / CURVE, reason)


def _add_event(folder: Path, iteration: int, values: Mapping[str, float | None]) -> None:
    # The purge hides the points that a killed run wrote after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=iteration) as writer:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, iteration)
    # Files are read in the order of their names, and within a second PyTorch's put 10 before 9.
    (written,) = folder.iterdir()
    written.rename(folder / f"events.out.tfevents.{time.time_ns()}")
