"""GED on some validation cases while training runs, and a picture of them."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffoseg import metrics
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.consensus.target import present_raters
from diffoseg.evaluation.report.pictures import CasePicture, draw_cases
from diffoseg.inferers.diffusion import Request, draw
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.training.cache import CaseCache
from diffoseg.utils.defaults import NUM_SAMPLES

MOST_CASES = 128
_MOST_STEPS = 12
_PICTURED = 4
_PATIENCE_FOR_FEW = 4


class Validation:
    """Scores the same cases each time: as many as fitted in the first call's allowance.

    A 2-D model is scored on one marked slice of each volume.
    """

    def __init__(self, store: CaseCache, spec: ModelSpec) -> None:
        self._store, self._spec = store, spec
        self._levels = spec.schedule.levels(min(derived(spec.config.diffusion.steps), _MOST_STEPS))
        self._samples: list[Tensor] = []
        self.count: int | None = None

    def ged(self, network: MultiRaterNetwork, allowed_seconds: float) -> float | None:
        started, scores = time.monotonic(), []
        self._samples = []
        for name, image, raters in islice(self._cases(), self.count):
            samples = self._draw(network, image, Request(NUM_SAMPLES, None, self._levels, name))
            classes = self._spec.num_classes
            scores.append(float(metrics.ged(samples[None], raters[None], num_classes=classes)))
            if len(self._samples) < _PICTURED:
                self._samples.append(samples)
            patience = _PATIENCE_FOR_FEW if len(scores) < _PICTURED else 1
            if self.count is None and time.monotonic() - started > patience * allowed_seconds:
                break
        self.count = len(scores)
        return float(np.mean(scores)) if scores else None

    def save_picture(self, network: MultiRaterNetwork, path: Path) -> None:
        """The first cases of the last call to `ged`."""
        names = self._spec.fingerprint.raters
        prompts = [] if network.prompt_block is None else list(torch.eye(len(names)))
        pictures = []
        for samples, (title, image, raters) in zip(self._samples, self._cases(), strict=False):
            present = present_raters(raters[None])[0]
            requests = [Request(1, prompt, self._levels, title, spread=True) for prompt in prompts]
            pictures.append(
                CasePicture(
                    title=title,
                    image=image.float().numpy(),
                    raters={n: raters[m].numpy() for m, n in enumerate(names) if present[m]},
                    samples=samples.numpy(),
                    prompted={
                        name: self._draw(network, image, request)[0].numpy()
                        for name, request in zip(names, requests, strict=False)
                    },
                )
            )
        if pictures:
            draw_cases(path, pictures)

    def _draw(self, network: MultiRaterNetwork, image: Tensor, request: Request) -> Tensor:
        return draw(network, self._spec, image, image.shape[1:], request)

    def _cases(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for index, name in enumerate(self._store.ids):
            image, raters = self._store[index]
            if not present_raters(raters[None]).any():
                continue
            if image.ndim - 1 > self._spec.dims:
                points = self._store.points[index]
                plane = points[len(points) // 2, 0] if len(points) else image.shape[1] // 2
                image, raters = image[:, plane], raters[:, plane]
            yield name, image, raters
