"""What the preprocessing transforms share."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform
from torch import Tensor

from diffoseg.data.items import with_meta

Keys = str | tuple[str, ...]


class TensorTransform(MapTransform):
    """Works on each key's plain tensor, which is several times quicker than on a MetaTensor."""

    @abstractmethod
    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        """The new (C, *S) values. `meta` is a copy that goes with new values: change it freely."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            old = item[key] if isinstance(item[key], MetaTensor) else MetaTensor(item[key])
            meta, plain = dict(old.meta), old.as_subclass(torch.Tensor)
            values = self.apply(plain, meta)
            item[key] = old if values is plain else with_meta(values, meta, old)
        return item
