"""The raters' agreement, as text and as report.html."""

from collections.abc import Mapping, Sequence

from diffoseg.agreement import study_report as study
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.closeups import GalleryCase
from diffoseg.report.headline import Scores, counted
from diffoseg.report.pages import heat_map, picture, render_page
from diffoseg.utils.tables import as_text

# With more raters, tables of pairs cannot be read, and the page leaves them to the files.
_MOST_TABULATED = 20
_OVERALL = {
    "dice": "Pairwise Dice",
    "dice_marked": "Pairwise Dice, where either marks",
    "fleiss_kappa": "Fleiss' kappa",
}
# Title, digits and sign.
_BY_RATER = {
    "dice": ("Dice with the others", 3, ""),
    "volume_bias": ("Volume bias", 2, "+"),
    "sensitivity": ("STAPLE sensitivity", 3, ""),
    "specificity": ("STAPLE specificity", 4, ""),
}


def summary(content: Scores) -> str:
    disputed = ", ".join(case["case"] for case in content["most_disputed"][:3])
    several = len(content["structures"]) > 1
    judged = (
        [as_text(study.verdicts(content)), study.test_sentence(content)]
        if content["candidate"]
        else []
    )
    return "\n".join(
        [
            f"{counted(content['cases'], 'case')} of {counted(content['patients'], 'patient')}. "
            "Means, with 95% intervals over patients.\n",
            as_text(_overall(content)),
            as_text(study.by_structure(content)),
            as_text(_by_rater(content, content["raters"])),
            *([as_text(study.volume_biases(content))] if several else []),
            study.outlier_sentence(content),
            _style(content),
            f"Most disputed: {disputed}.\n",
            *(f"{part}\n" if part[-1] != "\n" else part for part in judged),
        ]
    )


def agreement_page(
    content: Scores,
    disputed: Sequence[GalleryCase],
    worst: Mapping[str, GalleryCase],
    skipped: Sequence[str],
) -> str:
    """Args:
    worst: The most disputed case of each structure that is to have a picture of its own.
    """
    names, pairs = content["raters"], content["pairwise_dice"]
    tabulated = names if len(names) <= _MOST_TABULATED else []
    cases = [[case["case"], f"{case['dice']:.3f}"] for case in content["most_disputed"]]
    return render_page(
        "agreement.html",
        content=content,
        study=study,
        overall=_overall(content),
        by_rater={name: _by_rater(part, names) for name, part in _parts(content).items()},
        style=_style(content),
        pairwise=heat_map([(name, None, pairs.get(name, {})) for name in tabulated], tabulated),
        disputed=[["Case", "Pairwise Dice"], *cases],
        picture=picture(disputed, names) if disputed else None,
        pictures={name: picture([case], names) for name, case in worst.items()},
        skipped=skipped,
    )


def _parts(content: Scores) -> dict[str, Scores]:
    return {"Overall": content} | {f"Label {k}": part for k, part in content["classes"].items()}


def _overall(content: Scores) -> list[list[str]]:
    parts = _parts(content)
    rows = (
        [title, *(shown(part["metrics"].get(name)) for part in parts.values())]
        for name, title in _OVERALL.items()
    )
    return [["", *parts], *rows]


def _by_rater(part: Scores, raters: Sequence[str]) -> list[list[str]]:
    # STAPLE cannot rate two: against their union, both are perfectly specific.
    columns = list(_BY_RATER.items())[: 2 if len(raters) == 2 else None]
    rows = [["Rater", *(title for _, (title, _, _) in columns)]]
    for rater in raters:
        own = part["by_rater"].get(rater, {})
        cells = (shown(own.get(name), digits, sign) for name, (_, digits, sign) in columns)
        rows.append([rater, *cells])
        if worst := own.get("volume_bias", {}).get("structure"):
            rows[0][2], rows[-1][2] = "Largest volume bias", f"{rows[-1][2]} in {worst}"
    return rows


def _style(content: Scores) -> str:
    if content["ranked"]:
        return "These raters are ranks by mask size, so no person's style can be measured."
    share = content.get("personal_style")
    if share is None:
        needs = f"{FEWEST_FOR_VERDICT} patients in whom the sizes differ"
        return f"A personal style cannot be measured: that needs {needs}."
    fact = f"Who drew a mask explains {shown(share, 2)} of the variance in size within a case."
    if share["low"] > 0:
        return f"{fact} So these raters have a personal style, which prompts can learn."
    return f"{fact} So no personal style shows in size, and prompts may add little."
