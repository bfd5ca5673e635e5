"""Moving between an image's own grid and the model's. A 2-D model leaves the slice axis alone."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.utils.labels import MISSING

Box = tuple[slice, ...]

# Resampling blurs a little, which a smaller change of size would not repay.
_SAME_SIZE = 0.05
_CENTRE_REACH = 12


def working_shape(
    shape: Sequence[int], spacing: Sequence[float] | None, spec: ModelSpec
) -> tuple[int, ...]:
    """The shape at which the model sees an image. `spacing` is in millimetres, if it is known."""
    dims, settings, facts = spec.dims, spec.config.input, spec.fingerprint
    kept, own = tuple(shape[:-dims]), tuple(shape[-dims:])
    if settings.size is not None:
        return kept + settings.size
    if settings.spacing is None:
        return tuple(shape)
    pixel = spacing[-dims:] if spacing is not None and facts.physical else facts.spacing
    zooms = [have / want for have, want in zip(pixel, derived(settings.spacing), strict=True)]
    return kept + tuple(
        size if abs(zoom - 1) < _SAME_SIZE else max(round(size * zoom), 1)
        for size, zoom in zip(own, zooms, strict=True)
    )


def resample_image(image: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(C, *S) -> (C, *shape), averaging where it shrinks."""
    if image.shape[1:] == shape:
        return image
    planes = image.reshape(-1, 1, *image.shape[-2:])
    planes = functional.interpolate(planes, shape[-2:], mode="bilinear", antialias=True)
    image = planes.view(*image.shape[:-2], *shape[-2:])
    if image.shape[1:] == shape:
        return image
    columns = image.flatten(2).unsqueeze(1)
    columns = functional.interpolate(
        columns, (shape[0], columns.shape[-1]), mode="bilinear", antialias=True
    )
    return columns.view(-1, *shape)


def resample_masks(raters: Tensor, shape: tuple[int, ...], num_classes: int) -> Tensor:
    """(M, *S) -> (M, *shape): each new pixel takes the class that covers most of it."""
    if raters.shape[1:] == shape:
        return raters
    resampled = torch.full((len(raters), *shape), MISSING, dtype=raters.dtype)
    for mask, result in zip(raters, resampled, strict=True):
        if mask.flatten()[0] == MISSING:
            continue
        best = torch.zeros(shape)
        for label in range(num_classes):
            cover = resample_image((mask == label).float().unsqueeze(0), shape)[0]
            result[cover > best] = label
            best = best.maximum(cover)
    return resampled


def network_input(image: Tensor, box: Box, size: Sequence[int], spec: ModelSpec) -> Tensor:
    """A box of a normalised (C, *S) image with its position channels, padded to `size`."""
    part = image[:, *box].float()
    first = [
        side.start - (length - 1) / 2 for side, length in zip(box, image.shape[1:], strict=True)
    ]
    lengths = torch.tensor([image.shape[1:]])
    positions = position_maps(torch.tensor([first]).float(), lengths, part.shape[1:], spec)
    return pad_to(torch.cat([part, positions[0]]), size)


def position_maps(first: Tensor, lengths: Tensor, size: Sequence[int], spec: ModelSpec) -> Tensor:
    """The position channels of B boxes of one `size`, (B, channels, *size).

    Args:
        first: (B, axes), how far each box's first pixel lies from its image's centre.
        lengths: (B, axes), the images' sizes.
    """
    position = spec.config.input.position
    if position == "none":
        return first.new_zeros(len(first), 0, *size)
    steps = torch.meshgrid([torch.arange(n, device=first.device) for n in size], indexing="ij")
    offsets = torch.stack(steps) + first.view(*first.shape, *[1] * len(size))
    if position == "axes":
        return 4 * offsets / lengths.view(*first.shape, *[1] * len(size))
    # Fading out makes any distance look alike, so the image may have any size.
    return 2 * torch.exp(-torch.hypot(offsets[:, -2:-1], offsets[:, -1:]) / _CENTRE_REACH)


def pad_to(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Add zeros after the end of the last axes."""
    missing = [want - have for want, have in zip(size[::-1], maps.shape[::-1], strict=False)]
    return functional.pad(maps, [n for m in missing for n in (0, m)]) if any(missing) else maps


def labels_on_own_grid(
    probabilities: Tensor, covered: Box, kept: Box, working: Sequence[int], own: Sequence[int]
) -> tuple[Box, Tensor]:
    """The most likely labels for the pixels of the own grid whose centres lie in `kept`.

    Args:
        probabilities: (N, K, *S), on the box `covered` of the working grid.
    """
    box = []
    for axis, (have, want, source, target) in enumerate(
        zip(covered, kept, working, own, strict=True), start=2
    ):
        # Integers, so that neighbouring tiles agree on which pixel is whose.
        first, stop = (
            -((source - 2 * edge * target) // (2 * source)) for edge in (want.start, want.stop)
        )
        box.append(slice(first, stop))
        if source == target:
            probabilities = probabilities.narrow(axis, first - have.start, stop - first)
            continue
        last = probabilities.shape[axis] - 1
        places = torch.arange(first, stop, device=probabilities.device)
        places = ((places + 0.5) * source / target - 0.5 - have.start).clamp(0, last)
        below = places.long()
        probabilities = torch.lerp(
            probabilities.index_select(axis, below),
            probabilities.index_select(axis, (below + 1).clamp_max(last)),
            (places - below).view(-1, *[1] * (probabilities.ndim - axis - 1)),
        )
    return tuple(box), probabilities.max(1).indices.to(torch.uint8)
