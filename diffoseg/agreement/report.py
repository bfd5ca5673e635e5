"""A study's tables and sentences, for the screen and for report.html."""

from collections.abc import Sequence
from itertools import combinations

from diffoseg.agreement.candidate import OUTSIDE, UNKNOWN, WITHIN
from diffoseg.agreement.measures import MEASURES
from diffoseg.agreement.study import Study
from diffoseg.evaluation.measures import YES, shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.headline import Rows, Scores
from diffoseg.report.pages import heat_map, picture, render_page
from diffoseg.utils.console import counted
from diffoseg.utils.tables import as_text

# With more raters, tables of pairs cannot be read, and the page leaves them to the files.
_MOST_TABULATED = 20
# Each measure's title and digits.
_COLUMNS = {
    "dice": ("Dice", 3),
    "dice_marked": ("Dice where either marks", 3),
    "fleiss_kappa": ("Fleiss' kappa", 3),
    "surface_dice": ("Surface Dice at {tolerance:g} {unit}", 3),
    "hd95": ("HD95, {unit}", 1),
    "hausdorff": ("Hausdorff, {unit}", 1),
    "added_path_length": ("Added path, {unit}", 0),
    "conformity_index": ("Conformity index", 3),
    "volume": ("{size}, {unit}{power}", 0),
    "volume_bias": ("Volume bias", 2),
    "sensitivity": ("STAPLE sensitivity", 3),
    "specificity": ("STAPLE specificity", 4),
}
_TESTED = {"dice": "Dice", "hd95": "HD95", "hausdorff": "Hausdorff", "failed": "failures"}


def summary(content: Scores) -> str:
    report, disputed = Report(content), [case["case"] for case in content["most_disputed"][:3]]
    tables = [report.overall(), report.by_structure(), report.by_rater(), report.volume_biases()]
    lines = [
        f"{counted(content['cases'], 'case')} of {counted(content['patients'], 'patient')}. "
        "Means, with 95% intervals over patients.\n",
        *(as_text(rows) for rows in tables if rows),
        report.outlier(content),
        report.style(),
        f"Most disputed: {', '.join(disputed)}.\n",
    ]
    if content["candidate"]:
        lines += [as_text(report.verdicts()), f"{report.rule()}\n"]
    return "\n".join(lines)


def page(content: Scores, study: Study, skipped: Sequence[str]) -> str:
    names, pairs = study.raters, content["pairwise_dice"]
    tabulated = names if len(names) <= _MOST_TABULATED else []
    cases = [[case["case"], f"{case['dice']:.3f}"] for case in content["most_disputed"]]
    return render_page(
        "agreement.html",
        "diffoseg.agreement",
        content=content,
        report=Report(content),
        pairwise=heat_map([(name, None, pairs.get(name, {})) for name in tabulated], tabulated),
        disputed=[["Case", "Pairwise Dice"], *cases],
        picture=picture(study.disputed, names) if study.disputed else None,
        pictures={name: picture([case], names) for name, case in study.worst.items()},
        skipped=skipped,
    )


class Report:
    """Made from the content of raters.json alone. A `part` is one of its "structures"."""

    def __init__(self, content: Scores) -> None:
        self._content, self._raters, self._parts = content, content["raters"], content["structures"]
        self._several = self._parts if len(self._parts) > 1 else {}
        # STAPLE cannot rate two: against their union, both are perfectly specific.
        self._rates = ("sensitivity", "specificity") if len(self._raters) > 2 else ()

    def overall(self) -> Rows:
        parts = [("Overall", self._content), *self._several.items()]
        rows = [(name, part["metrics"]) for name, part in parts]
        return self._table("Over all pairs", rows, ("dice", "dice_marked", "fleiss_kappa"))

    def by_structure(self) -> Rows:
        own = [(name, part["metrics"]) for name, part in self._parts.items()]
        rows = self._table("Structure", own, MEASURES)
        patients = ["Patients", *(str(part["patients"]) for part in self._parts.values())]
        return [[name, count, *cells] for (name, *cells), count in zip(rows, patients, strict=True)]

    def by_rater(self, part: Scores | None = None) -> Rows:
        found = (part or self._content)["by_rater"]
        own = [(r, found.get(r, {})) for r in self._raters if r in found or not part]
        names = (*MEASURES, "volume") if part else ("dice",)
        rows = self._table("Against the others", own, (*names, "volume_bias", *self._rates))
        for row, (_, figures) in zip(rows[1:], own, strict=True):
            if worst := figures.get("volume_bias", {}).get("structure"):
                rows[0][2], row[2] = "Largest volume bias", f"{row[2]} in {worst}"
        return rows

    def volume_biases(self) -> Rows:
        rows = [
            [name, *(_cell(part["by_rater"].get(r, {}), "volume_bias") for r in self._raters)]
            for name, part in self._several.items()
        ]
        return [["Volume bias", *self._raters], *rows] if rows else []

    def by_pair(self, part: Scores) -> Rows:
        rows = [
            (f"{first} against {second}", part["pairs"][first][second])
            for first, second in combinations(self._raters, 2)
            if second in part["pairs"].get(first, {})
        ]
        return self._table("Pair", rows, (*MEASURES, "volume_bias"))

    def candidate(self, part: Scores) -> Rows:
        own, name = part["candidate"], self._content["candidate"]["name"]
        rows = [(f"{name} against each observer", own["metrics"])]
        return [
            *self._table("", rows, (*MEASURES, "volume_bias")),
            ["The observers among themselves", *(_cell(own["observers"], m) for m in MEASURES), ""],
            ["Difference", *(_cell(own["difference"], m, "+") for m in MEASURES), ""],
        ]

    def verdicts(self) -> Rows:
        titles = ["Its Dice", "Their Dice", f"Its {self._title('hausdorff')}", "Theirs"]
        rows = [["Structure", "Verdict", "Patients", "Failed in", *titles, "Why"]]
        for name, part in self._parts.items():
            own, sides = part["candidate"], ("metrics", "observers")
            figures = [_cell(own[side], m) for m in ("dice", "hausdorff") for side in sides]
            counts = [str(own["patients"]), str(own["failed_patients"])]
            reason = _reason(own)
            if copied := own["copied_cases"]:
                reason += f", but in {counted(len(copied), 'case')} it is an observer's copy"
            rows.append([name, own["verdict"], *counts, *figures, reason])
        return rows

    def rule(self) -> str:
        test = self._content["candidate"]
        leak = " It was trained on some of these patients, which flatters it."
        factor = 1 + test["margin"]
        return (
            f"{test['name']} is within if each of its 1 - Dice, HD95, Hausdorff distance and share "
            f"of failures is shown to be at most {factor:g} times the observers', and its Dice and "
            f"share of successes at least theirs divided by {factor:g}. It is outside if one is "
            "shown not to be. Their distances count as at least the tolerance. "
            f"The tests are one-sided paired t-tests by patient, at {test['level']:.0%} for each "
            f"verdict.{leak if test['leakage'] == YES else ''}"
        )

    def outlier(self, part: Scores) -> str:
        outlier = part["outlier"]
        if outlier is None:
            return "With two raters, neither can be called the outlier."
        gap = f"{shown(outlier['gap'])} in Dice below {outlier['next']}"
        if outlier["verdict"] == "outlier":
            return f"The outlying rater is {outlier['rater']}: {gap}."
        least = f"{outlier['rater']} agrees least, {gap}"
        if outlier["verdict"] == "cannot tell":
            few = counted(FEWEST_FOR_VERDICT, "patient")
            return f"We cannot tell whether a rater is an outlier: that takes {few}. {least}."
        return f"{least}, which may be chance. That neither shows an outlier nor rules one out."

    def style(self) -> str:
        if self._content["ranked"]:
            return "These raters are ranks by mask size, so no person's style can be measured."
        share = self._content.get("personal_style")
        if share is None:
            needs = f"{FEWEST_FOR_VERDICT} patients in whom the sizes differ"
            return f"A personal style cannot be measured: that needs {needs}."
        fact = f"Who drew a mask explains {shown(share, 2)} of the variance in size within a case."
        if share["low"] > 0:
            return f"{fact} So these raters have a personal style, which prompts can learn."
        return f"{fact} So no personal style shows in size, and prompts may add little."

    def _table(
        self, corner: str, rows: Sequence[tuple[str, Scores]], measures: Sequence[str]
    ) -> Rows:
        body = ([name, *(_cell(figures, m) for m in measures)] for name, figures in rows)
        return [[corner, *map(self._title, measures)], *body]

    def _title(self, measure: str) -> str:
        content = self._content
        size, power = ("Area", "²") if content["spatial_dims"] == 2 else ("Volume", "³")
        unit, tolerance = content["unit"] or "n/a", content["tolerance"]
        return _COLUMNS[measure][0].format(unit=unit, tolerance=tolerance, size=size, power=power)


def _cell(figures: Scores, measure: str, sign: str = "") -> str:
    return shown(figures.get(measure), _COLUMNS[measure][1], "+" if "bias" in measure else sign)


def _reason(own: Scores) -> str:
    def measures(verdict: str) -> str:
        return ", ".join(_TESTED[name] for name, its in own["verdicts"].items() if its == verdict)

    if own["verdict"] == WITHIN:
        return "under the margin in overlap and distance"
    if own["verdict"] == OUTSIDE:
        return f"over the margin in {measures(OUTSIDE)}"
    if own["patients"] < FEWEST_FOR_VERDICT:
        return f"needs {FEWEST_FOR_VERDICT} patients"
    if own["failed_patients"] and own["verdicts"]["failed"] == UNKNOWN:
        return f"it failed, and could be on either side of the margin in {measures(UNKNOWN)}"
    if own["patients_with_distances"] < FEWEST_FOR_VERDICT:
        return f"needs distances in {FEWEST_FOR_VERDICT} patients"
    return f"could be on either side of the margin in {measures(UNKNOWN)}"
