"""A progress bar, and a few reports a stage: the `REPORT` event, and then a line in the log."""

import math

from ignite.engine import Events
from rich.progress import BarColumn, Progress, TextColumn

from diffoseg.training.handlers.validation import CASES, GED
from diffoseg.training.trainer import MultiRaterTrainer, TrainerEvents
from diffoseg.utils.console import console, counted, log, shows_progress

_REPORTS_PER_STAGE = 8
_SECONDS_BETWEEN_REPORTS = (20, 1800)


class ProgressHandler:
    def attach(self, engine: MultiRaterTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)

    def _start(self, engine: MultiRaterTrainer) -> None:
        self._title = f"Stage {'I' * engine.stage}"
        self._reported = (engine.budget.progress, engine.budget.elapsed)
        columns = (self._title, BarColumn(), TextColumn("{task.description}"))
        bar = Progress(*columns, console=console, transient=True, disable=not shows_progress())
        self._task, self._bar = bar.add_task("", total=1), engine.cleanup.enter_context(bar)

    def _after_iteration(self, engine: MultiRaterTrainer) -> None:
        budget = engine.budget
        self._bar.update(self._task, completed=budget.progress, description=_status(engine))
        soonest, latest = _SECONDS_BETWEEN_REPORTS
        waited = budget.elapsed - self._reported[1]
        due = budget.progress - self._reported[0] >= 1 / _REPORTS_PER_STAGE and waited > soonest
        if (due or waited > latest) and budget.progress < 1 - 0.5 / _REPORTS_PER_STAGE:
            self.report(engine)

    def report(self, engine: MultiRaterTrainer) -> None:
        if engine.context.is_main:
            engine.check_health()
            engine.fire_event(TrainerEvents.REPORT)
            self._reported = (engine.budget.progress, engine.budget.elapsed)
            log.info("%s: %s", self._title, _status(engine))


def _status(engine: MultiRaterTrainer) -> str:
    budget, metrics = engine.budget, engine.state.metrics
    parts = [f"iteration {budget.done}"]
    if not math.isnan(engine.loss):
        parts.append(f"loss {engine.loss:.3g}")
    if GED in metrics:
        parts.append(f"validation GED {metrics[GED]:.3f} on {counted(metrics[CASES], 'case')}")
    if 0 < (progress := budget.progress) < 1:
        minutes, seconds = divmod(round(budget.elapsed * (1 - progress) / progress), 60)
        parts.append(f"{minutes}:{seconds:02d} left")
    return ", ".join(parts)
