"""The table of measures. `compare` reads it, so it imports nothing heavy."""

from collections.abc import Callable
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from diffoseg.metrics.mask_sets import MaskSets

# "mean", "low" and "high". With one patient there is no interval, and the last two are None.
Estimate = dict[str, Any]

SCORES_FILE = "scores.json"
FORMAT = 2
SAMPLE_COUNTS = (10, 16, 30, 50)
QUBIQ_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# The kinds of sampling. An evenly spread set has a lower GED, so their scores are never mixed.
INDEPENDENT, REPRESENTATIVE = "independent", "representative"
# Whether a model was trained on patients that it is scored on. The first that applies counts.
YES, POSSIBLE, UNKNOWN, NO = LEAKAGES = ("yes", "possible", "unknown", "no")
LEAK_NOTES = {YES: "trained on scored patients", POSSIBLE: "perhaps trained on scored patients"}


class Measure(NamedTuple):
    """Attributes:
    compute: A value for each class, a `Matched`, or None where it is undefined. Measures of
        single masks have none: they come from tables over pairs of masks.
    for_references: The reference rows, such as the raters' majority, get it too.
    independent_only: It takes any few of the samples for a fair draw.
    """

    title: str
    better: Literal["lower", "higher"] | None
    meaning: str
    compute: Callable[["MaskSets"], Any] | None = None
    digits: int = 3
    for_references: bool = False
    independent_only: bool = False

    @property
    def depends_on_count(self) -> bool:
        """Whether more samples of the same model score better."""
        return self.compute is not None and not self.independent_only


def _of_first(method: str, title: str, better: Literal["lower", "higher"]) -> dict[str, Measure]:
    return {
        f"{method}_{count}": Measure(
            f"{title}, {count} samples",
            better,
            f"From the first {count} samples.",
            methodcaller(f"first_{method}", count),
            independent_only=True,
        )
        for count in SAMPLE_COUNTS
    }


MEASURES = {
    "ged": Measure(
        "GED",
        "lower",
        "Distance between the set of samples and the set of raters.",
        lambda sets: sets.energy.ged(),
        for_references=True,
    ),
    "ged_unbiased": Measure(
        "Unbiased GED",
        "lower",
        "Without the samples' self-pairs. For independent draws only.",
        lambda sets: sets.energy.unbiased_ged(),
        independent_only=True,
    ),
    "ged_cross": Measure(
        "GED: samples to raters",
        None,
        "Mean of 1 - IoU. Counts twice.",
        lambda sets: sets.energy.terms()[0],
    ),
    "ged_samples": Measure(
        "GED: among samples", None, "The samples' diversity.", lambda sets: sets.energy.terms()[1]
    ),
    "ged_raters": Measure(
        "GED: among raters", None, "The raters' diversity.", lambda sets: sets.energy.terms()[2]
    ),
    **_of_first("ged", "GED", "lower"),
    "soft_dice": Measure(
        "Soft Dice",
        "higher",
        "Samples' vote against raters', 5 thresholds.",
        lambda sets: sets.votes.soft_dice(),
        for_references=True,
    ),
    "soft_dice_qubiq": Measure(
        "Soft Dice, QUBIQ",
        "higher",
        "The same at 9 thresholds.",
        lambda sets: sets.votes.soft_dice(QUBIQ_THRESHOLDS),
    ),
    **_of_first("soft_dice", "Soft Dice", "higher"),
    "hm_iou": Measure(
        "HM-IoU",
        "higher",
        "IoU of the best matching of samples and raters.",
        lambda sets: sets.hm_iou(),
        for_references=True,
    ),
    "dice_max": Measure(
        "Dice max", "higher", "Each rater's best sample.", lambda sets: sets.dice_max()
    ),
    "dice_match": Measure(
        "Dice match",
        "higher",
        "Each rater paired with a distinct sample.",
        lambda sets: sets.dice_match(),
    ),
    "pieces": Measure("Pieces", None, "Connected components per non-empty mask.", digits=2),
    "objects": Measure("Objects", None, "The same per mask, empty ones included.", digits=2),
    "brier": Measure(
        "Brier score",
        "lower",
        "Squared error of the vote, over all pixels.",
        lambda sets: sets.votes.brier(),
        digits=5,
        for_references=True,
    ),
    "uncertainty_correlation": Measure(
        "Uncertainty correlation",
        "higher",
        "With the raters' disagreement, on marked pixels.",
        lambda sets: sets.votes.uncertainty_correlation(),
    ),
    "volume_crps": Measure(
        "Volume CRPS",
        "lower",
        "Samples' sizes against the raters'.",
        lambda sets: sets.volume_crps(),
        digits=1,
        for_references=True,
    ),
    "dice": Measure("Dice", "higher", "The samples' consensus against each rater."),
    "dice_nonempty": Measure("Dice, non-empty", "higher", "On non-empty references alone."),
    "presence": Measure("Presence accuracy", "higher", "Both masks empty, or neither."),
    "surface_dice": Measure("Surface Dice", "higher", "Share of surface within the tolerance."),
    "hd95": Measure(
        "HD95", "lower", "95% Hausdorff distance. The diagonal if one mask is empty.", digits=2
    ),
    "hausdorff": Measure("Hausdorff", "lower", "The largest distance, likewise.", digits=2),
    # It leaves failures out, so a lower value need not be a better model.
    "hd95_detected": Measure("HD95, detected", None, "Where neither mask is empty.", digits=2),
    "missed": Measure("Missed", "lower", "Share of non-empty references that got an empty mask."),
    "object_f1": Measure("Object F1", "higher", "Objects that match at an IoU above 0.5."),
    "count_error": Measure("Count error", "lower", "Difference in the count of objects.", digits=2),
    "cl_dice": Measure("clDice", "higher", "Centre lines inside the other mask."),
    "rater_dice": Measure("Rater Dice", "higher", "Each prompt's mask against its own rater."),
    "rater_dice_nonempty": Measure(
        "Rater Dice, non-empty", "higher", "On non-empty references alone."
    ),
    "rater_presence": Measure("Rater presence accuracy", "higher", "Both masks empty, or neither."),
    "rater_surface_dice": Measure(
        "Rater surface Dice", "higher", "Share of surface within the tolerance."
    ),
    "rater_hd95": Measure("Rater HD95", "lower", "The diagonal if one mask is empty.", digits=2),
    "rater_hausdorff": Measure("Rater Hausdorff", "lower", "The largest, likewise.", digits=2),
    "rater_hd95_detected": Measure(
        "Rater HD95, detected", None, "Where neither mask is empty.", digits=2
    ),
    "rater_missed": Measure("Rater missed", "lower", "The same share for each prompt's mask."),
    "rater_object_f1": Measure(
        "Rater object F1", "higher", "Objects that match at an IoU above 0.5."
    ),
    "rater_count_error": Measure(
        "Rater count error", "lower", "Difference in the count of objects.", digits=2
    ),
    "rater_cl_dice": Measure("Rater clDice", "higher", "Centre lines inside the other mask."),
    "prompt_gain": Measure("Prompt gain", "higher", "Rater Dice minus the consensus's."),
    "own_prompt_gain": Measure("Own prompt gain", "higher", "Rater Dice minus the other prompts'."),
}
# These depend on the pixel size, and surface Dice on the tolerance too.
SURFACE_DICE = ("surface_dice", "rater_surface_dice")
LENGTHS = tuple(name for name in MEASURES if "hd95" in name or "hausdorff" in name)
DISTANCES = (*SURFACE_DICE, *LENGTHS, "volume_crps")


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
