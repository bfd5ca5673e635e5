"""Writing the model after each stage."""

from functools import partial

from ignite.engine import Events

from diffoseg.bundle.writing import PICTURE, write_bundle
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.errors import DiffosegError


class BundleHandler:
    def attach(self, engine: MultiRaterTrainer) -> None:
        engine.add_event_handler(Events.COMPLETED, self._end)

    def _end(self, engine: MultiRaterTrainer) -> None:
        engine.context.on_main(partial(self._write, engine))

    def _write(self, engine: MultiRaterTrainer) -> None:
        run = engine.run_state
        summary = {
            "stage": engine.stage,
            "iterations": engine.budget.done,
            "seconds": round(engine.budget.elapsed, 1),
            "device": engine.context.device.type,
            "processes": engine.context.size,
            "precision": "bfloat16" if engine.bfloat16 else "float32",
            **run.plan.user_parts,
        }
        record = run.plan.record.model_copy(update={"stages": [*run.plan.record.stages, summary]})
        run.plan = run.plan.model_copy(update={"record": record})
        try:
            with run.workspace.output.writing(PICTURE) as folder:
                write_bundle(folder, record, engine.average.network, run.workspace.output)
        except OSError as error:
            raise DiffosegError(
                f"the model could not be written ({error.strerror}). Any earlier one is kept.",
                "Free some space, then run the same command with --resume.",
                run.workspace.run,
            ) from None
