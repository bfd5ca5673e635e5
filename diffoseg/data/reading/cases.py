"""The one path from a case's files to a `Case`, and which raters it then has."""

from dataclasses import replace
from functools import partial

from diffoseg.data.case import Case, CaseFiles, SeriesFiles, folder_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import assemble, read_files, series_by_slice
from diffoseg.data.reading.structures import read_structures
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.problems import raise_all, warn_of


def read_case(
    files: CaseFiles, options: DataOptions, structures: tuple[str, ...] = (), *, masks: bool = True
) -> Case:
    """With the raters' names as the files have them. `structures` are the whole data set's."""
    raise_all(files.problems)
    if files.sources:
        return assemble(*files.sources(masks), options, masks)
    if structures:
        return read_structures(files, structures, options)
    return read_files(files.images, {each.rater: each.path for each in files.used}, options, masks)


def read_image(files: CaseFiles, options: DataOptions, centred: bool, by_slice: bool) -> Case:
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
    if real_only := real_only and count > 0:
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
