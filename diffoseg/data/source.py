"""A command's `data`. Only a dataset, and not a path, makes it import MONAI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffoseg.data.dataset import Dataset, Keep, open_data
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides

if TYPE_CHECKING:
    from torch.utils.data import Subset

    from diffoseg.data.items import MultiRaterDataset

Data: TypeAlias = "StrPath | MultiRaterDataset | Subset"


@dataclass(frozen=True)
class DataSource:
    """A command's `data`: a path, or the path, settings and cases of a dataset.

    Attributes:
        options: None for a path, which brings no settings of its own.
        cases: The ids of a dataset's cases.
        keep: Chooses among the cases, before they are split.
    """

    path: Path
    options: DataOptions | None = None
    real_only: bool = False
    cases: frozenset[str] | None = None
    keep: Keep | None = None

    @classmethod
    def of(cls, data: "Data | DataSource") -> "DataSource":
        if isinstance(data, DataSource):
            return data
        if isinstance(data, str | PathLike):
            return cls(Path(data))
        dataset, items = _items(data)
        if dataset._has_transform:
            raise DiffosegError(
                "the dataset has a transform, which the model would not repeat on other images.",
                "Pass a dataset without one. To augment, give train the transform as transform=.",
            )
        return replace(dataset._source, cases=frozenset(item["case"].id for item in items))

    @property
    def settings(self) -> Overrides:
        """The dataset's `data.` settings that differ from the defaults."""
        return data_settings(self.options) if self.options else {}

    def to_score(
        self,
        overrides: Overrides | None,
        trained_with: DataOptions | None = None,
        *,
        need_images: bool = True,
        leave_out: StrPath | None = None,
    ) -> Dataset:
        """Its cases with their real masks alone. A path is read as the model's data was."""
        options = data_options(overrides, self.options or trained_with)
        cohort = open_data(
            self.path,
            options,
            real_only=True,
            need_images=need_images,
            leave_out=leave_out,
            keep=self.keep,
        )
        entries = [e for e in cohort.entries if self.cases is None or e.id in self.cases]
        return replace(cohort, entries=entries)

    def open(self, options: DataOptions) -> Dataset:
        return open_data(self.path, options, real_only=self.real_only, keep=self.keep)


def _items(data: object) -> tuple["MultiRaterDataset", Sequence[Mapping[str, Any]]]:
    from torch.utils.data import Subset

    from diffoseg.data.items import MultiRaterDataset

    if isinstance(data, MultiRaterDataset):
        return data, data.data
    if isinstance(data, Subset):
        dataset, items = _items(data.dataset)
        return dataset, [items[index] for index in data.indices]
    raise DiffosegError(
        f"data is a {type(data).__name__}.",
        "Pass a path, a MultiRaterDataset, or a slice of one. For other files, write a table of "
        "them, or register a layout.",
    )
