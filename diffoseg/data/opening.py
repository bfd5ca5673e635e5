"""Opening a data set of any layout: its cases, their patients and splits, and how each is read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.case_lists import keep_listed
from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts.discovery import discover
from diffoseg.data.layouts.found import Found, Item, Journal, refuse
from diffoseg.data.layouts.patients import name_patients
from diffoseg.data.loader import Loader, count_model_made, leave_out_model_made
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.data.reading.images import SeriesFiles, folder_of
from diffoseg.data.splits import assign_splits
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import Spellings, case_id, distinct
from diffoseg.utils.problems import raise_all, some, warn_of
from diffoseg.utils.settings import Overrides

Keep = Callable[[list[Item]], list[Item]]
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
    path, options = Path(path), options or DataOptions()
    if leave_out is None and candidate and Path(candidate).is_dir():
        leave_out = candidate
    found = discover(
        path,
        options,
        journal=journal,
        need_images=need_images,
        candidate=candidate,
        leave_out=None if leave_out is None else Path(leave_out),
    )
    if found.legend:
        options = options.model_copy(update={"legend": {**options.legend, **found.legend}})
    if not found.items:
        raise_all(found.problems)
        raise DiffosegError("holds no cases.", "Check the path.", path)
    name_patients(found, options.patient)
    _join_spellings(found)
    if options.cases is not None:
        keep_listed(found, Path(options.cases))
    if keep is not None:
        found.items[:] = keep(found.items)
    unreadable = len(found.problems)
    _report_repeated_ids(found, path)
    splits, origin = assign_splits(found, path, options)
    loader = Loader.of(found, options, path)
    for note in found.notes:
        log.info(note)
    warnings = tuple(found.warnings)
    if any(item.model_made for item in found.items):
        if real_only:
            loader, warning = leave_out_model_made(found, options, path)
            warnings += (warning,)
        else:
            log.info(
                f"The data holds {count_model_made(found)}. Each is used where its rater has no "
                "real mask, but none is ever scored against."
            )
    for warning in warnings:
        log.warning(warning)
    return Dataset(
        path,
        found.layout,
        loader.raters,
        [
            CaseFiles(
                item.id,
                item.patient,
                splits[item.patient],
                partial(loader, item),
                item.attributes,
                item.files,
                loader.drawn(item),
                item.series,
            )
            for item in found.items
        ],
        ranked=loader.ranked,
        lidc=loader.lidc,
        labels=found.labels,
        split_origin=origin,
        options=options,
        problems=tuple(found.problems),
        has_split_problems=len(found.problems) > unreadable,
        details={item.id: item.details for item in found.items if item.details},
        warnings=warnings,
        unused=found.unused,
        spellings=found.structures,
        skipped=found.skipped,
        observers_fix=found.observers_fix,
    )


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
    path, options = Path(path), options or DataOptions()
    found = discover(path, options, need_masks=False, whole_scans=whole_scans)
    name_patients(found, None)
    # What the layout could not open fails as one more case, so that the rest are written.
    broken = [
        Item(case_id(Path(problem.path or path).name), "", partial(refuse, problem))
        for problem in found.problems
    ]
    if not (items := found.items + broken):
        raise DiffosegError("holds no images that diffoseg reads.", "Check the path.", path)
    profile = profile_for(found.lidc if options.lidc is None else options.lidc)
    return [
        CaseFiles(
            name,
            item.patient,
            "test",
            partial(_image, item, name, options, profile, by_slice),
            item.attributes,
            item.files,
        )
        for name, item in zip(distinct(item.id for item in items), items, strict=True)
    ]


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


def _image(
    item: Item, name: str, options: DataOptions, profile: DataProfile, by_slice: bool
) -> Case:
    case = None
    image = item.images[0] if item.images and len(item.images) == 1 else None
    if by_slice and image and folder_of(image).is_dir():
        from diffoseg.data.reading.images import series_by_slice

        case = series_by_slice(image.files if isinstance(image, SeriesFiles) else image, options)
    case = case or item.read(options, False)
    warn_of(case.warnings)
    return replace(case, id=name, patient=item.patient, centred_crop=profile.centred_crops)


def _join_spellings(found: Found) -> None:
    patients, groups = Spellings("patient"), Spellings("group")
    for item in found.items:
        item.patient = patients.first(item.patient)
        item.attributes = {k: groups.first(v, within=k) for k, v in item.attributes.items()}
    found.warnings += patients.warnings() + groups.warnings()


def _report_repeated_ids(found: Found, path: Path) -> None:
    counts = Counter(item.id.casefold() for item in found.items)
    for name in dict.fromkeys(i.id for i in found.items if counts[i.id.casefold()] > 1):
        found.problems.append(
            DiffosegError(f"holds a duplicate of the case {name}.", "Remove or rename one.", path)
        )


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
