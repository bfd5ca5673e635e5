"""A model's scores as rows of text, for the terminal and for the report."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from diffoseg.evaluation.measures import (
    GROUPED,
    INDEPENDENT,
    MARKED_BY,
    MEASURES,
    marked_name,
    measure_named,
    shown,
)
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.utils.console import counted
from diffoseg.utils.tables import as_text

Scores = Mapping[str, Any]
# The header comes first.
Rows = list[list[str]]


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
    measure, unit = measure_named(name), scores["unit"]
    return (
        measure.title
        + {
            "tolerance": f" at {scores['tolerance']:g} {unit}",
            "length": f", {unit}",
            "volume": f", {unit}{'²' if scores['spatial_dims'] == 2 else '³'}",
            None: "",
        }[measure.unit]
    )


def table(
    scores: Scores, corner: str, rows: Iterable[tuple[str, Scores]], names: Sequence[str]
) -> Rows:
    """A row for each (label, estimates), and a column for each measure that any of them has."""
    rows = list(rows)
    names = [name for name in names if any(own.get(name) for _, own in rows)]
    body = [[label, *(_cell(own, name) for name in names)] for label, own in rows]
    return [[corner, *(title(name, scores) for name in names)], *body] if body else []


def _cell(estimates: Scores, name: str) -> str:
    return shown(estimates.get(name), measure_named(name).digits)


def with_references(scores: Scores, *names: str) -> Rows:
    """The model's row, and the rows that show what its numbers mean."""
    references = scores["references"]
    others = references.get("raters", {})
    rows = [
        (model_label(scores), scores["metrics"]),
        ("Raters' majority", references["majority"]),
        *((f"{r} against the rest", others[r]) for r in scores["raters"] if r in others),
        ("Predicting nothing", references["nothing"]),
    ]
    return table(scores, "", rows, names)


def parts(scores: Scores) -> dict[str, Scores]:
    """The scores of each class or named structure, by its title."""
    classes = {f"Label {label}": part for label, part in scores["classes"].items()}
    return classes or scores.get("structures", {})


def by_structure(scores: Scores) -> Rows:
    rows = ((name, part["metrics"]) for name, part in scores.get("structures", {}).items())
    names = ("ged", "soft_dice", "dice", "surface_dice", "hd95", "hausdorff", "missed")
    return table(scores, "Structure", rows, names)


def by_group(scores: Scores, column: str) -> Rows:
    split = scores["groups"][column]
    rows = [
        (
            f"{value} ({counted(own['cases'], 'case')}, {counted(own['patients'], 'patient')})",
            own["metrics"],
        )
        for value, own in split["values"].items()
    ]
    rows += [("Highest minus lowest", split["gap"])] * bool(split["gap"])
    heading = "Raters who marked the case" if column == MARKED_BY else column
    return table(scores, heading, rows, GROUPED[:5])


def worst_group(split: Scores | None, measure: str) -> list[str]:
    """Its name, its score, and the gap to the best group. Empty if no group is the worst."""
    if not (split and (name := split["gap"].get(measure, {}).get("worst"))):
        return []
    own = split["values"][name]
    label = f"{name} ({counted(own['cases'], 'case')}, {counted(own['patients'], 'patient')})"
    return [label, _cell(own["metrics"], measure), _cell(split["gap"], measure)]


def _worst_groups(scores: Scores) -> Rows:
    groups = {name: split for name, split in scores["groups"].items() if name != MARKED_BY}
    rows = [[name, *row] for name, split in groups.items() if (row := worst_group(split, "ged"))]
    return [["Attribute", "Worst group", "GED", "Gap to the best"], *rows] if rows else []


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
) -> Rows:
    """Scores against each rater, with and without that rater's prompt, and for an empty mask."""
    own = {name: scores["metrics"].get(f"rater_{name}") for name in names}
    rows = [
        *([("With their prompt", own)] if any(own.values()) else []),
        ("Samples' consensus", scores["metrics"]),
        ("Predicting nothing", scores["references"]["nothing"]),
    ]
    return table(scores, "One mask against each rater", rows, names)


def by_measure(scores: Scores, corner: str, names: Iterable[str]) -> Rows:
    metrics = scores["metrics"]
    rows = [[title(name, scores), _cell(metrics, name)] for name in names if name in metrics]
    return [[corner, model_label(scores)], *rows] if rows else []


def user_metrics(scores: Scores) -> Rows:
    return by_measure(scores, "Your metrics", (n for n in scores["metrics"] if n not in MEASURES))


def every_measure(scores: Scores) -> Rows:
    columns = {"Overall": scores} | parts(scores)
    rows = [["Measure", *columns, "Better", "Meaning"]]
    for name in scores["metrics"]:
        measure = measure_named(name)
        values = (_cell(column["metrics"], name) for column in columns.values())
        rows.append([title(name, scores), *values, measure.better or "", measure.meaning])
    return rows


def summary(scores: Scores) -> str:
    """The headline as text."""
    verdict = prompt_verdict(scores)
    tables = [with_references(scores, "ged", "soft_dice", "hm_iou", "pieces"), by_structure(scores)]
    blocks = [
        f"{counted(scores['cases'], 'case')} of {counted(scores['patients'], 'patient')} "
        f"(split: {scores['source']['split']}), {conditions(scores)}.\n"
        f"Means{', with 95% intervals over patients' if scores['patients'] > 1 else ''}.\n",
        *(as_text(rows) for rows in (*tables, _worst_groups(scores), by_identity(scores)) if rows),
        *([f"{verdict}\n"] if verdict else []),
        *([as_text(own)] if (own := user_metrics(scores)) else []),
    ]
    return "\n".join(blocks)
