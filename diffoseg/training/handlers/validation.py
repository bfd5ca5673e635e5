"""GED on some validation cases while training runs."""

import time
from collections.abc import Iterator
from itertools import islice

from ignite.engine import Events
from torch import Tensor

from diffoseg.bundle import pipeline
from diffoseg.consensus.target import present_raters
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.metrics import ged
from diffoseg.training.trainer import MultiRaterTrainer, TrainerEvents
from diffoseg.transforms import AddPositiond
from diffoseg.utils.settings import checked_arguments

# Keys of `engine.state.metrics`.
GED, CASES = "validation_ged", "validation_cases"

_MOST_STEPS = 12
_FEW = 4
_PATIENCE_FOR_FEW = 4
_SHARE_OF_TIME = 0.03
_LEAST_SECONDS = 1


class GEDValidationHandler:
    """At each report, scores the moving average of the weights.

    It scores the same cases throughout a command: as many as fitted in the first report's time.
    A 2-D model is scored on one marked slice of each volume.

    Args:
        inferer: Says how many samples and steps. It is given the scheduler of the run.
    """

    @checked_arguments
    def __init__(self, inferer: CategoricalDiffusionInferer | None = None) -> None:
        self.inferer = inferer

    def attach(self, engine: MultiRaterTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(TrainerEvents.REPORT, self._validate)

    def _start(self, engine: MultiRaterTrainer) -> None:
        own = pipeline.inferer(engine.run_state.plan.record.spec).build()
        self._inferer = (self.inferer or own.replace(steps=None)).replace(
            scheduler=own.scheduler, patch_size=own.patch_size, centred=own.centred
        )
        self._inferer.steps = self._inferer.steps or min(own.steps, _MOST_STEPS)

    def _validate(self, engine: MultiRaterTrainer) -> None:
        network, count = engine.average.network, engine.state.metrics.get(CASES)
        allowed = max(_SHARE_OF_TIME * engine.budget.elapsed, _LEAST_SECONDS)
        started, scores = time.monotonic(), []
        for name, inputs, raters in islice(_cases(engine), count):
            samples = self._inferer(inputs[None], network, keys=[self._key(name)])
            scores.append(float(ged(samples, raters[None], network.num_classes)))
            patience = _PATIENCE_FOR_FEW if len(scores) < _FEW else 1
            if count is None and time.monotonic() - started > patience * allowed:
                break
        if scores:
            engine.state.metrics |= {GED: sum(scores) / len(scores), CASES: len(scores)}

    def _key(self, name: str) -> object:
        return name if self._inferer.seed is None else (self._inferer.seed, name)


def _cases(engine: MultiRaterTrainer) -> Iterator[tuple[str, Tensor, Tensor]]:
    cache, settings = engine.run_state.validation, engine.config.input
    position = AddPositiond("image", settings.position, settings.spatial_dims)
    for index, name in enumerate(cache.ids):
        image, raters = cache[index]
        if not present_raters(raters[None]).any():
            continue
        if image.ndim - 1 > settings.spatial_dims:
            points = cache.points[index]
            plane = points[len(points) // 2, 0] if len(points) else image.shape[1] // 2
            image, raters = image[:, plane], raters[:, plane]
        yield name, position.apply(image, {}), raters
