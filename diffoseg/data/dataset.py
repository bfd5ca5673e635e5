"""Any supported layout as a MONAI dataset."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from monai.data import Dataset

from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.items import case_item
from diffoseg.data.masks import labels_in
from diffoseg.data.options import data_options
from diffoseg.data.source import DataSource
from diffoseg.utils.console import progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import collect
from diffoseg.utils.settings import Overrides


class MultiRaterDataset(Dataset):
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
        cohort = open_data(data, data_options(overrides), real_only=real_only)
        cohort = cohort.as_classes()
        entries = cohort.select(split)
        if not entries:
            raise DiffosegError(
                f"has no {split} cases.", "Choose another split, or add a splits.csv.", data
            )
        self.raters, self.structures = cohort.raters, cohort.structures
        self.labels = tuple(labels or cohort.labels or _find_labels(cohort))
        steps = transform if isinstance(transform, Sequence) else [transform] if transform else []
        self._source = DataSource(cohort.path, cohort.options, real_only)
        self._has_transform = bool(steps)
        load = partial(_load, raters=self.raters, labels=self.labels)
        super().__init__([{"case": entry} for entry in entries], [load, *steps])


def _load(item: Mapping[str, Any], raters: Sequence[str], labels: Sequence[int]) -> dict[str, Any]:
    others = {key: value for key, value in item.items() if key != "case"}
    return others | case_item(item["case"].load(), raters, labels)


def _find_labels(cohort: Cohort) -> list[int]:
    # Over every split, so that a class has the same index in all of them.
    labels = {0}
    for entry in progress(cohort.entries, "Finding labels"):
        with collect([]):  # A broken case raises when it is asked for.
            labels.update(*(labels_in(mask) for mask in entry.load().masks.values()))
    return sorted(labels)
