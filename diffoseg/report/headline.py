"""The few scores that are read first, as rows for the terminal and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from diffoseg.evaluation.measures import (
    INDEPENDENT,
    LENGTHS,
    MEASURES,
    marked_name,
    measure_named,
    shown,
)
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.utils.console import counted
from diffoseg.utils.tables import as_text

Scores = Mapping[str, Any]


def conditions(scores: Scores) -> str:
    """What must stand beside every score."""
    return (
        f"{counted(scores['samples'], 'sample')} per case, {scores['convention']} convention, "
        f"{scores.get('sampling', INDEPENDENT)} sampling"
    )


def model_label(scores: Scores) -> str:
    return marked_name("Model", scores["leakage"])


def title(name: str, scores: Scores) -> str:
    """A measure's name with its unit."""
    plain, unit = measure_named(name).title, scores["unit"]
    if name.endswith("surface_dice"):
        return f"{plain} at {scores['tolerance']:g} {unit}"
    if name in LENGTHS:
        return f"{plain}, {unit}"
    if name == "volume_crps":
        return f"{plain}, {unit}{'²' if scores['spatial_dims'] == 2 else '³'}"
    return plain


def cells(estimates: Scores, names: Sequence[str]) -> list[str]:
    return [shown(estimates.get(name), measure_named(name).digits) for name in names]


def with_references(scores: Scores, names: Sequence[str]) -> list[list[str]]:
    """A header, the model's row, and the rows that show what its numbers mean."""
    references = scores["references"]
    others = references.get("raters", {})
    rows = [
        (model_label(scores), scores["metrics"]),
        ("Raters' majority", references["majority"]),
        *(
            (f"{name} against the rest", others[name])
            for name in scores["raters"]
            if name in others
        ),
        ("Predicting nothing", references["nothing"]),
    ]
    names = [name for name in names if any(name in estimates for _, estimates in rows)]
    header = ["", *(title(name, scores) for name in names)]
    return [header, *([label, *cells(estimates, names)] for label, estimates in rows)]


def parts(scores: Scores) -> dict[str, Scores]:
    """The scores of each class or named structure, by its title."""
    classes = {f"Label {label}": part for label, part in scores["classes"].items()}
    return classes or scores.get("structures", {})


def by_structure(scores: Scores) -> list[list[str]]:
    """A header and a row for each named structure, or nothing."""
    wanted = ("ged", "soft_dice", "dice", "surface_dice", "hd95", "hausdorff", "missed")
    names = [name for name in wanted if name in scores["metrics"]]
    rows = [[n, *cells(part["metrics"], names)] for n, part in scores.get("structures", {}).items()]
    return [["Structure", *(title(name, scores) for name in names)], *rows] if rows else []


def prompt_verdict(scores: Scores) -> str:
    """Whether the prompts carry a person's style. Empty if there is too little to tell by.

    Prompts are set against each other. A prompt's mask is chosen for its Dice and the consensus is
    not, so it could beat the consensus with no style at all.
    """
    gain = scores["metrics"].get("own_prompt_gain")
    if gain is None or gain["low"] is None or scores["patients"] < FEWEST_FOR_VERDICT:
        return ""
    if gain["low"] > 0:
        return f"A rater's own prompt adds {shown(gain)} of Dice over the other prompts."
    return (
        f"The prompts show no personal style: a rater's own adds {shown(gain)} of Dice over the "
        "others. `diffoseg raters` tells whether these raters have one."
    )


def by_identity(
    scores: Scores, names: Sequence[str] = ("dice", "dice_nonempty", "presence")
) -> list[list[str]]:
    """Scores against each rater, with and without that rater's prompt, and for an empty mask."""
    references = scores["references"]
    own = {name: scores["metrics"].get(f"rater_{name}") for name in names}
    rows = [
        *([("With their prompt", own)] if any(own.values()) else []),
        ("Samples' consensus", scores["metrics"]),
        ("Predicting nothing", references["nothing"]),
    ]
    header = ["One mask against each rater", *(title(name, scores) for name in names)]
    return [header, *([label, *cells(estimates, names)] for label, estimates in rows)]


def user_metrics(scores: Scores) -> list[list[str]]:
    """A header and a row for each of the user's own, or nothing."""
    own = [
        [name, *cells(scores["metrics"], [name])]
        for name in scores["metrics"]
        if name not in MEASURES
    ]
    return [["Your metrics", model_label(scores)], *own] if own else []


def summary(scores: Scores) -> str:
    """The headline as text."""
    return "\n".join(
        [
            f"{counted(scores['cases'], 'case')} of {counted(scores['patients'], 'patient')} "
            f"(split: {scores['source']['split']}), {conditions(scores)}.\n"
            f"Means{', with 95% intervals over patients' if scores['patients'] > 1 else ''}.\n",
            as_text(with_references(scores, ("ged", "soft_dice", "hm_iou", "pieces"))),
            *([as_text(rows)] if (rows := by_structure(scores)) else []),
            as_text(by_identity(scores)),
            *([f"{verdict}\n"] if (verdict := prompt_verdict(scores)) else []),
            *([as_text(own)] if (own := user_metrics(scores)) else []),
        ]
    )
