"""Drawing masks for one normalised image, by slice and by tile, where a lesion can be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffoseg.diffusion.sampler import sample
from diffoseg.draws import seeded, uniform
from diffoseg.inference.description import Description
from diffoseg.inference.grids import labels_on_own_grid, network_input
from diffoseg.inference.tiles import overlap, round_up, shifted, tiles, window_around
from diffoseg.networks.base import DiffusionNetwork


@dataclass(frozen=True)
class Request:
    """What to draw.

    Attributes:
        prompt: (M,) weights over the raters, or None for the panel.
        key: Decides all randomness.
        spread: Cover the range evenly, which estimates averages better than independent draws.
    """

    num_samples: int
    prompt: Tensor | None
    levels: Sequence[float]
    key: object
    spread: bool = False


@dataclass(frozen=True)
class _Reader:
    """Samples that share a prompt, with the leaning of each."""

    samples: Tensor
    prompt: Tensor | None
    leaning: Tensor


@torch.no_grad()
def draw(
    network: DiffusionNetwork,
    description: Description,
    image: Tensor,
    own_shape: tuple[int, ...],
    request: Request,
) -> Tensor:
    """(C, *S) on the working grid -> (N, *own_shape) uint8 on the CPU."""
    dims = description.dims
    working, own = image.shape[-dims:], own_shape[-dims:]
    planes = image.reshape(len(image), -1, *working).unbind(1)
    parts = list(tiles(working))
    readers = _readers(network, description, request, whole=len(planes) * len(parts) == 1)
    # NumPy's zeros take no memory until written, and most of a volume never is.
    masks = torch.from_numpy(np.zeros((request.num_samples, len(planes), *own), dtype=np.uint8))
    device = next(network.parameters()).device
    for index, plane in enumerate(planes):
        for tile, seen in parts:
            size = [round_up(side.stop - side.start, network.size_multiple) for side in seen]
            inputs = network_input(plane, seen, size, description).unsqueeze(0)
            features = network.encode(inputs.to(device))
            window = window_around(network.candidates(features)[0])
            if window is None or (kept := overlap(shifted(window, seen), tile)) is None:
                continue
            for samples, probabilities in _sample_window(
                network, features[:, :, *window], readers, request, description.num_classes
            ):
                box, labels = labels_on_own_grid(
                    probabilities, shifted(window, seen), kept, working, own
                )
                masks[:, index][:, *box][samples] = labels.cpu()
    return masks.view(request.num_samples, *own_shape)


def _readers(
    network: DiffusionNetwork, description: Description, request: Request, *, whole: bool
) -> list[_Reader]:
    """Fix each sample's habits before any part is drawn, so that it reads as one rater.

    Parts drawn independently would average out, and understate the spread of the volume.
    """
    samples = torch.arange(request.num_samples)
    if request.spread:
        return [_Reader(samples, request.prompt, (samples + 0.5) / len(samples))]
    generator = seeded(request.key, "habits")
    leaning, lots = uniform((2, len(samples)), generator, samples.device)
    if whole or request.prompt is not None or network.prompt_block is None:
        return [_Reader(samples, request.prompt, leaning)]
    prompts = torch.eye(len(description.facts.raters))
    rater = (lots * len(prompts)).long()
    return [
        _Reader(samples[rater == m], prompts[m], leaning[rater == m])
        for m in rater.unique().tolist()
    ]


def _sample_window(
    network: DiffusionNetwork,
    features: Tensor,
    readers: list[_Reader],
    request: Request,
    num_classes: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the numbers of samples that may not be empty with their last p(x_0), a few at once."""
    device, space = features.device, features.shape[2:]
    # Every part starts from the same key. Parts of one shape then share their noise, which is
    # what holds the slices of a sample together for a network that ignores leanings.
    generator = seeded(request.key, "noise", device=device)
    at_once = max(network.pixels_at_once // math.prod(space), 1)
    for reader in readers:
        prompt = None if reader.prompt is None else reader.prompt.unsqueeze(0).to(device)
        marked = (reader.leaning >= network.empty_below(features, prompt).cpu()).nonzero()[:, 0]
        for group in marked.split(at_once) if len(marked) else ():
            yield (
                reader.samples[group],
                sample(
                    network.denoiser(features, prompt, reader.leaning[group].to(device)),
                    (len(group), *space),
                    num_classes=num_classes,
                    levels=request.levels,
                    generator=generator,
                    device=device,
                ),
            )
