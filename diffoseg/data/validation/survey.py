"""Reading every case once, to find all problems and the figures that settings derive from."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.validation.across_cases import Clash, Clashes, Copies, LabelUsage
from diffoseg.utils.boxes import Box, bounding_box, shifted
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, warn_of

_MAX_SAMPLE = 2**20
# As a fraction of the largest piece.
_SPECK = 0.05
_RATERS_COMPARED = 4
_FOREGROUND_QUANTILES = np.array([0.005, 0.995])
_CHANNELS = (
    "has {} channels, but most cases have {}.",
    "Give all cases the same channels. For grey pictures among colour ones, save them as RGB and "
    "pass --set data.channels=3.",
)
_DIMENSIONS = (
    "is {}-D, but most cases are {}-D.",
    "Keep slices and volumes in separate data sets.",
)


class CaseStats:
    """A case in a few numbers, cheap enough to take for every slice of a large data set.

    Args:
        of_lesions: Without it, the masks count as marking nothing. Measuring them takes longest.

    Attributes:
        minimum, maximum, std: Of each channel.
        foreground_range: The 0.5 and 99.5 percentiles under the union of the masks.
        box: The bounding box of the union of the masks.
        disputed_size: Pixels on which the raters differ.
        largest_disputed_slice: The most of them in one slice.
        empty: The raters whose mask is empty.
        objects: The connected pieces of the union, leaving out specks.
        object_size: Their median count of pixels.
        thickness: Four times the union's area over its outline, in plane: a disc's diameter.
        crossings: Of two raters, in how many separate places each marks what the other does not.
            It is 0 if their masks are nested. Of a volume, the lesion's middle slice counts.
        spans: The first and last row and column of each structure, or of each of several labels.
    """

    def __init__(self, case: Case, split: str, *, of_lesions: bool = True) -> None:
        self.id, self.patient, self.path, self.split = case.id, case.patient, case.path, split
        self.shape, self.has_image = case.image.shape[1:], case.has_image
        self.priors = 0 if case.prior is None else len(case.prior)
        self.spacing, self.physical = case.geometry.spacing, case.geometry.physical
        self.raters, self.model_made = tuple(case.masks), case.model_made
        self.empty = tuple(rater for rater, mask in case.masks.items() if not mask.any())
        pixels = case.image.reshape(len(case.image), -1) if case.has_image else np.zeros((1, 1))
        self.minimum = tuple(map(float, pixels.min(axis=1)))
        self.maximum = tuple(map(float, pixels.max(axis=1)))
        self.std = tuple(_sample(pixels).astype(np.float64).std(axis=1).tolist())
        union = np.zeros(self.shape, bool)
        for mask in case.masks.values() if of_lesions else ():
            np.logical_or(union, mask, out=union)
        self.union_size = int(np.count_nonzero(union))
        self.box = box = bounding_box(union) if self.union_size else None
        self.foreground_range: tuple[tuple[float, float], ...] | None = None
        self.disputed_size = self.largest_disputed_slice = self.objects = 0
        self.object_size = self.thickness = self.crossings = 0.0
        self.spans: dict[str | int, np.ndarray] = {}
        if box is not None:
            self._find_spans(case, box)
            inside = np.sort(_sample(case.image[:, *box][:, union[box]]), axis=1)
            ends = inside[:, np.rint(_FOREGROUND_QUANTILES * (inside.shape[1] - 1)).astype(int)]
            self.foreground_range = tuple((float(low), float(high)) for low, high in ends)
            self._compare_raters([mask[box] for mask in case.masks.values()])
            self._measure_objects(union[box])

    def _find_spans(self, case: Case, box: Box) -> None:
        boxes: dict[str | int, Box] = {}
        for own in case.structures.values():
            boxes |= {name: region.box for name, region in own.items() if region.inside.size}
        for mask in () if case.structures else case.masks.values():
            if mask[box].max() > 1:
                found = ndimage.find_objects(mask[box])
                boxes |= {k: shifted(own, box) for k, own in enumerate(found, 1) if own}
        for name, own_box in boxes.items():
            self.spans[name] = np.array([(side.start, side.stop - 1) for side in own_box[-2:]])

    def _compare_raters(self, masks: list[np.ndarray]) -> None:
        disputed = np.zeros(masks[0].shape, bool)
        for mask in masks[1:]:
            disputed |= mask != masks[0]
        slices = disputed if disputed.ndim == 3 else disputed[None]
        by_slice = [int(np.count_nonzero(each)) for each in slices]
        self.disputed_size, self.largest_disputed_slice = sum(by_slice), max(by_slice)
        planes = [(m[len(m) // 2] if m.ndim == 3 else m) > 0 for m in masks[:_RATERS_COMPARED]]
        counts = [
            min(ndimage.label(own, np.ones((3, 3)))[1] for own in (first > second, second > first))
            for first, second in pairwise(planes)
        ]
        self.crossings = sum(counts) / max(len(counts), 1)

    def _measure_objects(self, marked: np.ndarray) -> None:
        pieces = ndimage.label(marked, np.ones((3,) * marked.ndim))[0]
        sizes = np.bincount(pieces[marked])[1:]
        sizes = sizes[sizes >= _SPECK * sizes.max()]
        self.objects, self.object_size = len(sizes), float(np.median(sizes))
        edges = sum(
            np.count_nonzero(np.diff(marked, axis=axis, prepend=False, append=False))
            for axis in (-2, -1)
        )
        # Pixel edges overstate a round outline by 4 / pi.
        self.thickness = 16 / np.pi * self.union_size / edges


def _sample(pixels: np.ndarray) -> np.ndarray:
    # An odd stride does not fall on the same few columns of a power-of-two image.
    return pixels[:, :: pixels.shape[1] // _MAX_SAMPLE | 1]


class Survey:
    """What `entries`, or the whole data set, are found to hold, read one case at a time.

    Args:
        check: Raises a further problem of one case.
        mixed: It is for scoring, where cases may differ in their channels and dimensions, and no
            setting derives from the lesions.
        as_classes: Take each combination of named structures as a label, and not all as one.
        title: Of the progress bar.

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

    def __init__(
        self,
        dataset: Dataset,
        entries: Sequence[CaseFiles] | None = None,
        *,
        check: Callable[[Case], object] | None = None,
        mixed: bool = False,
        as_classes: bool = False,
        title: str = "Checking",
    ) -> None:
        self.cases = cases = list[CaseStats]()
        self.unreadable: dict[str, list[DiffosegError]] = {}
        warnings: list[DiffosegError] = []
        usage, clashes, copies = LabelUsage(), Clashes(), Copies()
        for entry in progress(dataset.entries if entries is None else entries, title):
            with collect(self.unreadable.setdefault(entry.id, [])):
                read = entry.load()
                case = replace(read, masks=dict(read.masks)) if as_classes else read.merged()
                cases.append(CaseStats(case, entry.split, of_lesions=not mixed))
                warnings += case.warnings
                usage.add(case)
                if not dataset.ranked:  # Ranks are neighbours in size, and no people.
                    copies.add(read)
                clashes.add_legend(case)
                if cases[-1].minimum != cases[-1].maximum and not dataset.options.allow_duplicates:
                    clashes.add_image(case)
                del case  # Or more large volumes would be held than are needed.
                if check is not None:
                    check(read)
                del read

        if imaged := [case for case in cases if case.has_image]:
            cause, fix = "has no image.", "Only check, raters and score can use it."
            warnings += [DiffosegError(cause, fix, c.path) for c in cases if not c.has_image]
        self.channels, odd = _usual({case: len(case.std) for case in imaged}, *_CHANNELS)
        self.spatial_dims, odd_dims = _usual({c: len(c.shape) for c in cases}, *_DIMENSIONS)
        self.labels, self.legend, self.copies = usage.labels, clashes.legend, copies.found()
        self.across_cases = across = clashes.found(named=bool(dataset.options.legend))
        across += [Clash(each, frozenset(c.id for c in cases)) for each in usage.problems(dataset)]
        if mixed:
            warnings += [clash.problem for clash in odd + odd_dims]
        else:
            across += odd + odd_dims
        self.problems = [*dataset.problems, *chain(*self.unreadable.values())]
        self.problems += [each.problem for each in across]
        if cases and not self.problems and self.labels == (0,) and entries is None:
            cause, fix = "every mask is empty.", "Export them again."
            self.problems.append(DiffosegError(cause, fix, dataset.path))
        usage.warn(of_labels=not dataset.structures)
        self.unused = dataset.unused() if dataset.unused else []
        cause = "looks like a mask, but is not used."
        fix = "`diffoseg check` lists all such files. To use one, save it as the other masks are."
        warnings += [DiffosegError(cause, fix, path) for path in self.unused]
        self.warnings = [*warn_of(warnings), *self.copies]
        for line in self.copies:
            log.warning(line)

    def raise_problems(self) -> None:
        raise_all(self.problems)

    def raise_if_cases_clash(self) -> None:
        """For a command that goes on past a broken case, but must not copy a clash."""
        if self.across_cases:
            self.raise_problems()


def _usual(counts: dict[CaseStats, int], cause: str, fix: str) -> tuple[int, list[Clash]]:
    """The commonest count, and a problem for each case with another."""
    usual = Counter(counts.values()).most_common(1)[0][0] if counts else 0
    return usual, [
        Clash(DiffosegError(cause.format(count, usual), fix, case.path), frozenset([case.id]))
        for case, count in counts.items()
        if count != usual
    ]
