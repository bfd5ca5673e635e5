"""The loss and the validation GED over time, as curve.csv and for TensorBoard."""

from pathlib import Path
from typing import Any

from ignite.engine import Events

from diffoseg.bundle.writing import CURVE
from diffoseg.training.handlers import tensorboard
from diffoseg.training.handlers.validation import CASES, GED
from diffoseg.training.trainer import MultiRaterTrainer, TrainerEvents
from diffoseg.utils.files import write_text

_COLUMNS = ("stage", "iteration", "seconds", "loss", GED, CASES)


def read_curve(folder: Path, *, before_stage: int) -> list[list[Any]]:
    """The rows that earlier stages left in this run folder, if any."""
    path = folder / CURVE
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    earlier = tuple(f"{stage}," for stage in range(1, before_stage))
    return [line.split(",") for line in lines if line.startswith(earlier)]


class CurveHandler:
    """Adds a point at each report. List it after `GEDValidationHandler`, whose GED it writes."""

    def attach(self, engine: MultiRaterTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(TrainerEvents.REPORT, self._add_point)

    def _start(self, engine: MultiRaterTrainer) -> None:
        run = engine.run_state
        if engine.context.is_main and not any(int(row[0]) == engine.stage for row in run.curve):
            with run.workspace.output.writing(*map(tensorboard.folder_of, range(engine.stage, 3))):
                pass

    def _add_point(self, engine: MultiRaterTrainer) -> None:
        run, budget, metrics = engine.run_state, engine.budget, engine.state.metrics
        ged = metrics.get(GED)
        point = [engine.stage, budget.done, round(budget.elapsed, 1), float(f"{engine.loss:.4g}")]
        run.curve.append([*point, "" if ged is None else round(ged, 4), metrics.get(CASES, 0)])
        with run.workspace.writing_aside(CURVE) as folder:
            rows = (",".join(map(str, row)) + "\n" for row in [_COLUMNS, *run.curve])
            write_text(folder / CURVE, "".join(rows))
            tensorboard.add_point(
                folder, engine.stage, budget.done, {"loss": engine.loss, GED: ged}
            )
