"""Reading one case of any layout, and checking that its image suits a model."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from pydantic import PositiveInt
from torch import Tensor

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.items import SOURCE, case_item, image_item
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.options import data_options
from diffoseg.transforms.base import Keys, TensorTransform
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides, checked_arguments


class LoadCased(MapTransform):
    """Replace the path of one case, such as its folder, or a `Case`, by its tensors.

    Adds "image", (C, *S) float32 with the file's intensities, "raters", (M, *S) int8 classes
    with -1 throughout for a rater who did not read the case, "id" and "patient".

    Args:
        keys: The one key that holds the case.
        raters: The names to stack, in order. By default those of the case, so give them where
            cases differ in their raters.
        labels: The label value of each class, from 0. By default labels are kept as they are.
        overrides: Reader settings, such as `{"data.task": 1}`.
        image_only: Read no masks, so that the path may be that of one image or DICOM series.

    Example:
        >>> from diffoseg.transforms import LoadCased
        >>> LoadCased()({"case": "diffoseg-demo/phantoms/phantom0000"})["raters"].shape
        torch.Size([4, 32, 32])
    """

    def __init__(
        self,
        keys: KeysCollection = "case",
        *,
        raters: Sequence[str] | None = None,
        labels: Sequence[int] | None = None,
        overrides: Overrides | None = None,
        image_only: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(self.keys) != 1:
            raise DiffosegError(
                f"LoadCased was given {len(self.keys)} keys.", "Give the one that holds the case."
            )
        if image_only and (raters or labels):
            raise DiffosegError("image_only reads no masks.", "Leave raters and labels out.")
        self.raters, self.labels, self.image_only = raters, labels, image_only
        self.options = data_options(overrides)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item: dict[Any, Any] = dict(data)
        for key in self.key_iterator(data):
            source = item.pop(key)
            if isinstance(source, MetaTensor):
                item["image"] = source
            elif self.image_only:
                item |= image_item(self._read(source))
            else:
                item |= case_item(self._read(source), self.raters, self.labels)
        return item

    def _read(self, source: Case | CaseFiles | StrPath) -> Case:
        if isinstance(source, Case):
            return source
        if isinstance(source, CaseFiles):
            return source.load()
        if self.image_only:
            entries = open_inputs(source, self.options)
        else:
            entries = open_data(source, self.options).entries
        if len(entries) > 1:
            raise DiffosegError(
                f"holds {len(entries)} cases, but LoadCased reads one.",
                "Give one case's folder, or use MultiRaterDataset.",
                source,
            )
        return entries[0].load()


class CheckImaged(TensorTransform):
    """Refuse an image with other channels or fewer axes than the model's.

    Args:
        largest_crop: For a model of crops centred on a lesion: refuse files larger in plane.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import CheckImaged
        >>> CheckImaged("image", channels=1, spatial_dims=2)({"image": torch.zeros(3, 8, 8)})
        Traceback (most recent call last):
        diffoseg.utils.errors.DiffosegError: the image has 3 channel(s), but the model takes 1...
    """

    @checked_arguments
    def __init__(
        self,
        keys: Keys,
        channels: PositiveInt,
        spatial_dims: PositiveInt,
        largest_crop: tuple[PositiveInt, PositiveInt] | None = None,
    ) -> None:
        super().__init__(keys)
        self.channels, self.spatial_dims, self.largest_crop = channels, spatial_dims, largest_crop

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        shape, path = values.shape, meta.get(SOURCE)
        if path and self.largest_crop and exceeds(shape, self.largest_crop):
            raise DiffosegError(
                f"the image is {shape[-2]} x {shape[-1]} in plane, but the model was trained on "
                f"{self.largest_crop[0]} x {self.largest_crop[1]} crops and outlines only the "
                "lesion at their centre.",
                "Point at the lesion with `diffoseg predict --at X,Y,Z`, in LPS millimetres, "
                "or give it a crop of at most that size, centred on the lesion.",
                path,
            )
        if shape[0] != self.channels:
            raise DiffosegError(
                f"the image has {shape[0]} channel(s), but the model takes {self.channels}.",
                "Give it the channels that it was trained on, in the same order.",
                path,
            )
        if len(shape) - 1 < self.spatial_dims:
            fix = "Give it a volume, or use a 2-D model."
            raise DiffosegError("the image is 2-D, but the model is 3-D.", fix, path)
        return values


def exceeds(shape: Sequence[int], crop: Sequence[int]) -> bool:
    return shape[-2] > crop[0] or shape[-1] > crop[1]
