"""What the training data is like: the facts that a model keeps, and those that rules ask for."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Self

import numpy as np

from diffoseg.data.dataset import Dataset
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.data.validation.survey import CaseStats, Survey
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Settings

_FEW_CASES, _FEWEST_CASES = 1000, 30
# A network of vessels is one object, but spans many times its own thickness.
_SPANS = 20
_CROWDED = 0.005
_FEW_OBJECTS = 4
# Raters who add or leave out whole parts cross once at most. Real panels cross 9 times or more.
_CROSSINGS = 3
_RARE = 0.1
_FEWEST_PAIRS = 8


class DatasetFingerprint(Settings):
    """What the training data was like.

    Attributes:
        raters: The panel, in the order of the prompts.
        labels: The user's label value for each class.
        intensities: The lowest and highest stored intensity.
        smallest_peak: The least that any image's largest absolute intensity was.
        spacing: The median pixel size along the model's axes, assumed for input that states none.
        physical: Whether that size is in millimetres.
        largest_shape: The largest image along the model's axes.
        priors: The channels of `data.prior`.
    """

    layout: str
    lidc: bool
    channels: int
    raters: tuple[str, ...]
    labels: tuple[int, ...]
    intensities: tuple[float, float]
    smallest_peak: float
    spacing: tuple[float, ...]
    physical: bool
    largest_shape: tuple[int, ...]
    priors: int = 0

    @property
    def profile(self) -> DataProfile:
        return profile_for(self.lidc)


@dataclass(frozen=True)
class DataSummary:
    """The `data` of a rule for `auto`. It knows the training cases alone.

    Attributes:
        cases: Each one's figures, such as its `shape` and its `raters`.
        dims: The model's spatial axes.
        backbone: The user's own, which no setting can hold.
        on_gpu: Whether it is a CUDA device that trains.
    """

    cases: Sequence[CaseStats]
    fingerprint: DatasetFingerprint
    dims: int
    backbone: BackboneFactory | None = None
    on_gpu: bool = False

    @classmethod
    def of(
        cls, cohort: Dataset, survey: Survey, dims: int, backbone: BackboneFactory | None = None
    ) -> Self:
        cases = [case for case in survey.cases if case.split == "train"]
        if not cases:
            raise DiffosegError(
                "no patient is in the train split.", "Put some there in splits.csv.", cohort.path
            )
        if all(case.box is None for case in cases):
            raise DiffosegError(
                "every training mask is empty, so there is nothing to learn.",
                "Check that the masks were exported with their labels.",
                cohort.path,
            )
        if dims > survey.spatial_dims:
            raise DiffosegError(
                "the images are 2-D, but input.spatial_dims is 3.", "Leave it at 2.", cohort.path
            )
        scaled = cohort.profile.centred_crops
        lows = [0.0] if scaled else [min(case.minimum) for case in cases]
        highs = [255.0] if scaled else [max(case.maximum) for case in cases]
        measured = [case for case in cases if case.physical]
        spacing = np.median([case.spacing[-dims:] for case in measured or cases], axis=0)
        seen = {rater for case in cases for rater in case.raters}
        fingerprint = DatasetFingerprint(
            layout=cohort.layout,
            lidc=cohort.lidc,
            channels=survey.channels,
            raters=tuple(rater for rater in cohort.raters if rater in seen),
            labels=survey.labels,
            intensities=(min(lows), max(highs)),
            smallest_peak=min(max(-low, high) for low, high in zip(lows, highs, strict=True)),
            spacing=tuple(round(float(size), 6) for size in spacing),
            physical=bool(measured),
            largest_shape=np.max([case.shape[-dims:] for case in survey.cases], axis=0).tolist(),
            priors=cases[0].priors,
        )
        return cls(cases, fingerprint, dims, backbone)

    @cached_property
    def marked(self) -> list[CaseStats]:
        """The cases in which anyone marked anything."""
        return [case for case in self.cases if case.box]

    @cached_property
    def extents(self) -> np.ndarray:
        """(marked cases, the images' axes): the sides of each lesion's box, in its own pixels."""
        return np.array([[side.stop - side.start for side in c.box] for c in self.cases if c.box])

    @property
    def centred_crops(self) -> bool:
        """Whether each image is a crop around one lesion, as LIDC's are."""
        return self.fingerprint.profile.centred_crops

    @property
    def scarce(self) -> bool:
        return len(self.cases) < _FEW_CASES and not self.centred_crops

    @property
    def few_crops(self) -> bool:
        return len(self.cases) < _FEW_CASES and self.centred_crops

    @property
    def few_objects(self) -> bool:
        """Whether a network would soon know every object by heart."""
        pictures = all(len(case.shape) == 2 for case in self.cases)
        few = self.scarce and len(self.cases) < _FEWEST_CASES
        return pictures and few and not self.many_objects

    @property
    def thin_objects(self) -> bool:
        """Whether in most images a typical object is long and thin."""
        return _most([c.object_size > _SPANS * c.thickness ** len(c.shape) for c in self.marked])

    @property
    def several_objects(self) -> bool:
        """Whether in most images the box of all masks is no single object's."""
        return _most([case.objects > 1 for case in self.marked])

    @property
    def many_objects(self) -> bool:
        """Whether most images hold more objects than a set of organs, or one with thin branches."""
        many = _most([c.objects > max(_FEW_OBJECTS, 2 * len(c.spans)) for c in self.marked])
        return not self.centred_crops and (many or self.thin_objects)

    @property
    def crowded(self) -> bool:
        """Whether patches from anywhere meet enough objects. Aiming at them would bias the vote."""
        cover = np.mean([case.union_size / math.prod(case.shape) for case in self.cases])
        return self.many_objects and bool(cover > _CROWDED)

    @cached_property
    def paired(self) -> bool:
        """Whether some structure keeps to one side of another, as paired organs do."""
        before = defaultdict(list)
        for case in self.cases:
            for (one, own), (other, theirs) in permutations(case.spans.items(), 2):
                # Their boxes may overlap, as those of the lungs do.
                apart = (own.mean(1) < theirs[:, 0]) & (own[:, 1] < theirs.mean(1))
                before[one, other].append(apart)
        least = min(len(self.marked), _FEWEST_PAIRS)
        if any(len(own) >= least and np.mean(own, 0).max() >= 0.9 for own in before.values()):
            return True
        # Where each case has only one of the pair, they keep to opposite halves of the image.
        halves = defaultdict(list)
        for case in self.cases:
            for name, own in case.spans.items():
                halves[name].append(np.sign(own - np.divide(case.shape[-2:], 2)[:, None]).mean(1))
        usual = [np.mean(own, 0) for own in halves.values() if 2 * len(own) >= least > 2]
        return bool(usual) and bool((np.ptp(usual, axis=0) >= 1.8).any())

    @property
    def misses(self) -> float:
        """The share of cases in which the model sees an empty mask, as it does among slices."""
        return float(np.mean([bool(c.empty) or len(c.shape) > self.dims for c in self.cases]))

    @property
    def differ_locally(self) -> bool:
        """Whether raters choose object by object, or cross each other's outlines many times."""
        cross = bool(np.median([case.crossings for case in self.marked]) >= _CROSSINGS)
        in_pieces = _most([case.objects > max(len(case.spans), 1) for case in self.marked])
        chosen = in_pieces or self.thin_objects
        return not self.centred_crops and (chosen or (cross and self.misses < _RARE))


def _most(flags: Sequence[bool]) -> bool:
    return bool(np.mean(flags) > 0.5)
