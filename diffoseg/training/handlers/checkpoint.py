"""Checkpoints: at intervals, at the end of a stage, and on Ctrl-C or SIGTERM."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ignite.engine import Events

from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.console import log


class CheckpointHandler:
    def attach(self, engine: MultiRaterTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        engine.add_event_handler(Events.COMPLETED, self._end)

    def _start(self, engine: MultiRaterTrainer) -> None:
        self._saved = time.monotonic()
        self._deferral = engine.cleanup.enter_context(ExitStack())
        engine.signals = self._deferral.enter_context(deferred_signals())

    def _after_iteration(self, engine: MultiRaterTrainer) -> None:
        if engine.stop_signal:
            self._stop(engine, engine.stop_signal)
        due = time.monotonic() - self._saved >= engine.config.train.checkpoint_seconds
        if engine.context.is_main and due:
            self._save(engine)

    def _end(self, engine: MultiRaterTrainer) -> None:
        if engine.context.is_main:
            # With this checkpoint, a kill before the next stage's first one loses nothing.
            self._save(engine)
        self._deferral.close()
        if late := engine.context.largest([max(engine.signals, default=0)])[0]:
            self._stop(engine, int(late))

    def _stop(self, engine: MultiRaterTrainer, number: int) -> None:
        if engine.context.on_main(partial(self._save, engine)):
            log.info("Stopped and saved. Run the same command with --resume to continue.")
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)

    def _save(self, engine: MultiRaterTrainer) -> bool:
        self._saved, run = time.monotonic(), engine.run_state
        return run.workspace.save(
            {
                "plan": run.plan.model_dump_json(),
                "trainer": engine.snapshot(),
                "curve": run.curve,
                "spent": self._saved - run.started,
            }
        )


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the caller can stop between iterations.

    A second signal acts at once.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()
