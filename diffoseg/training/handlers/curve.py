"""What the user sees of a stage: a progress bar, validation lines, a curve and a picture."""

import math
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from diffoseg.training.handlers import tensorboard as board
from diffoseg.training.handlers.validation import Validation
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.console import console, counted, log, shows_progress
from diffoseg.utils.files import write_text

CURVE, PICTURE = "curve.csv", "samples.png"

_COLUMNS = ("stage", "iteration", "seconds", "loss", "validation_ged", "validation_cases")
_REPORTS_PER_STAGE = 8
_SECONDS_BETWEEN_REPORTS = (20, 1800)
_VALIDATION_SHARE = 0.03
_LEAST_VALIDATION_SECONDS = 1


def read_curve(folder: Path, *, before_stage: int) -> list[list[Any]]:
    """The rows that earlier stages left in this run folder, if any."""
    path = folder / CURVE
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    earlier = tuple(f"{stage}," for stage in range(1, before_stage))
    return [line.split(",") for line in lines if line.startswith(earlier)]


class Monitor:
    """Call `update` after each iteration, inside `with monitor.bar`."""

    def __init__(
        self,
        trainer: MultiRaterTrainer,
        validation: Validation,
        folder: Path,
        curve: list[list[Any]],
    ) -> None:
        self._trainer, self._validation = trainer, validation
        self._folder, self._curve = folder, curve
        self._title = f"Stage {'I' * trainer.stage}"
        self._reported = (trainer.budget.progress, trainer.budget.elapsed)
        self._ged: float | None = None
        self.bar = Progress(
            self._title,
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not shows_progress(),
        )
        self._task = self.bar.add_task("", total=1)
        if trainer.context.is_main and not any(int(row[0]) == trainer.stage for row in curve):
            board.clear(folder, from_stage=trainer.stage)

    def update(self) -> None:
        budget = self._trainer.budget
        self.bar.update(self._task, completed=budget.progress, description=self._status())
        soonest, latest = _SECONDS_BETWEEN_REPORTS
        waited = budget.elapsed - self._reported[1]
        due = budget.progress - self._reported[0] >= 1 / _REPORTS_PER_STAGE and waited > soonest
        if (due or waited > latest) and budget.progress < 1 - 0.5 / _REPORTS_PER_STAGE:
            self.report()

    def report(self) -> None:
        trainer, budget = self._trainer, self._trainer.budget
        trainer.check_health()
        allowance = max(_VALIDATION_SHARE * budget.elapsed, _LEAST_VALIDATION_SECONDS)
        self._ged = self._validation.ged(trainer.average.network, allowance)
        ged = "" if self._ged is None else round(self._ged, 4)
        seconds, loss = round(budget.elapsed, 1), float(f"{trainer.loss:.4g}")
        self._curve.append([trainer.stage, budget.done, seconds, loss, ged, self._validation.count])
        try:
            self._write()
        except OSError as error:
            cause = error.strerror or error
            log.warning("%s: the curve or picture could not be written (%s).", self._folder, cause)
        self._reported = (budget.progress, budget.elapsed)
        log.info("%s: %s", self._title, self._status())

    def _write(self) -> None:
        trainer, rows = self._trainer, [_COLUMNS, *self._curve]
        write_text(self._folder / CURVE, "".join(",".join(map(str, r)) + "\n" for r in rows))
        values = {"loss": trainer.loss, "validation_ged": self._ged}
        board.add_point(self._folder, trainer.stage, trainer.budget.done, values)
        self._validation.save_picture(trainer.average.network, self._folder / PICTURE)

    def _status(self) -> str:
        budget, loss = self._trainer.budget, self._trainer.loss
        parts = [f"iteration {budget.done}"]
        if not math.isnan(loss):
            parts.append(f"loss {loss:.3g}")
        if self._ged is not None:
            cases = counted(self._validation.count or 0, "case")
            parts.append(f"validation GED {self._ged:.3f} on {cases}")
        if 0 < (progress := budget.progress) < 1:
            minutes, seconds = divmod(round(budget.elapsed * (1 - progress) / progress), 60)
            parts.append(f"{minutes}:{seconds:02d} left")
        return ", ".join(parts)
