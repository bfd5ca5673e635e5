"""The scores' names and defaults. The command line imports this, so it imports nothing heavy."""

from typing import Any, Literal, NamedTuple

# "mean", "low" and "high". With one patient there is no interval, and the last two are None.
Estimate = dict[str, Any]

SCORES_FILE = "scores.json"
FORMAT = 1
CONVENTION = "standard"
TOLERANCE = 2.0
FUSIONS = ("majority", "staple", "mean")
PROTOCOL_PRESET = "paper"
SAMPLE_COUNTS = (10, 16, 30, 50)
# The kinds of sampling. An evenly spread set has a lower GED, so their scores are never mixed.
INDEPENDENT, REPRESENTATIVE = "independent", "representative"


class Measure(NamedTuple):
    title: str
    better: Literal["lower", "higher"] | None
    meaning: str
    digits: int = 3


MEASURES = {
    "ged": Measure("GED", "lower", "Distance between the set of samples and the set of raters."),
    "ged_unbiased": Measure(
        "Unbiased GED", "lower", "Without the samples' self-pairs. For independent draws only."
    ),
    "ged_cross": Measure("GED: samples to raters", None, "Mean of 1 - IoU. Counts twice."),
    "ged_samples": Measure("GED: among samples", None, "The samples' diversity."),
    "ged_raters": Measure("GED: among raters", None, "The raters' diversity."),
    **{
        f"ged_{n}": Measure(f"GED, {n} samples", "lower", f"From the first {n} samples.")
        for n in SAMPLE_COUNTS
    },
    "soft_dice": Measure("Soft Dice", "higher", "Samples' vote against raters', 5 thresholds."),
    "soft_dice_qubiq": Measure("Soft Dice, QUBIQ", "higher", "The same at 9 thresholds."),
    **{
        f"soft_dice_{n}": Measure(
            f"Soft Dice, {n} samples", "higher", f"From the first {n} samples."
        )
        for n in SAMPLE_COUNTS
    },
    "hm_iou": Measure("HM-IoU", "higher", "IoU of the best matching of samples and raters."),
    "dice_max": Measure("Dice max", "higher", "Each rater's best sample."),
    "dice_match": Measure("Dice match", "higher", "Each rater paired with a distinct sample."),
    "pieces": Measure("Pieces", None, "Connected components per non-empty mask.", 2),
    "brier": Measure("Brier score", "lower", "Squared error of the vote, over all pixels.", 5),
    "uncertainty_correlation": Measure(
        "Uncertainty correlation", "higher", "With the raters' disagreement, on marked pixels."
    ),
    "volume_crps": Measure("Volume CRPS", "lower", "Samples' sizes against the raters'.", 1),
    "dice": Measure("Dice", "higher", "The one unprompted mask against each rater."),
    "dice_nonempty": Measure("Dice, non-empty", "higher", "On non-empty references alone."),
    "presence": Measure("Presence accuracy", "higher", "Both masks empty, or neither."),
    "surface_dice": Measure("Surface Dice", "higher", "Share of surface within the tolerance."),
    "hd95": Measure("HD95", "lower", "95% Hausdorff distance, where neither mask is empty.", 2),
    "rater_dice": Measure("Rater Dice", "higher", "Each prompt's mask against its own rater."),
    "rater_dice_nonempty": Measure(
        "Rater Dice, non-empty", "higher", "On non-empty references alone."
    ),
    "rater_presence": Measure("Rater presence accuracy", "higher", "Both masks empty, or neither."),
    "rater_surface_dice": Measure(
        "Rater surface Dice", "higher", "Share of surface within the tolerance."
    ),
    "rater_hd95": Measure("Rater HD95", "lower", "Where neither mask is empty.", 2),
}
# These depend on the pixel size, and the first two on the tolerance too.
SURFACE_DICE = ("surface_dice", "rater_surface_dice")
DISTANCES = (*SURFACE_DICE, "hd95", "rater_hd95", "volume_crps")


def shown(estimate: Estimate | None, digits: int = 3, sign: str = "") -> str:
    """A mean with its interval, such as "0.221 (0.209, 0.233)". Undefined is "n/a"."""
    if estimate is None:
        return "n/a"
    mean, low, high = (
        None if estimate[name] is None else f"{estimate[name]:{sign}z.{digits}f}"
        for name in ("mean", "low", "high")
    )
    return f"{mean}" if low is None else f"{mean} ({low}, {high})"
