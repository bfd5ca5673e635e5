"""A bundle's dataset. MONAI's tools make it before any data is there, so it opens on first use."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from monai.data import Dataset
from monai.transforms import Compose

from diffoseg.data.items import MultiRaterDataset
from diffoseg.data.opening import open_inputs
from diffoseg.transforms import LoadCased
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.workflows.overrides import typed


class LazyDataset(Dataset):
    """The cases under the path `data`.

    Args:
        masks: Give `transform` the items of `MultiRaterDataset`, and not {"image": case}.
    """

    def __init__(
        self, data: StrPath, transform: Callable | None = None, masks: bool = False
    ) -> None:
        self.path, self.masks = typed("dataset_dir", data), masks
        self.transform: Any = Compose() if transform is None else transform

    @cached_property
    def data(self) -> Any:  # type: ignore[override]
        if self.masks:
            return MultiRaterDataset(self.path)
        return [{"image": entry} for entry in open_inputs(self.path, self.loader().options)]

    def steps(self) -> list[Any]:
        transform = self.transform
        return list(transform.transforms) if type(transform) is Compose else [transform]

    def loader(self) -> LoadCased:
        first = next(iter(self.steps()), None)
        if not (isinstance(first, LoadCased) and first.image_only and first.keys == ("image",)):
            raise DiffosegError(
                "the preprocessing does not start with LoadCased(keys='image', image_only=true).",
                "Keep that first. Other readers give other axes than the model was trained on.",
            )
        return first


def checked_dataset(dataset: object) -> LazyDataset:
    if not isinstance(dataset, LazyDataset):
        raise DiffosegError(
            f"the dataset is a {type(dataset).__name__}, whose cases diffoseg cannot find.",
            "Keep the bundle's own dataset, and give the data as dataset_dir.",
        )
    return dataset
