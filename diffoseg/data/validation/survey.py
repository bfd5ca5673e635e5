"""Reading every case once, to find all problems and the figures that settings derive from."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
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


@dataclass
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

    labels: tuple[int, ...] = (0,)
    channels: int = 0
    spatial_dims: int = 0
    cases: list[CaseStats] = field(default_factory=list)
    problems: list[DiffosegError] = field(default_factory=list)
    across_cases: list[Clash] = field(default_factory=list)
    unreadable: dict[str, list[DiffosegError]] = field(default_factory=dict)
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
    found, paths = Survey(), dict[str, Path]()
    cases = found.cases
    warnings: list[DiffosegError] = []
    usage, clashes = LabelUsage(), Clashes(duplicates=not dataset.options.allow_duplicates)
    copies = Copies()
    for entry in progress(dataset.entries if entries is None else entries, "Checking"):
        with collect(found.unreadable.setdefault(entry.id, [])):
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
    found.channels, odd = _usual([len(case.mean) for case in imaged], imaged, paths, _CHANNELS)
    if imaged:
        cause, fix = "has no image.", "Only check, raters and score can use it."
        warnings += [DiffosegError(cause, fix, paths[c.id]) for c in cases if not c.has_image]
    found.spatial_dims, odd_dims = _usual([len(c.shape) for c in cases], cases, paths, _DIMENSIONS)
    found.labels, found.legend, found.copies = usage.labels, clashes.legend, copies.found()
    found.across_cases = across = clashes.found(named=bool(dataset.options.legend))
    across += [Clash(each, frozenset(paths)) for each in usage.problems(dataset)]
    if mixed:
        warnings += [clash.problem for clash in odd + odd_dims]
    else:
        across += odd + odd_dims
    found.problems += chain(dataset.problems, *found.unreadable.values())
    found.problems += [each.problem for each in across]
    if cases and not found.problems and found.labels == (0,) and entries is None:
        found.problems = [DiffosegError("every mask is empty.", "Export them again.", dataset.path)]
    usage.warn(of_labels=not dataset.structures)
    found.unused = dataset.unused() if dataset.unused else []
    cause = "looks like a mask, but is not used."
    fix = "`diffoseg check` lists all such files. To use one, save it as the other masks are."
    warnings += [DiffosegError(cause, fix, path) for path in found.unused]
    found.warnings = [*warn_of(warnings), *found.copies]
    for line in found.copies:
        log.warning(line)
    return found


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
