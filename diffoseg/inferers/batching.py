"""From windows of one shape to the batches that a network samples, and back to whole masks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.diffusion.noise import NoiseSource, SamplingNoise
from diffoseg.diffusion.process import most_likely
from diffoseg.inferers.tiling import labels_on_own_grid
from diffoseg.inferers.windows import Window
from diffoseg.utils.boxes import intersection, relative
from diffoseg.utils.devices import sent
from diffoseg.utils.rng import seeded


@dataclass(frozen=True)
class SampleGroup:
    """The numbers of one image's samples that share a prompt, and the rater quantile of each.

    Attributes:
        key: Decides all their other randomness.
    """

    samples: np.ndarray
    quantiles: np.ndarray
    prompt: np.ndarray | None
    key: object


def sample_groups(
    key: object, prompt: np.ndarray | None, count: int, *, stratified: bool, raters: int
) -> list[SampleGroup]:
    """Fix each sample's rater and quantile before any window is drawn, so that it is of one piece.

    Windows drawn independently would average out, and understate the spread of the volume.

    Args:
        raters: If not 0, each sample of the panel is drawn as one of so many raters.
    """
    samples = np.arange(count)
    quantiles = uniforms = ((samples + 0.5) / count).astype(np.float32)
    if not stratified:
        quantiles, uniforms = torch.rand((2, count), generator=seeded(key, "habits")).numpy()
    if prompt is not None or not raters:
        return [SampleGroup(samples, quantiles, prompt, key)]
    prompts, rater = np.eye(raters, dtype=np.float32), (uniforms * raters).astype(int)
    return [
        SampleGroup(samples[rater == m], quantiles[rater == m], prompts[m], key)
        for m in np.unique(rater)
    ]


@dataclass(frozen=True)
class WindowBatch:
    """B windows of one shape, with what a network's `sample` takes for N samples of each."""

    windows: Sequence[Window]
    features: Tensor
    prompt: Tensor | None
    noise: SamplingNoise

    def one_by_one(self) -> Iterator[tuple[Tensor, Tensor | None, SamplingNoise]]:
        for row in range(len(self.windows)):
            prompt = None if self.prompt is None else self.prompt[row : row + 1]
            yield self.features[row : row + 1], prompt, self.noise.of_image(row)

    def paint(self, probabilities: Tensor, masks: np.ndarray, working: Sequence[int]) -> None:
        """Write the labels of (B * N, K, *S) into (images, samples, planes, *own size).

        Args:
            working: The planes' size on the network's grid.
        """
        own, count = masks.shape[3:], self.noise.count
        labels = most_likely(probabilities).byte().cpu().numpy()
        # NumPy's zeros take no memory until written, so an empty sample is left alone.
        marked = labels.reshape(-1, count, labels[0].size).max(2)
        for row, (window, source) in enumerate(zip(self.windows, self.noise.sources, strict=True)):
            if not len(some := np.flatnonzero(marked[row])):
                continue
            box, rows = intersection(window.box, window.tile.box) or (), row * count + some
            if own == tuple(working):
                found = labels[rows] if window.own is None else labels[rows] * window.own
                found = found[:, *relative(box, window.box)]
            else:
                chosen = probabilities[rows]
                if window.own is not None:
                    chosen[:, 1:] *= torch.from_numpy(window.own).to(chosen.device)
                box, moved = labels_on_own_grid(chosen, window.box, box, working, own)
                found = moved.cpu().numpy()
            target = masks[window.tile.image, :, window.tile.plane][:, *box]
            samples = np.take(source.samples, some)
            target[samples] = np.maximum(target[samples], found)


def window_batches(
    windows: Sequence[Window],
    features: Tensor,
    groups: Sequence[Sequence[SampleGroup]],
    most_pixels: int,
    clicks: np.ndarray | None,
    **noise: Any,
) -> Iterator[WindowBatch]:
    """All samples of the `windows`, in as few batches as `most_pixels` in each allows.

    Args:
        groups: Those of each image.
        clicks: (images, planes, *S).
        noise: The other attributes of each batch's `SamplingNoise`.
    """

    def on_device(values: list[Any]) -> Tensor:
        return sent(torch.from_numpy(np.asarray(values)), features.device)

    at_once = max(most_pixels // math.prod(features.shape[2:]), 1)
    by_count = defaultdict(list)
    for row, window in enumerate(windows):
        for group in groups[window.tile.image]:
            for start in range(0, len(group.samples), at_once):
                some = slice(start, start + at_once)
                piece = replace(group, samples=group.samples[some], quantiles=group.quantiles[some])
                by_count[len(piece.samples)].append((row, piece))
    for count, pairs in by_count.items():
        step = math.ceil(len(pairs) / math.ceil(len(pairs) / (at_once // count)))
        for start in range(0, len(pairs), step):
            chosen = pairs[start : start + step]
            rows, pieces = map(list, zip(*chosen, strict=True))
            sources = [NoiseSource(g.key, g.samples.tolist(), windows[n].box) for n, g in chosen]
            if clicks is not None:
                noise["clicks"] = np.stack([windows[row].cut_from(clicks) for row in rows])
            yield WindowBatch(
                [windows[row] for row in rows],
                features if rows == list(range(len(windows))) else features[on_device(rows)],
                None if pieces[0].prompt is None else on_device([g.prompt for g in pieces]),
                SamplingNoise(on_device([g.quantiles for g in pieces]), sources, **noise),
            )
