"""Reading every case once, to find all problems and the figures that settings derive from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.reading.masks import MAX_CLASSES
from diffoseg.data.validation.across_cases import Clash, Clashes, LabelUsage
from diffoseg.data.validation.copies import Copies
from diffoseg.data.validation.statistics import CaseStats, measure
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, warn_of

_CHANNELS = (
    "has {} channels, but most cases have {}.",
    "Give all cases the same channels. For grey pictures among colour ones, save them as RGB and "
    "pass --set data.channels=3.",
)
_DIMENSIONS = (
    "is {}-D, but most cases are {}-D.",
    "Keep slices and volumes in separate data sets.",
)


@dataclass(frozen=True)
class Survey:
    """What a data set holds.

    Attributes:
        labels: The user's label values, rising from 0.
        cases: The cases that could be read.
        across_cases: Those of `problems` that only show between cases, with the cases' ids.
        unreadable: Those of `problems` that one case has, by its id.
        unused: The files that look like masks and that no case reads.
        warnings: Where a file could be read in two ways, and which was taken.
        legend: The names that the files give each label.
        copies: The raters whose outlines are identical, and where.
    """

    labels: tuple[int, ...]
    channels: int
    spatial_dims: int
    cases: list[CaseStats]
    problems: list[DiffosegError]
    across_cases: Sequence[Clash] = ()
    unreadable: Mapping[str, Sequence[DiffosegError]] = field(default_factory=dict)
    unused: Sequence[Path] = ()
    warnings: Sequence[str] = ()
    legend: Mapping[int, set[str]] = field(default_factory=dict)
    copies: Sequence[str] = ()

    def raise_problems(self) -> None:
        """Raise one error that lists every problem, if there is any."""
        raise_all(self.problems)

    def raise_if_cases_clash(self) -> None:
        """For a command that goes on past a broken case, but must not copy a clash."""
        if self.across_cases:
            self.raise_problems()


def survey(
    dataset: Dataset,
    entries: Sequence[CaseFiles] | None = None,
    *,
    check: Callable[[Case], object] | None = None,
    mixed: bool = False,
    as_classes: bool = False,
) -> Survey:
    """Read `entries`, or the whole data set, one case at a time.

    Args:
        check: Raises a further problem of one case.
        mixed: Cases may differ in their channels and dimensions.
        as_classes: Take each combination of named structures as a label, and not all as one.
    """
    cases: list[CaseStats] = []
    paths: dict[str, Path] = {}
    unreadable: dict[str, list[DiffosegError]] = defaultdict(list)
    warnings: list[DiffosegError] = []
    usage, clashes = LabelUsage(), Clashes(duplicates=not dataset.options.allow_duplicates)
    copies = Copies()
    for entry in progress(dataset.entries if entries is None else entries, "Checking"):
        with collect(unreadable[entry.id]):
            read = entry.load()
            case = replace(read, masks=dict(read.masks)) if as_classes else read.merged()
            cases.append(measure(case, entry.split))
            paths[entry.id] = case.path
            warnings += case.warnings
            usage.add(case)
            if not dataset.ranked:  # Ranks are neighbours in size, and no people.
                copies.add(read)
            clashes.add(case, is_blank=cases[-1].minimum == cases[-1].maximum)
            del case  # Or more large volumes would be held than are needed.
            if check is not None:
                check(read)
            del read

    imaged = [case for case in cases if case.has_image]
    channels, odd = _usual([len(case.mean) for case in imaged], imaged, paths, _CHANNELS)
    if imaged:
        cause, fix = "has no image.", "Only check, raters and score can use it."
        warnings += [DiffosegError(cause, fix, paths[c.id]) for c in cases if not c.has_image]
    spatial_dims, odd_dims = _usual([len(case.shape) for case in cases], cases, paths, _DIMENSIONS)
    across, values = clashes.found(named=bool(dataset.options.legend)), usage.labels
    if not dataset.structures:
        across += [Clash(each, frozenset(paths)) for each in usage.problems(dataset.path)]
    if mixed:
        warnings += [clash.problem for clash in odd + odd_dims]
    else:
        across += odd + odd_dims
    if len(values) > MAX_CLASSES:
        cause = f"the masks hold {len(values)} labels, over the limit of {MAX_CLASSES}."
        fix = "Label classes, not single objects."
        if dataset.structures:
            cause = (
                f"the structures overlap in {len(values)} ways, over the limit of {MAX_CLASSES}."
            )
            fix = "Choose fewer with --set data.structures=A,B."
        problem = DiffosegError(cause, fix, dataset.path)
        across.append(Clash(problem, frozenset(paths)))
    problems = [*dataset.problems, *chain(*unreadable.values()), *(each.problem for each in across)]
    if cases and not problems and values == (0,) and entries is None:
        problems.append(DiffosegError("every mask is empty.", "Export them again.", dataset.path))
    usage.warn(of_labels=not dataset.structures)
    unused = dataset.unused() if dataset.unused else []
    cause = "looks like a mask, but is not used."
    fix = "`diffoseg check` lists all such files. To use one, save it as the other masks are."
    told = warn_of([*warnings, *(DiffosegError(cause, fix, path) for path in unused)])
    for line in copies.found():
        log.warning(line)
        told.append(line)
    return Survey(
        values,
        channels,
        spatial_dims,
        cases,
        problems,
        across,
        unreadable,
        unused,
        told,
        clashes.legend,
        copies.found(),
    )


def _usual(
    counts: list[int], cases: list[CaseStats], paths: dict[str, Path], message: tuple[str, str]
) -> tuple[int, list[Clash]]:
    """The commonest count, and a problem for each case with another."""
    usual = Counter(counts).most_common(1)[0][0] if counts else 0
    cause, fix = message
    return usual, [
        Clash(DiffosegError(cause.format(count, usual), fix, paths[case.id]), frozenset([case.id]))
        for count, case in zip(counts, cases, strict=True)
        if count != usual
    ]
