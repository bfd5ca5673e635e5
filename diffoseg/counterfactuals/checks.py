"""Whether to trust a generator's cases: composition, effectiveness and reversibility."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffoseg.counterfactuals.cohort import Cohort
from diffoseg.counterfactuals.editing import Editor
from diffoseg.counterfactuals.examples import shares_by_rarity
from diffoseg.counterfactuals.probes import Probe, measurements
from diffoseg.counterfactuals.requests import Request
from diffoseg.counterfactuals.variables import encoded
from diffoseg.counterfactuals.window import View
from diffoseg.data.case import Case
from diffoseg.evaluation.measures import Estimate
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.utils.console import progress

MEASURED, REPEATED = 200, 24
_ROUNDS = 10
_FEWEST_KNOWN = 5


def evenly(requests: Sequence[Request], count: int) -> list[Request]:
    """So that none is picked. A shuffle, since groups may take turns."""
    order = np.random.default_rng(0).permutation(len(requests))
    return [requests[index] for index in order[:count]]


def _mean(
    patients: Sequence[str], values: np.ndarray, weights: np.ndarray | None = None
) -> Estimate:
    counts = np.ones(len(values)) if weights is None else weights
    return Bootstrap(patients, (values * counts)[:, None], counts[:, None]).estimate(0)


@dataclass(frozen=True)
class Checks:
    cohort: Cohort
    editor: Editor
    make: Callable[[Request], Case]

    def effectiveness(self, requests: Sequence[Request]) -> dict[str, Any]:
        """By variable, a probe's mean error on the `made` cases against what was asked for.

        Beside it is the error on their `unedited` sources, and on `real` cases against their own.
        """
        cohort, some, found = self.cohort, evenly(requests, MEASURED), {}
        made = np.array([measurements(self.make(each)) for each in progress(some, "Measuring")])
        sources, asked = [each.source for each in some], np.array([each.new for each in some])
        patients = [cohort.patients[source] for source in sources]
        variables = self.editor.record.variables
        shares = shares_by_rarity(encoded(variables, cohort.values)) ** 2
        for index, variable in enumerate(variables):
            if (~np.isnan(known := cohort.known[:, index])).sum() < _FEWEST_KNOWN:
                continue
            probe = Probe(variable, cohort.measured, known, cohort.patients, shares)
            after, before = (
                probe.error(probe(each), asked[:, index])
                for each in (made, cohort.measured[sources])
            )
            found[variable.name] = {
                "made": _mean(patients, after),
                "unedited": _mean(patients, before),
                "gain": _mean(patients, before - after),
                "real": _mean(probe.patients, probe.errors, probe.weights),
            }
        return found

    def distances(self, requests: Sequence[Request]) -> dict[str, Any]:
        """From the source: after edits that change nothing, an edit, and its undoing."""
        some, rows, edited = evenly(requests, REPEATED), [], self.editor.edited
        for request in progress(some, "Editing back and forth"):
            source, rng = self.cohort.training[request.source].load(), np.random.default_rng(0)
            first = last = edited(source, request.old, request.old, rng)
            for _ in range(_ROUNDS - 1):
                last = edited(last, request.old, request.old, rng)
            there = edited(source, request.old, request.new, rng)
            back = edited(there, request.new, request.old, rng)
            rows.append([self._distance(source, each) for each in (first, last, there, back)])
        patients = [self.cohort.patients[each.source] for each in some]
        names = ("composition_1", f"composition_{_ROUNDS}", "edit", "reversibility")
        return {
            name: {"image": _mean(patients, own[:, 0]), "masks": _mean(patients, own[:, 1])}
            for name, own in zip(names, np.swapaxes(rows, 0, 1), strict=True)
        }

    def _distance(self, source: Case, other: Case) -> tuple[float, float]:
        """The mean absolute difference around the lesion, and 1 - IoU of each rater's masks."""
        box = View(self.editor.record.window, source).box
        difference = np.abs(source.image[:, *box].astype(float) - other.image[:, *box]).mean()
        before, after = source.merged().masks, other.merged().masks
        unlike = [
            (mask != after[rater]).sum() / (mask | after[rater]).sum().clip(1)
            for rater, mask in before.items()
        ]
        return float(difference), float(np.mean(unlike))


def doubts(effectiveness: dict[str, Any], wanted: Sequence[str]) -> list[str]:
    """About the attributes that were set."""
    return [
        f"The made cases are not detectably nearer to the {name} that was asked for than their "
        "sources are. Look at the gallery, and train the generator for longer."
        for name in wanted
        if name in effectiveness and (effectiveness[name]["gain"]["low"] or 0) <= 0
    ]
