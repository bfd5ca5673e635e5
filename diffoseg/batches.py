"""Images after a model's preprocessing, as a batch, and their masks after the postprocessing."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.bundle.pipeline import transformed
from diffoseg.consensus import checked_classes
from diffoseg.data.case import Case
from diffoseg.data.items import PHYSICAL, placed, with_meta
from diffoseg.inferers.windows import EncodedImages, GivenMasks
from diffoseg.io.geometry import Geometry
from diffoseg.transforms.resampling import covers_original, original_shape, spacing_of
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.labels import MISSING

Transform = Callable[[Any], Any]


@dataclass
class Batch:
    """Preprocessed images of one size.

    Attributes:
        items: What the preprocessing gave for each.
        inputs: Their "image", the network's (B, C, *S) input, as a plain tensor.
        output_size: The size at which masks are drawn. It is the files' own, unless the
            preprocessing has turned or cropped the images.
        metas: Where each image's masks of that size lie.
        identities: What tells each image's random draws from those of the others.
        clicks: (B, *the file's size) classes that the masks must have, and -1 elsewhere.
        reused: It may be drawn from more than once, so its encoding is worth the memory.
        encoded: Kept from the first draw for the next. So drop a batch before the network trains.
    """

    items: Sequence[Mapping[str, Any]]
    inputs: Tensor
    output_size: tuple[int, ...]
    metas: Sequence[Mapping[str, Any]]
    identities: Sequence[tuple[object, ...]] = ((),)
    given: GivenMasks | None = None
    clicks: Tensor | None = None
    reused: bool = True
    encoded: EncodedImages | None = field(default=None, init=False)

    @classmethod
    def of_one(cls, source: Case | MetaTensor, preprocessing: Transform, prior: Any = None) -> Self:
        item = {"image": source} | ({} if prior is None else {"prior": prior})
        item = transformed(preprocessing, item)
        image = item.get("image") if isinstance(item, Mapping) else None
        if not isinstance(image, MetaTensor) or "spatial_shape" not in image.meta:
            raise DiffosegError(
                'the preprocessing gave no "image" that knows its place.',
                "Start it with diffoseg.transforms.LoadCased, and keep MetaTensors throughout.",
            )
        inputs, meta = image.as_subclass(Tensor), dict(image.meta)
        size = tuple(inputs.shape[1:])
        if covers_original(meta, size):
            size, meta["affine"] = original_shape(meta), torch.as_tensor(meta["original_affine"])
        return cls([item], inputs[None], size, [meta])

    @property
    def working_size(self) -> tuple[int, ...]:
        return tuple(self.inputs.shape[2:])

    def working_clicks(self) -> Tensor | None:
        """On the grid of `inputs`, where each falls in the pixel that holds its centre."""
        if self.clicks is None or self.clicks.shape[1:] == self.working_size:
            return self.clicks
        rows, *places = (self.clicks >= 0).nonzero().T
        sides = zip(places, self.working_size, self.clicks.shape[1:], strict=True)
        moved = self.clicks.new_full((len(self.clicks), *self.working_size), MISSING)
        pixels = [(2 * at + 1) * new // (2 * old) for at, new, old in sides]
        moved[rows, *pixels] = self.clicks[rows, *places]
        return moved

    def is_marked(self, row: int) -> bool:
        """Whether a click says that this image's masks are not empty."""
        return self.clicks is not None and bool(self.clicks[row].max() > 0)

    def keys(self, seed: int) -> list[object]:
        """What seeds each image's draws."""
        seed = whole_number("seed", seed, least=0)
        return [(seed, *identity) if identity else seed for identity in self.identities]

    def postprocessed(
        self, row: int, masks: Tensor, postprocessing: Transform, num_classes: int
    ) -> Tensor:
        """One image's (N, *output_size) -> (N, *the file's size), uint8."""
        item, own = self.items[row], self.metas[row]
        item = {**item, "pred": with_meta(masks, dict(own), item["image"])}
        pred = transformed(postprocessing, item).get("pred")
        wanted = (len(masks), *original_shape(own))
        meta = pred.meta if "spatial_shape" in getattr(pred, "meta", {}) else own
        if tuple(np.shape(pred)) != wanted or not covers_original(meta, wanted[1:]):
            raise DiffosegError(
                f'the postprocessing gave a "pred" of {tuple(np.shape(pred))} that is not '
                f"{wanted} on the image's own grid.",
                "Keep one channel for each sample, and end with diffoseg.transforms.RestoreGridd.",
            )
        result = torch.as_tensor(pred).as_subclass(Tensor).cpu()
        is_new = result.data_ptr() != masks.data_ptr()
        if is_new and not torch.equal(result, result.clamp(0, num_classes - 1).to(torch.uint8)):
            cause = f"the postprocessing gave values other than 0 to {num_classes - 1}."
            raise DiffosegError(cause, 'Keep class indices in "pred".')
        result = result.to(torch.uint8)
        if self.clicks is not None:
            # Resampling, a rater's correction or the postprocessing may have moved a border.
            known = self.clicks[row] >= 0
            result[:, known] = self.clicks[row][known].byte()
        return result


def batched(images: Iterable[Batch], most_pixels: int) -> Iterator[Batch]:
    """Batches of one, joined while their sizes agree. It reads only as far ahead as that needs."""
    waiting: list[Batch] = []
    for image in images:
        if waiting and _sizes(image) != _sizes(waiting[0]):
            yield _joined(waiting)
        waiting.append(image)
        del image  # A large one is not to be held while the next is read.
        if (len(waiting) + 1) * max(map(math.prod, _sizes(waiting[0]))) > most_pixels:
            yield _joined(waiting)
    if waiting:
        yield _joined(waiting)


def _sizes(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return batch.working_size, batch.output_size


def _joined(waiting: list[Batch]) -> Batch:
    """Empties `waiting`. Any given masks are all by one rater."""
    batches, waiting[:] = list(waiting), []
    if len(batches) == 1:
        return batches[0]
    if given := batches[0].given:
        given = replace(given, masks=torch.cat([one.given.masks for one in batches if one.given]))
    clicks = [one.clicks for one in batches if one.clicks is not None]
    return replace(
        batches[0],
        clicks=torch.cat(clicks) if clicks else None,
        items=[one.items[0] for one in batches],
        inputs=torch.cat([one.inputs for one in batches]),
        metas=[one.metas[0] for one in batches],
        identities=[one.identities[0] for one in batches],
        given=given,
    )


def each_image(images: Any, spacing: Sequence[float] | None) -> Iterator[MetaTensor]:
    """Without `spacing`, images that diffoseg has read give their own."""
    batch = _as_array(images)
    if batch.ndim not in (4, 5) or batch.size == 0:
        raise DiffosegError(
            f"images has the shape {batch.shape}.",
            "Pass (batch, channels, rows, columns). For volumes, put slices before rows.",
        )
    dims = batch.ndim - 2
    if spacing is not None and (np.shape(spacing) != (dims,) or not min(spacing) > 0):
        raise DiffosegError(f"spacing is {spacing}.", "Give one positive size per spatial axis.")
    for index, image in enumerate(batch):
        own = _own_spacing(images, index, dims) if spacing is None else tuple(map(float, spacing))
        geometry = Geometry(own or (1.0,) * dims, physical=own is not None)
        yield placed(np.array(image, np.float32, order="C"), geometry)


def _own_spacing(images: Any, index: int, dims: int) -> tuple[float, ...] | None:
    if not ((isinstance(images, MetaTensor) and images.is_batch) or len(images) == 1):
        return None  # A stack of MetaTensors keeps only the first one's place.
    meta = getattr(images[index], "meta", {})
    whole = len(meta.get("spatial_shape", ())) == dims
    return spacing_of(meta["affine"], dims) if whole and meta.get(PHYSICAL) else None


def checked_given(given: Any, images: Any, num_classes: int) -> Tensor:
    """The (B, *S) classes that someone drew, checked."""
    masks, shape = torch.from_numpy(np.array(_as_array(given))), _as_array(images).shape
    if masks.shape != (shape := (*shape[:1], *shape[2:])):
        raise DiffosegError(
            f"given has the shape {tuple(masks.shape)}.", f"Pass one mask per image: {shape}."
        )
    classes = checked_classes(masks.unsqueeze(1), num_classes)[:, 0].to(torch.int8)
    if classes.min() < 0:
        raise DiffosegError("a given mask is -1, which means not read.", "Give a real one.")
    return classes


def checked_clicks(clicks: Any, images: Any, num_classes: int) -> Tensor:
    """(B, *S) classes, with -1 where they are unknown."""
    known, shape = np.array(_as_array(clicks)), _as_array(images).shape
    fix = "Pass a class for each pixel, and -1 where it is unknown."
    if known.shape != (shape := (*shape[:1], *shape[2:])):
        raise DiffosegError(f"clicks has the shape {known.shape}, and not {shape}.", fix)
    if known.dtype.kind in "bu":
        raise DiffosegError(f"clicks is of type {known.dtype}, which cannot hold -1.", fix)
    if (odd := known[~np.isin(known, range(MISSING, num_classes))]).size:
        cause = f"clicks holds {odd[0]}, but the model's classes are 0 to {num_classes - 1}."
        raise DiffosegError(cause, fix)
    return torch.from_numpy(known.astype(np.int8))


def checked_priors(prior: Any, images: Any, channels: int) -> np.ndarray:
    """One for each image."""
    maps = np.array(_as_array(prior))
    if not channels:
        raise DiffosegError("the model was not trained with data.prior.", "Leave prior out.")
    if maps.shape[:1] != _as_array(images).shape[:1]:
        raise DiffosegError(f"prior has the shape {maps.shape}.", "Pass one for each image.")
    return maps


def _as_array(images: Any) -> np.ndarray:
    if isinstance(images, Tensor):
        plain = images.as_subclass(Tensor).detach().cpu()
        return (plain.float() if plain.is_floating_point() else plain).numpy()
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        raise DiffosegError(
            f"images is a {type(images).__name__} that does not hold real numbers.",
            "Pass a tensor or an array. For files, use diffoseg.predict.",
        )
    return array
