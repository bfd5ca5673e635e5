"""A MONAI transform that reads one case of any layout."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import open_data
from diffoseg.data.geometry import LPS_TO_RAS, Geometry
from diffoseg.data.masks import MAX_CLASSES
from diffoseg.data.options import data_options
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides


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
    """

    def __init__(
        self,
        keys: KeysCollection = "case",
        *,
        raters: Sequence[str] | None = None,
        labels: Sequence[int] | None = None,
        overrides: Overrides | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(self.keys) != 1:
            raise DiffosegError(
                f"LoadCased was given {len(self.keys)} keys.", "Give the one that holds the case."
            )
        self.raters = raters
        self.labels = labels
        self.options = data_options(overrides)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(data):
            case = self._read(item.pop(key))
            raters = self.raters or list(case.masks)
            if case.masks.keys().isdisjoint(raters):
                raise DiffosegError(
                    f"has masks by {list(case.masks)}, and none by {list(raters)}.",
                    "Give LoadCased the raters' names as the data has them.",
                    case.path,
                )
            top = max(int(mask.max()) for mask in case.masks.values())
            stacked = case.stack(raters, self.labels or range(min(top, MAX_CLASSES) + 1))
            affine = _monai_affine(case.geometry)
            item["image"] = MetaTensor(case.image.astype(np.float32), affine=affine)
            item["raters"] = MetaTensor(stacked, affine=affine.clone())
            item["id"], item["patient"] = case.id, case.patient
        return item

    def _read(self, source: Case | Entry | StrPath) -> Case:
        if isinstance(source, Case):
            return source
        if isinstance(source, Entry):
            return source.load()
        entries = open_data(source, self.options).entries
        if len(entries) > 1:
            raise DiffosegError(
                f"holds {len(entries)} cases, but LoadCased reads one.",
                "Give one case's folder, or use MultiRaterDataset.",
                source,
            )
        return entries[0].load()


def _monai_affine(geometry: Geometry) -> torch.Tensor:
    """From array index to RAS. MONAI takes the top left 2 x 2 of a 2-D image's as its plane."""
    if len(geometry.spacing) == 2:
        return torch.tensor(np.diag([*geometry.spacing, 1.0, 1.0]))
    return torch.tensor(LPS_TO_RAS @ geometry.affine)
