"""Cases as MONAI's items, whose tensors know their place in space, and a dataset of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import monai
import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource, open_data
from diffoseg.data.options import data_options
from diffoseg.data.reading.masks import MAX_CLASSES, labels_in
from diffoseg.io.geometry import LPS_TO_RAS, Geometry
from diffoseg.utils.console import progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import collect
from diffoseg.utils.settings import Overrides

# Keys of `meta` beside MONAI's own.
PHYSICAL = "in_millimetres"
CENTRED_CROP = "centred_crop"
SOURCE = "source_path"

# In millimetres for each pixel.
_NUDGE = 1e-7


def placed(values: np.ndarray, geometry: Geometry, **meta: Any) -> MetaTensor:
    """(C, *S) with the affine from its indices to RAS. In 2-D, the slice normal comes third."""
    affine = LPS_TO_RAS @ geometry.affine
    if values.ndim == 3:
        affine = affine[:, [1, 2, 0, 3]]
        # MONAI inverts a slice's x-y part, which is singular if it is coronal or sagittal.
        if abs(affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0]) < _NUDGE**2:
            affine[:2, :2] += _NUDGE * np.array([[1, 1], [1, -1]])
    meta |= {
        "affine": torch.from_numpy(affine.copy()),
        "original_affine": affine,
        "spatial_shape": np.array(values.shape[1:]),
        "original_channel_dim": 0,
        PHYSICAL: geometry.physical,
    }
    blank = _blank(values.ndim)
    return with_meta(torch.as_tensor(values), {**blank.meta, **meta}, blank)


@cache
def _blank(ndim: int) -> MetaTensor:
    return MetaTensor(torch.empty((1,) * ndim))


def with_meta(values: Tensor, meta: dict[str, Any], like: MetaTensor) -> MetaTensor:
    """With the history of `like`, which has as many axes. MetaTensor's constructor is slower."""
    tensor = values.as_subclass(MetaTensor).copy_meta_from(like, copy_attr=False)
    tensor.meta, tensor.applied_operations = meta, list(like.applied_operations)
    tensor.clear_pending_operations()
    return tensor


def image_item(case: Case) -> dict[str, Any]:
    """The "image", "id" and "patient" of `case`, and its "prior" if it has one."""
    image = placed(case.image.astype(np.float32), case.geometry, **_about(case))
    prior = {} if case.prior is None else {"prior": placed(case.prior, case.geometry)}
    return {"image": image, "id": case.id, "patient": case.patient, **prior}


def case_item(
    case: Case, raters: Sequence[str] | None = None, labels: Sequence[int] | None = None
) -> dict[str, Any]:
    """The same with "raters", stacked in the order of `raters` as positions in `labels`."""
    raters = raters or list(case.masks)
    if case.masks.keys().isdisjoint(raters):
        raise DiffosegError(
            f"has masks by {list(case.masks)}, and none by {list(raters)}.",
            "Give the raters' names as the data has them.",
            case.path,
        )
    top = max(int(mask.max()) for mask in case.masks.values())
    stacked = case.stack(raters, labels or range(min(top, MAX_CLASSES) + 1))
    return image_item(case) | {"raters": placed(stacked, case.geometry, **_about(case))}


def _about(case: Case) -> dict[str, Any]:
    # SaveImage names its files by this. Real names, such as image.nii.gz, repeat across cases.
    name = f"{case.id}.nii.gz"
    return {"filename_or_obj": name, SOURCE: str(case.path), CENTRED_CROP: case.centred_crop}


class MultiRaterDataset(monai.data.Dataset):
    """Cases read from disk as they are asked for. Items are those of `LoadCased`.

    Args:
        data: A folder or file in any supported layout.
        split: "train", "val" or "test". None gives every case.
        transform: Applied to each item after it is read.
        labels: The label values, from 0. Giving them saves a first pass over the masks.
        real_only: Leave out model-made masks, as a data set to score against must.
        overrides: Reader settings, such as `{"data.task": 1}`.

    Attributes:
        raters: The names along the first axis of an item's "raters".
        labels: The label value that each class index stands for.
        structures: The named structures, if any. Bit n of a label is set inside the n-th.

    Example:
        >>> cases = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms", "test", labels=[0, 1])
        >>> cases.raters, tuple(cases[0]["raters"].shape)
        (('forgetful', 'generous', 'halo', 'tight'), (4, 32, 32))
    """

    def __init__(
        self,
        data: StrPath,
        split: str | None = None,
        transform: Callable | Sequence[Callable] | None = None,
        *,
        labels: Sequence[int] | None = None,
        real_only: bool = False,
        overrides: Overrides | None = None,
    ) -> None:
        dataset = open_data(data, data_options(overrides), real_only=real_only).as_classes()
        entries = dataset.select(split)
        if not entries:
            raise DiffosegError(
                f"has no {split} cases.", "Choose another split, or add a splits.csv.", data
            )
        self.raters, self.structures = dataset.raters, dataset.structures
        self.labels = tuple(labels or dataset.labels or _find_labels(dataset))
        steps = transform if isinstance(transform, Sequence) else [transform] if transform else []
        self._source = DataSource(dataset.path, dataset.options, real_only)
        self._has_transform = bool(steps)
        load = partial(_load, raters=self.raters, labels=self.labels)
        super().__init__([{"case": entry} for entry in entries], [load, *steps])


def _load(item: Mapping[str, Any], raters: Sequence[str], labels: Sequence[int]) -> dict[str, Any]:
    others = {key: value for key, value in item.items() if key != "case"}
    return others | case_item(item["case"].load(), raters, labels)


def _find_labels(dataset: Dataset) -> list[int]:
    # Over every split, so that a class has the same index in all of them.
    labels = {0}
    for entry in progress(dataset.entries, "Finding labels"):
        with collect([]):  # A broken case raises when it is asked for.
            labels.update(*(labels_in(mask) for mask in entry.load().masks.values()))
    return sorted(labels)
