"""One image after a model's preprocessing, and its masks after the postprocessing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.bundle.pipeline import transformed
from diffoseg.data.case import Case
from diffoseg.data.items import with_meta
from diffoseg.inference.shared_batch import SharedBatch
from diffoseg.inferers.windows import ReferenceMask
from diffoseg.transforms.resampling import covers_original, original_shape
from diffoseg.utils.errors import DiffosegError

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class PreparedImage:
    """Attributes:
    item: What the preprocessing gave.
    inputs: Its "image", the network's (C, *S) input, as a plain tensor.
    output_size: The size at which masks are drawn. It is the file's own, unless the
        preprocessing has turned or cropped the image.
    meta: Where masks of that size lie.
    identity: What tells this image's random draws from those of others.
    batch: The images that it is sampled with, and its place among them.
    """

    item: Mapping[str, Any]
    inputs: Tensor
    output_size: tuple[int, ...]
    meta: Mapping[str, Any]
    identity: tuple[object, ...] = ()
    reference: ReferenceMask | None = None
    batch: tuple[SharedBatch, int] | None = None

    @classmethod
    def of(cls, source: Case | MetaTensor, preprocessing: Transform) -> Self:
        item = transformed(preprocessing, {"image": source})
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
        return cls(item, inputs, size, meta)

    def postprocessed(self, masks: Tensor, postprocessing: Transform, num_classes: int) -> Tensor:
        """(N, *output_size) -> (N, *the file's size), uint8."""
        item = {**self.item, "pred": with_meta(masks, dict(self.meta), self.item["image"])}
        pred = transformed(postprocessing, item).get("pred")
        wanted = (len(masks), *original_shape(self.meta))
        meta = pred.meta if "spatial_shape" in getattr(pred, "meta", {}) else self.meta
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
        return result.to(torch.uint8)
