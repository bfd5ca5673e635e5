"""Learning a rater from examples, and keeping only as much as cross-validation supports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy import stats

from diffoseg.adaptation.examples import Example
from diffoseg.adaptation.fitting import evidence, fit
from diffoseg.adaptation.refining import Surroundings, surroundings, train_refiner
from diffoseg.model import Model
from diffoseg.named_raters.rater import NamedRater
from diffoseg.training.budget import Budget
from diffoseg.utils.console import progress

_MOST_FOLDS = 5
_FINAL_SHARE = 0.4
_NEVER_SEEN_TO_MISS = -2.0


@dataclass(frozen=True)
class Learnt:
    """A new rater, and how they were chosen.

    Attributes:
        kept: "nearest" (a known rater, unchanged), "outline" or "refined".
        nearest: The known rater with the best Dice on all the examples, or None if there is none.
        held_out: For "panel" and each of those three, each example's Dice when its fold was left
            out. It is empty if there is only one example.
    """

    rater: NamedRater
    kept: str
    nearest: str | None
    held_out: dict[str, np.ndarray]
    iterations: int


def folds_of(examples: Sequence[Example]) -> list[list[int]]:
    """By patient, or by case if they are all of one patient."""
    patients = list(dict.fromkeys(example.patient for example in examples))
    groups = [patients.index(e.patient) if patients[1:] else n for n, e in enumerate(examples)]
    folds = [
        [index for index, group in enumerate(groups) if group % _MOST_FOLDS == fold]
        for fold in range(_MOST_FOLDS)
    ]
    return [fold for fold in folds if 0 < len(fold) < len(examples)]


class Learner:
    """Fits three kinds of rater to any subset of the examples.

    Args:
        budget: Of the whole task. It is already running.
    """

    def __init__(
        self, examples: Sequence[Example], model: Model, budget: Budget, seed: int
    ) -> None:
        grid, known = model.grid, model.named_raters
        self._examples, self._grid, self._augment = examples, grid, model.config.augment
        self._budget, self._seed = budget, seed
        self._known: list[tuple[str | None, NamedRater]] = [*known.items()] or [
            (None, NamedRater(None))
        ]
        self._starts = list(examples[0].outlines)
        self._known_dice = np.array(
            [[e.dice(rater, grid) for _, rater in self._known] for e in examples]
        )
        self._evidence = [
            [evidence(outline, e.truth.numpy(), grid) for outline in e.outlines.values()]
            for e in examples
        ]

    def learn(self) -> Learnt:
        everything = list(range(len(self._examples)))
        held_out = self._cross_validate()
        kept = _simplest_that_is_best(held_out) if held_out else "outline"
        nearest, rater = self._nearest(everything)
        if kept != "nearest":
            rater = self._outline(everything)
        if kept == "refined":
            rater = self._refined(rater, everything, share=1)
        return Learnt(rater, kept, nearest, held_out, self._budget.done)

    def _cross_validate(self) -> dict[str, np.ndarray]:
        folds, count = folds_of(self._examples), len(self._examples)
        dice: dict[str, np.ndarray] = {}
        for done, fold in enumerate(progress(folds, "Cross-validating")):
            rest = [index for index in range(count) if index not in fold]
            each = (1 - _FINAL_SHARE) / len(folds)
            outline = self._outline(rest)
            raters = {
                "panel": NamedRater(None),
                "nearest": self._nearest(rest)[1],
                "outline": outline,
                "refined": self._refined(outline, rest, share=each / (1 - done * each)),
            }
            for name, rater in raters.items():
                scores = [self._examples[index].dice(rater, self._grid) for index in fold]
                dice.setdefault(name, np.zeros(count))[fold] = scores
        return dice

    def _nearest(self, chosen: list[int]) -> tuple[str | None, NamedRater]:
        return self._known[int(self._known_dice[chosen].mean(0).argmax())]

    def _outline(self, chosen: list[int]) -> NamedRater:
        by_start = zip(*(self._evidence[index] for index in chosen), strict=True)
        start, correction, misses = fit([reduce(add, own) for own in by_start], self._grid)
        if all(self._examples[index].truth.any() for index in chosen):
            # Clear lesions do not show who misses faint ones, so their shapes must not decide it.
            misses = min(misses, _NEVER_SEEN_TO_MISS)
        return NamedRater(self._starts[start], correction, misses)

    def _refined(self, outline: NamedRater, chosen: list[int], *, share: float) -> NamedRater:
        """`outline` with a refiner, trained on a `share` of what is left of the budget."""
        # The refiner learns from flipped patches, in which a shift has no one direction.
        correction, whole = replace(outline.correction, shift=()), self._budget
        around: list[Surroundings] = []
        for e in (self._examples[index] for index in chosen):
            mask = e.outlines[outline.start].mask
            around += surroundings(e.image, mask, e.truth, correction, self._grid)
        steps = None if whole.iterations is None else round(share * (whole.iterations - whole.done))
        if not around or steps == 0:
            return outline
        part = Budget(steps, share * (whole.seconds - whole.elapsed))
        refiner = train_refiner(around, self._grid, self._augment, part, self._seed)
        whole.done += part.done
        return replace(outline, correction=replace(correction, refiner=refiner))


def _simplest_that_is_best(dice: dict[str, np.ndarray]) -> str:
    """The outline has a prior that holds it back. The refiner must win by a standard error."""
    kept = "outline" if dice["outline"].mean() > dice["nearest"].mean() else "nearest"
    gain = dice["refined"] - dice[kept]
    return "refined" if gain.mean() > stats.sem(gain) else kept
