"""Opening a data set of any layout: its cases, their patients and splits, and how each is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.identity.patients import join_spellings, name_patients
from diffoseg.data.identity.raters import name_raters
from diffoseg.data.layouts.discovery import discover
from diffoseg.data.layouts.search import Journal, Search
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.data.reading.cases import choose_raters, read_image
from diffoseg.data.splits import assign_splits, keep_listed
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id, distinct
from diffoseg.utils.problems import raise_all, some
from diffoseg.utils.settings import Overrides

Keep = Callable[[list[CaseFiles]], list[CaseFiles]]
if TYPE_CHECKING:
    from torch.utils.data import Dataset as TorchDataset

# A path, a `MultiRaterDataset`, or a slice of one.
Data: TypeAlias = "StrPath | TorchDataset"


def open_data(
    path: StrPath,
    options: DataOptions | None = None,
    *,
    journal: Journal | None = None,
    real_only: bool = False,
    need_images: bool = True,
    candidate: str | None = None,
    leave_out: StrPath | None = None,
    keep: Keep | None = None,
) -> Dataset:
    """Find the cases under `path`, without reading their pixels.

    Args:
        real_only: Read the data as if it had no model-made masks. Whatever takes masks as the
            truth must ask for this.
        need_images: False accepts cases that have only masks.
        candidate: A rater to read even if a machine made its outlines, or a folder to leave out.
        leave_out: A folder of predictions, which holds no rater's masks even if it lies in `path`.
        keep: Chooses among the cases, before they are split.
    """
    if leave_out is None and candidate and Path(candidate).is_dir():
        leave_out = candidate
    dataset = discover(
        Search(Path(path), options or DataOptions(), journal, leave_out, need_images=need_images)
    )
    name_raters(dataset, candidate)
    if not dataset.entries:
        raise_all(dataset.problems)
        raise DiffosegError("holds no cases.", "Check the path.", path)
    name_patients(dataset, dataset.options.patient)
    join_spellings(dataset)
    keep_listed(dataset)
    if keep is not None:
        dataset.entries = keep(dataset.entries)
    assign_splits(dataset)
    choose_raters(dataset, real_only=real_only)
    for note in dataset.notes:
        log.info(note)
    for warning in dataset.warnings:
        log.warning(warning)
    return dataset


def open_inputs(
    path: StrPath,
    options: DataOptions | None = None,
    *,
    whole_scans: bool = False,
    by_slice: bool = False,
) -> list[CaseFiles]:
    """The images at `path`: a file, a DICOM series, a folder of those, or any data layout.

    Args:
        whole_scans: Give LIDC's DICOM scans whole, not as a block around each outlined nodule.
            A series' own folder is always given whole.
        by_slice: The caller reads pixels through `Case.block` alone.
    """
    options = options or DataOptions()
    dataset = discover(Search(Path(path), options, need_masks=False, whole_scans=whole_scans))
    name_patients(dataset, None)
    # What the layout could not open fails as one more case, so that the rest are written.
    cases = dataset.entries + [
        CaseFiles(case_id(Path(problem.path or path).name), problems=(problem,))
        for problem in dataset.problems
    ]
    if not cases:
        raise DiffosegError("holds no images that diffoseg reads.", "Check the path.", path)
    centred = dataset.profile.centred_crops
    for case, name in zip(cases, distinct(case.id for case in cases), strict=True):
        case.id, case.split, case.outlines = name, "test", case.mask_files
    return [replace(c, load=partial(read_image, c, options, centred, by_slice)) for c in cases]


def open_scan(path: StrPath, options: DataOptions) -> CaseFiles:
    """The one scan that points lie in. Read its pixels through `Case.block`."""
    scan, *others = entries = open_inputs(path, options, whole_scans=True, by_slice=True)
    if others:
        raise DiffosegError(
            f"holds {len(entries)} images ({some([entry.id for entry in entries], 3)}), "
            "but a point belongs to one.",
            "Name one scan: its file, or its DICOM series' folder.",
            path,
        )
    return scan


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
        whole, items = _items(data)
        if whole._has_transform:
            raise DiffosegError(
                "the dataset has a transform, which the model would not repeat on other images.",
                "Pass a dataset without one. To augment, give train the transform as transform=.",
            )
        return replace(whole._source, cases=frozenset(item["case"].id for item in items))

    @property
    def settings(self) -> Overrides:
        """The dataset's `data.` settings that differ from the defaults."""
        return data_settings(self.options) if self.options else {}

    def open(self, options: DataOptions, **how: Any) -> Dataset:
        """All of its data set. `how` is passed on to `open_data`."""
        return open_data(self.path, options, real_only=self.real_only, keep=self.keep, **how)

    def to_score(self, overrides: Overrides | None, **how: Any) -> Dataset:
        """Only its own cases, with their real masks alone."""
        dataset = replace(self, real_only=True).open(data_options(overrides, self.options), **how)
        dataset.entries = [e for e in dataset.entries if self.cases is None or e.id in self.cases]
        return dataset


def _items(data: Any) -> tuple[Any, Sequence[Mapping[str, Any]]]:
    from torch.utils.data import Subset

    if isinstance(getattr(data, "_source", None), DataSource):
        return data, data.data
    if isinstance(data, Subset):
        dataset, items = _items(data.dataset)
        return dataset, [items[index] for index in data.indices]
    raise DiffosegError(
        f"data is a {type(data).__name__}.",
        "Pass a path, a MultiRaterDataset, or a slice of one. For other files, write a table of "
        "them, or register a layout.",
    )
