"""Opening a data set of any layout: its cases, their patients and splits, and how each is read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from diffoseg.data.case import Case, CaseFiles, SeriesFiles, folder_of
from diffoseg.data.case_lists import join_attributes, keep_listed
from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts.discovery import Journal, Search, discover
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.data.raters import name_raters
from diffoseg.data.reading.images import assemble, read_files, series_by_slice
from diffoseg.data.reading.priors import read_prior
from diffoseg.data.reading.structures import read_structures
from diffoseg.data.splits import assign_splits, join_spellings, name_patients
from diffoseg.utils.console import counted, log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id, distinct
from diffoseg.utils.problems import raise_all, some, warn_of
from diffoseg.utils.settings import Overrides

if TYPE_CHECKING:
    from torch.utils.data import Dataset as TorchDataset

Keep = Callable[[list[CaseFiles]], list[CaseFiles]]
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
    options = options or DataOptions()
    dataset = discover(Search(_path(path), options, journal, leave_out, need_images=need_images))
    name_raters(dataset, candidate)
    if not dataset.entries:
        raise_all(dataset.problems)
        raise DiffosegError("holds no cases.", "Check the path.", path)
    name_patients(dataset, options.patient)
    join_attributes(dataset)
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
    dataset = discover(Search(_path(path), options, need_masks=False, whole_scans=whole_scans))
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
    return [replace(c, load=partial(_read_image, c, options, centred, by_slice)) for c in cases]


def _path(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        fix = "Give a path. Only train, evaluate and score also take a dataset."
        raise DiffosegError(f"the data is a {type(path).__name__}.", fix)
    return Path(path)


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

    A path brings neither `options` nor `cases`, the count of each id. The rest is for `open_data`.
    """

    path: Path
    options: DataOptions | None = None
    real_only: bool = False
    cases: Counter[str] | None = None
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
        return replace(whole._source, cases=Counter(item["case"].id for item in items))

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


def read_case(
    files: CaseFiles, options: DataOptions, structures: tuple[str, ...] = (), *, masks: bool = True
) -> Case:
    """With the raters' names as the files have them. `structures` are the whole data set's."""
    raise_all(files.problems)
    if files.sources:
        return assemble(*files.sources(masks), options, masks)
    if structures:
        case = read_structures(files, structures, options)
    else:
        case = read_files(files.images, {e.rater: e.path for e in files.used}, options, masks)
    return replace(case, prior=read_prior(files.prior, case, options)) if files.prior else case


def _read_image(files: CaseFiles, options: DataOptions, centred: bool, by_slice: bool) -> Case:
    """A case to predict on. `by_slice` lets a DICOM series be decoded as `Case.block` asks."""
    case, images = None, files.images
    if by_slice and len(images) == 1 and folder_of(image := images[0]).is_dir():
        case = series_by_slice(image.files if isinstance(image, SeriesFiles) else image, options)
    case = case or read_case(files, options, masks=False)
    warn_of(case.warnings)
    return replace(case, id=files.id, patient=files.patient, centred_crop=centred)


def choose_raters(dataset: Dataset, *, real_only: bool = False) -> None:
    """Make each case load with the raters that the settings ask for."""
    options = dataset.options
    raters, sorts = _panel(dataset, dataset.raters)
    for name in options.raters:
        if name not in raters:
            cause = f"has no rater {name!r} (data.raters)."
            raise DiffosegError(cause, suggest(name, raters), dataset.path)
    count = sum(len(case.raters(model_made=True)) for case in dataset.entries)
    if real_only := real_only and (count > 0 or any(case.source for case in dataset.entries)):
        real = {rater for case in dataset.entries for rater in case.raters(model_made=False)}
        raters, sorts = _panel(dataset, tuple(name for name in dataset.raters if name in real))
    elif count:
        dataset.notes.append(
            f"The data holds {counted(count, 'model-made mask')}. Each is used where its rater has "
            "no real mask, but none is ever scored against."
        )
    dataset.raters = tuple(r for r in dict.fromkeys(options.raters or raters) if r in raters)
    dataset.ranked = dataset.ranked if options.rank is None else options.rank
    if real_only:
        _leave_out_model_made(dataset, real if sorts else set(dataset.raters), count)
    # Ranks come from the whole panel, so they are chosen after reading.
    reading = options.model_copy(update={"raters": ()}) if sorts else options
    load = partial(_load, replace(dataset, entries=[], unused=None, options=reading), sorts)
    for at, case in enumerate(dataset.entries):
        # Left out before ranking, so that they do not even decide a real mask's rank.
        case.outlines = [each for each in case.outlines if not (real_only and each.model_made)]
        read = [each for each in case.outlines if sorts or each.rater in dataset.raters]
        dataset.entries[at] = replace(case, outlines=read, load=partial(load, case))


def _panel(dataset: Dataset, raters: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
    """The names that `raters` go by, and whether those are ranks that sorting must give."""
    ranked = dataset.ranked if dataset.options.rank is None else dataset.options.rank
    if not ranked or (dataset.ranked and all(name.startswith("rank") for name in raters)):
        return raters, False
    return tuple(f"rank{place}" for place in range(1, len(raters) + 1)), True


def _leave_out_model_made(dataset: Dataset, wanted: set[str], masks: int) -> None:
    kept = [
        case
        for case in dataset.entries
        if case.raters(model_made=False) & wanted or not case.raters(model_made=True)
        if not case.source  # Even with someone's mask on it, its image is not real.
    ]
    if not (kept and dataset.raters):
        raise DiffosegError(
            "has only model-made masks, and those are never taken as the truth.",
            f"Give data, or raters, with masks that people drew. {dataset.machines_fix}".strip(),
            dataset.path,
        )
    warning = f"Left out: {counted(masks, 'model-made mask')}"
    if lost := len(dataset.entries) - len(kept):
        warning += f", and {counted(lost, 'case')} with no real mask"
    dataset.warnings.append(f"{warning}. Only real masks count here.")
    dataset.entries = kept


def _load(dataset: Dataset, sorts: bool, files: CaseFiles) -> Case:
    """`dataset` has no cases, or each would take all the others to a worker."""
    case = read_case(files, dataset.options, dataset.structures)
    names = {name: name for name in case.raters}
    if sorts:
        by_size = sorted(names, key=case.size_of)
        names = {f"rank{place}": name for place, name in enumerate(by_size, 1)}
    if not (names := {rater: names[rater] for rater in dataset.raters if rater in names}):
        fix = "Add a mask, or move the case out of the data set."
        raise DiffosegError("has no mask by any rater.", fix, case.path)
    made = {each.rater for each in files.used if each.model_made}
    return replace(
        case.with_raters(names),
        id=files.id,
        patient=files.patient,
        model_made=frozenset(rater for rater, name in names.items() if name in made),
        centred_crop=dataset.profile.centred_crops,
    )
