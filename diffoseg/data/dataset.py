"""Opening a data set of any layout as a list of cases, with their patients and splits."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.case_lists import keep_listed
from diffoseg.data.layouts.discovery import discover
from diffoseg.data.layouts.found import Found, Item, Journal, refuse
from diffoseg.data.layouts.patients import name_patients
from diffoseg.data.loader import Loader, count_model_made, leave_out_model_made
from diffoseg.data.options import DataOptions
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.data.reading.images import SeriesFiles, folder_of
from diffoseg.data.splits import SPLITS, assign_splits, split_named
from diffoseg.io.regions import check_combinable, label_name
from diffoseg.io.structures import is_slicers
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import Spellings, case_id, distinct
from diffoseg.utils.problems import raise_all, some, warn_of

Keep = Callable[[list[Item]], list[Item]]


@dataclass(frozen=True)
class Dataset:
    """A data set that has been found but not read.

    Attributes:
        ranked: The raters are ranks by mask size, smallest first, and not people.
        lidc: The images are LIDC crops.
        labels: The label values, where they are known without reading the masks.
        split_origin: Where the splits came from, in words.
        problems: What is wrong beyond any one case. `select` raises them; `survey` lists them.
        has_split_problems: Some of `problems` concern the cases' ids or splits.
        details: Further facts by case id, such as LIDC's characteristics.
        warnings: Which names were joined and what `real_only` has left out, for a report to repeat.
        unused: Finds the files that look like masks and that no case reads.
        spellings: The named structures, in order, each with how the files write it.
        skipped: What the files hold beside them, such as points.
        observers_fix: The setting that would make raters of words in the structures' names.
    """

    path: Path
    layout: str
    raters: tuple[str, ...]
    entries: list[CaseFiles]
    ranked: bool = False
    lidc: bool = False
    labels: tuple[int, ...] | None = None
    split_origin: str = ""
    options: DataOptions = field(default_factory=DataOptions)
    problems: tuple[DiffosegError, ...] = ()
    has_split_problems: bool = False
    details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unused: Callable[[], list[Path]] = list
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipped: Sequence[str] = ()
    observers_fix: str = ""

    @property
    def structures(self) -> tuple[str, ...]:
        return tuple(self.spellings)

    def structure_names(self, labels: Sequence[int] = ()) -> tuple[str, ...]:
        """The keys of each case's `by_structure`."""
        return self.structures or tuple(map(label_name, labels[1:]))

    def as_classes(self) -> Self:
        """The cases that a model can learn from: those where a rater drew every structure."""
        if not self.structures:
            return self
        check_combinable(self.structures)
        drawn = [(e, r, own) for e in self.entries for r, own in e.drawn.items()]
        lacking = [
            f"{rater} in {entry.id} ({some([n for n in self.structures if n not in own], 3)})"
            for entry, rater, own in drawn
            if len(own) < len(self.structures)
        ]
        whole = {entry.id for entry, _, own in drawn if len(own) == len(self.structures)}
        fix = "Choose the structures that they share with --set data.structures=A,B."
        if any(is_slicers(file) for file in files_of(self.entries)):
            legend = json.dumps({name: label for label, name in enumerate(self.structures, 1)})
            setting = shlex.quote(f"data.legend={legend}")
            fix += f" If an unpainted segment means that there is none, pass --set {setting}."
        if drawn and not whole:
            cause = f"no rater drew every structure in any case. Missing: {some(lacking, 4)}."
            raise DiffosegError(cause, fix, self.path)
        if lacking:
            log.warning(
                f"A missing structure is not an empty one, so readings that lack one are left out "
                f"({len(lacking)}): {some(lacking, 4)}. {fix}"
            )
        return replace(self, entries=[e for e in self.entries if e.id in whole or not e.drawn])

    @property
    def profile(self) -> DataProfile:
        return profile_for(self.lidc)

    def select(self, split: str | None) -> list[CaseFiles]:
        """The cases of "train", "val" or "test", which may be none, or all for "all" or None."""
        raise_all(self.problems)
        if split is None or split == "all":
            return list(self.entries)
        wanted = split_named(split)
        if wanted is None:
            raise DiffosegError(f"{split!r} is not a split.", suggest(split, (*SPLITS, "all")))
        return [entry for entry in self.entries if entry.split == wanted]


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
