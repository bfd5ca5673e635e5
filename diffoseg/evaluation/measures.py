"""The table of measures. `compare` reads it, so it imports nothing heavy.

To add a measure, add an entry to OF_SETS or OF_PAIRS. Every command, file and report then has it.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from diffoseg.metrics.mask_sets import MaskPairs, MaskSets

Masks = TypeVar("Masks")
# "mean", "low" and "high". With one patient there is no interval, and the last two are None.
Estimate = dict[str, Any]

SCORES_FILE = "scores.json"
FORMAT = 2
_SAMPLE_COUNTS = (10, 16, 30, 50)
_QUBIQ = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# The kinds of sampling. An evenly spread set has a lower GED, so their scores are never mixed.
INDEPENDENT, REPRESENTATIVE = "independent", "representative"
# Whether a model was trained on patients that it is scored on. The first that applies counts.
YES, POSSIBLE, UNKNOWN, NO = LEAKAGES = ("yes", "possible", "unknown", "no")
LEAK_NOTES = {YES: "trained on scored patients", POSSIBLE: "perhaps trained on scored patients"}
# The grouping that every case has: how many raters marked anything in it.
MARKED_BY = "marked_by"


class Measure(NamedTuple, Generic[Masks]):
    """A score, and how to compute it for each class. NaN stands where it is undefined.

    Attributes:
        compute: By default, the masks' own attribute or method that has the measure's name.
        unit: What it is in or depends on, if the size of a pixel matters.
        draws: The independent samples that it needs, where it takes any few for a fair draw.
    """

    title: str
    better: Literal["lower", "higher"] | None
    meaning: str
    compute: Callable[[Masks], Any] | None = None
    digits: int = 3
    unit: Literal["length", "volume", "tolerance"] | None = None
    draws: int = 0

    def of(self, masks: Masks, name: str) -> Any:
        value = self.compute(masks) if self.compute else getattr(masks, name)
        return value() if callable(value) else value


_length = partial(Measure, digits=2, unit="length")


def _of_first(name: str, title: str, better: Literal["lower", "higher"]) -> dict[str, Measure]:
    return {
        f"{name}_{count}": Measure(
            f"{title}, {count} samples",
            better,
            f"From the first {count} samples.",
            methodcaller(name, count),
            draws=count,
        )
        for count in _SAMPLE_COUNTS
    }


def _by_prompt(measure: Measure) -> Measure:
    title, is_name = measure.title, measure.title.startswith(("Dice", "HD", "Hausdorff"))
    return measure._replace(
        title=f"Rater {title if is_name else title[0].lower() + title[1:]}",
        meaning=f"{title}, for each prompt's mask against its own rater.",
    )


# Of all the samples against all the raters. Each gives (F, ...) values to average, or a `Matched`.
OF_SETS: dict[str, Measure["MaskSets"]] = {
    "ged": Measure("GED", "lower", "Distance between the set of samples and the set of raters."),
    "ged_unbiased": Measure("Unbiased GED", "lower", "Without the samples' self-pairs.", draws=2),
    "ged_cross": Measure(
        "GED: samples to raters", None, "Mean of 1 - IoU. Counts twice.", lambda s: s.ged_terms[0]
    ),
    "ged_samples": Measure(
        "GED: among samples", None, "The samples' diversity.", lambda s: s.ged_terms[1]
    ),
    "ged_raters": Measure(
        "GED: among raters", None, "The raters' diversity.", lambda s: s.ged_terms[2]
    ),
    **_of_first("ged", "GED", "lower"),
    "soft_dice": Measure("Soft Dice", "higher", "Samples' vote against raters', 5 thresholds."),
    "soft_dice_qubiq": Measure(
        "Soft Dice, QUBIQ", "higher", "At 9 thresholds.", lambda s: s.soft_dice(None, _QUBIQ)
    ),
    **_of_first("soft_dice", "Soft Dice", "higher"),
    "hm_iou": Measure("HM-IoU", "higher", "IoU of the best matching of samples and raters."),
    "dice_max": Measure("Dice max", "higher", "Each rater's best sample."),
    "dice_match": Measure("Dice match", "higher", "Each rater paired with a distinct sample."),
    "pieces": Measure("Pieces", None, "Connected components per non-empty mask.", digits=2),
    "objects": Measure("Objects", None, "The same per mask, empty ones included.", digits=2),
    "brier": Measure(
        "Brier score", "lower", "Squared error of the vote, over all pixels.", digits=5
    ),
    "uncertainty_correlation": Measure(
        "Uncertainty correlation", "higher", "With the raters' disagreement, on marked pixels."
    ),
    "volume_crps": Measure(
        "Volume CRPS", "lower", "Samples' sizes against the raters'.", digits=1, unit="volume"
    ),
}
# Of one mask against one rater. Each gives an (F, masks, raters) table. It is reported for the
# samples' consensus, for the reference rows, and as `rater_<name>` for each rater's own prompt.
OF_PAIRS: dict[str, Measure["MaskPairs"]] = {
    "dice": Measure("Dice", "higher", "The samples' consensus against each rater."),
    "dice_nonempty": Measure("Dice, non-empty", "higher", "On non-empty references alone."),
    "presence": Measure("Presence accuracy", "higher", "Both masks empty, or neither."),
    "surface_dice": Measure(
        "Surface Dice", "higher", "Share of surface within the tolerance.", unit="tolerance"
    ),
    "hd95": _length("HD95", "lower", "95% Hausdorff distance. The diagonal if one mask is empty."),
    "hausdorff": _length("Hausdorff", "lower", "The largest distance, likewise."),
    # It leaves failures out, so a lower value need not be a better model.
    "hd95_detected": _length("HD95, detected", None, "Where neither mask is empty."),
    "missed": Measure("Missed", "lower", "Share of non-empty references that got an empty mask."),
    "object_f1": Measure("Object F1", "higher", "Objects that match at an IoU above 0.5."),
    "count_error": Measure("Count error", "lower", "Difference in the count of objects.", digits=2),
    "cl_dice": Measure("clDice", "higher", "Centre lines inside the other mask."),
}
MEASURES: dict[str, Measure] = {
    **OF_SETS,
    **OF_PAIRS,
    **{f"rater_{name}": _by_prompt(measure) for name, measure in OF_PAIRS.items()},
    "prompt_gain": Measure("Prompt gain", "higher", "Rater Dice minus the consensus's."),
    "own_prompt_gain": Measure("Own prompt gain", "higher", "Rater Dice minus the other prompts'."),
}
# The set measures that the reference rows, such as the raters' majority, get too.
FOR_REFERENCES = ("ged", "soft_dice", "hm_iou", "brier", "volume_crps", "pieces", "objects")
# Those that are given for every prompt against every rater, and for every group of cases.
CROSS_RATER = ("dice", "dice_nonempty", "presence", "object_f1", "count_error", "cl_dice")
GROUPED = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice", "surface_dice", "hd95", "brier")


def measure_named(name: str) -> Measure:
    """Any name that the table lacks is a metric of the user's."""
    return MEASURES.get(name) or Measure(name, None, "A metric of your own.", digits=4)


def marked_name(name: str, leakage: str) -> str:
    """A row's name, which says so wherever it is shown if the row's scores are too good."""
    return f"{name} ({LEAK_NOTES[leakage]})" if leakage in LEAK_NOTES else name


def shown(estimate: Estimate | None, digits: int = 3, sign: str = "") -> str:
    """A mean with its interval, such as "0.221 (0.209, 0.233)". Undefined is "n/a"."""
    if estimate is None:
        return "n/a"
    # A detectable difference keeps the sign of a bound that rounds to zero.
    zero = "" if estimate.get("detectable") else "z"
    mean, low, high = (
        None if estimate[name] is None else f"{estimate[name]:{sign}{zero}.{digits}f}"
        for name in ("mean", "low", "high")
    )
    return f"{mean}" if low is None else f"{mean} ({low}, {high})"
