"""What a study found, in plain sentences. They are made from the content of raters.json alone."""

from collections.abc import Iterator

from diffoseg.agreement.blinding import Names
from diffoseg.agreement.candidate import OUTSIDE, UNKNOWN, WITHIN
from diffoseg.evaluation.measures import Estimate, shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.headline import Scores
from diffoseg.utils.console import counted
from diffoseg.utils.problems import some

# In millimetres. A smaller margin is in the tables, but is no finding.
_LEAST_MARGIN, _MOST_MARGINS = 1.0, 3
_VERDICTS = {
    WITHIN: "is within the observers' range for",
    OUTSIDE: "is outside the observers' range for",
    UNKNOWN: "cannot be judged for",
}


def findings(content: Scores, names: Names) -> list[str]:
    parts = (_agreement, _margins, _candidate, _dose)
    return [sentence for part in parts for sentence in part(content, names)]


def _with_count(estimate: Estimate, digits: int, unit: str = "") -> str:
    mean, *interval = shown(estimate, digits).partition(" ")
    return f"{mean}{unit}{''.join(interval)}, in {counted(estimate['patients'], 'patient')}"


def _dice_of(part: Scores) -> tuple[str, Estimate]:
    """Two empty masks agree fully, which says nothing of how a structure is outlined."""
    every, marked = part["metrics"]["dice"], part["metrics"]["dice_marked"]
    is_same = every["patients"] == marked["patients"]
    return ("Dice", every) if is_same else ("Dice where either marks anything", marked)


def _agreement(content: Scores, names: Names) -> Iterator[str]:
    parts = [part for part in content["structures"].items() if "dice_marked" in part[1]["metrics"]]
    parts.sort(key=lambda part: _dice_of(part[1])[1]["mean"])
    if not content["structures"]:
        yield "No structure was drawn by two observers, so there is no agreement to measure."
    if not parts:
        return
    shown_parts = {"agree least on": parts[0], "agree best on": parts[-1]}
    for how, (name, part) in (shown_parts if parts[1:] else {"outlined": parts[0]}).items():
        sentence = f"The observers {how} {names.structure(name)}: "
        title, dice = _dice_of(part)
        sentence += f"their {title} is {_with_count(dice, 2)}."
        if distance := part["metrics"].get("mean_surface_distance"):
            unit = f" {content['unit']}"
            sentence += f" Their mean surface distance is {_with_count(distance, 1, unit)}."
        yield sentence
    if (outlier := content["outlier"]) and outlier["verdict"] == "outlier":
        name, count = names.rater(outlier["rater"]), counted(outlier["gap"]["patients"], "patient")
        yield f"{name} agrees least with the others, by more than chance would explain in {count}."


def _margins(content: Scores, names: Names) -> Iterator[str]:
    every = [
        (margin, name, rater, side)
        for name, part in content["structures"].items()
        for rater in names.in_order(part["by_rater"])
        for side, margin in part["by_rater"][rater].get("margins", {}).items()
    ]
    tested = [each for each in every if each[0]["patients"] >= FEWEST_FOR_VERDICT]
    # Of two observers, the one reaches as much further as the other falls short.
    steady = [
        (margin, name, rater, side)
        for margin, name, rater, side in tested
        if abs(margin["mean"]) >= _LEAST_MARGIN
        and (margin["low"] > 0 or (margin["high"] < 0 and len(content["raters"]) > 2))
    ]
    steady.sort(key=lambda each: -abs(each[0]["mean"]))
    for margin, name, rater, side in steady[:_MOST_MARGINS]:
        ends = sorted(abs(margin[key]) for key in ("low", "high"))
        size = margin | {"mean": abs(margin["mean"]), "low": ends[0], "high": ends[1]}
        how = "further" if margin["mean"] > 0 else "less far"
        yield (
            f"{names.rater(rater)} draws {names.structure(name)} {how} {side} than the others, by "
            f"{_with_count(size, 1, ' mm')}."
        )
    if steady:
        yield (
            f"Those are the largest steady ones of {len(tested)} margins. Among so many, some "
            "intervals leave out zero by chance."
        )
    elif tested:
        yield f"No observer's margin to any side is steady and {_LEAST_MARGIN:g} mm or more."
    elif every:
        yield f"It takes {FEWEST_FOR_VERDICT} patients to say whether a margin is steady."


def _candidate(content: Scores, names: Names) -> Iterator[str]:
    for verdict, words in _VERDICTS.items() if content["candidate"] else ():
        own = [
            f"{names.structure(name)} ({counted(part['candidate']['patients'], 'patient')})"
            for name, part in content["structures"].items()
            if part["candidate"]["verdict"] == verdict
        ]
        if own:
            yield f"{names.rater(content['candidate']['name'])} {words} {some(own, 30)}."


def _dose(content: Scores, names: Names) -> Iterator[str]:
    if not (dose := content["dose"]):
        return
    ranges = [
        (figures["range"], name, metric)
        for name, part in dose["structures"].items()
        for metric, figures in part.items()
        if "range" in figures and dose["metrics"][metric] == "Gy"
    ]
    if ranges:
        widest, name, metric = max(ranges, key=lambda each: each[0]["mean"])
        yield (
            f"The dose depends most on the observer for {names.structure(name)}: its "
            f"{'mean dose' if metric == 'mean' else metric} differs between their outlines by "
            f"{_with_count(widest, 1, ' Gy')}."
        )
    disputed = [each for each in dose["constraints"] if each["disputed"]]
    for each in disputed:
        yield (
            f"{names.structure(each['structure'])}, {each['constraint']}, is met with one "
            f"observer's outline and failed with another's in {each['disputed']} of "
            f"{counted(each['compared'], 'patient')} with two or more observers."
        )
    if unknown := [each for each in dose["constraints"] if each["unknown"]]:
        yield f"{counted(len(unknown), 'constraint')} could not be tested with every outline."
    elif ranges and dose["constraints"] and not disputed:
        yield "No constraint is met with one observer's outline and failed with another's."
