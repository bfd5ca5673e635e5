"""The new rater's cases, each with what the frozen network draws on it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffoseg.adaptation.centring import centred_on_outline
from diffoseg.bundle.patients import image_digest
from diffoseg.data.case import Case
from diffoseg.metrics.functional import dice_matrix
from diffoseg.model import VOTES, Model
from diffoseg.named_raters.correction import WorkingGrid, window_of
from diffoseg.named_raters.misses import Outline
from diffoseg.named_raters.rater import NamedRater
from diffoseg.transforms.resampling import resample_masks

_MOST_SLICES = 8


@dataclass(frozen=True)
class Example:
    """A case on the model's grid, cut down to what a correction can reach.

    Attributes:
        outlines: By the position of each rater that the network knows, and None for the panel.
        digest: Of the whole image, as it was read.
    """

    id: str
    patient: str
    image: Tensor
    truth: Tensor
    outlines: dict[int | None, Outline]
    digest: str | None = None

    def dice(self, prompt: NamedRater, grid: WorkingGrid) -> float:
        """Of the mask that `segment` gives for `prompt`."""
        known, mask = self.outlines[prompt.start].best(prompt.misses), torch.zeros_like(self.truth)
        prompt.correction.paint(mask, known, self.image, grid)
        return float(dice_matrix(mask[None, None], self.truth[None, None], grid.num_classes))


def example_of(case: Case, rater: str, model: Model, seed: int) -> Example:
    digest = image_digest(case)
    grid, case = model.grid, centred_on_outline(case, rater, model.spec)
    prepared = model.prepare(case)
    inputs = prepared.inputs[0]
    truth = torch.from_numpy(case.stack([rater], model.labels))
    truth = resample_masks(truth, inputs.shape[1:])[0].to(torch.uint8)
    if truth.ndim > grid.dims:
        slices = _telling_slices(truth)
        inputs, truth = inputs[:, slices], truth[slices]
    prepared = replace(prepared, inputs=inputs[None], output_size=truth.shape)
    steps, keys = model.steps_or_default(None), [(seed, model.inferer.digest(inputs), 0)]
    image, outlines = inputs[: grid.channels], {}
    for start in (*range(len(model.trained_raters)), None):
        (votes,) = model.draw(
            prepared, NamedRater(start), VOTES, steps, keys, stratified=True, level_sets=True
        )
        outlines[start] = Outline.of(votes, grid.num_classes)
    masks = [truth, *(outline.mask for outline in outlines.values())]
    marked = np.logical_or.reduce([mask.numpy() > 0 for mask in masks])
    marked = marked.reshape(-1, *marked.shape[-grid.dims :]).any(0)
    box = (slice(None),) * (truth.ndim - grid.dims) + window_of(marked, grid)
    cut = {start: replace(own, mask=own.mask[box].clone()) for start, own in outlines.items()}
    return Example(case.id, case.patient, image[:, *box].clone(), truth[box].clone(), cut, digest)


def _telling_slices(truth: Tensor) -> list[int]:
    """A few slices, evenly spaced among the marked ones."""
    marked = truth.flatten(1).any(1).nonzero()[:, 0].tolist() or list(range(len(truth)))
    count = min(len(marked), _MOST_SLICES)
    return [marked[(2 * n + 1) * len(marked) // (2 * count)] for n in range(count)]
