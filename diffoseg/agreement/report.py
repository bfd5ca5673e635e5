"""A study's tables and sentences, for the screen and for report.html."""

from collections.abc import Sequence
from itertools import combinations

from diffoseg.agreement.blinding import Names
from diffoseg.agreement.candidate import OUTSIDE, UNKNOWN, WITHIN
from diffoseg.agreement.cells import Column, table
from diffoseg.agreement.direction import DIRECTIONS
from diffoseg.agreement.findings import findings
from diffoseg.agreement.measures import DISTANCES, FAILED, MEAN_DISTANCE, MEASURES
from diffoseg.evaluation.measures import YES, shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.headline import Rows, Scores
from diffoseg.utils.console import counted
from diffoseg.utils.problems import some
from diffoseg.utils.tables import as_text

# Each measure's title and digits.
_COLUMNS = {
    "dice": ("Dice", 3),
    "dice_marked": ("Dice where either marks", 3),
    "fleiss_kappa": ("Fleiss' kappa", 3),
    "surface_dice": ("Surface Dice at {tolerance:g} {unit}", 3),
    "hd95": ("HD95, {unit}", 1),
    "hausdorff": ("Hausdorff, {unit}", 1),
    MEAN_DISTANCE: ("Mean surface distance, {unit}", 1),
    "added_path_length": ("Added path, {unit}", 0),
    "conformity_index": ("Conformity index", 3),
    "volume": ("{size}, {unit}{power}", 0),
    "volume_bias": ("Volume bias", 2),
    "sensitivity": ("STAPLE sensitivity", 3),
    "specificity": ("STAPLE specificity", 4),
    **{side: (f"{side.capitalize()}, mm", 1) for side in DIRECTIONS},
}
_TESTED = {"dice": "Dice", "hd95": "HD95", "hausdorff": "Hausdorff", "failed": "failures"}


def summary(content: Scores) -> str:
    report, disputed = Report(content), [case["case"] for case in content["most_disputed"][:3]]
    lines = [
        f"{counted(content['cases'], 'case')} of {counted(content['patients'], 'patient')}. "
        "Means, with 95% intervals over patients.\n"
    ]
    if content["structures"]:
        tables = [
            report.overall(),
            report.by_structure(),
            report.by_rater(),
            report.volume_biases(),
        ]
        lines += [as_text(rows) for rows in tables if rows]
        lines += [
            report.outlier(content),
            report.style(),
            f"Most disputed: {', '.join(disputed)}.\n",
        ]
    if content["candidate"]:
        lines += [as_text(report.verdicts()), f"{report.rule()}\n"]
    return "\n".join([*lines, *findings(content, Names()), ""])


class Report:
    """Made from the content of raters.json alone. A `part` is one of its "structures"."""

    def __init__(self, content: Scores, names: Names | None = None) -> None:
        self._content, self._names = content, names or Names()
        self._raters = self._names.in_order(content["raters"])
        self._parts = {self._names.structure(n): own for n, own in content["structures"].items()}
        self._several = self._parts if len(self._parts) > 1 else {}
        # STAPLE cannot rate two: against their union, both are perfectly specific.
        self._rates = ("sensitivity", "specificity") if len(self._raters) > 2 else ()

    def overall(self) -> Rows:
        parts = [("Overall", self._content), *self._several.items()]
        rows = [(name, part["metrics"]) for name, part in parts]
        return self._table("Over all pairs", rows, ("dice", "dice_marked", "fleiss_kappa"))

    def by_structure(self) -> Rows:
        rows = [(name, part["metrics"]) for name, part in self._parts.items()]
        return self._table("Structure", rows, MEASURES)

    def by_rater(self, part: Scores | None = None) -> Rows:
        own = self._of_raters(part)
        names = MEASURES if part else ("dice", "volume_bias")
        rows = self._table("Against the others", own, (*names, *self._rates))
        for row, (_, figures) in zip(rows[1:], own, strict=True):
            if not part and (worst := figures.get("volume_bias", {}).get("structure")):
                rows[0][3] = "Largest volume bias"
                row[3] += f" in {self._names.structure(worst)}"
        return rows

    def sizes(self, part: Scores) -> Rows:
        """Each observer's volume, and their margins and the candidate's."""
        own = self._of_raters(part)
        if self._content["candidate"]:
            figures = part["candidate"]["metrics"]
            own.append((self._candidate, {k: v for k, v in figures.items() if k != "volume"}))
        rows = [(name, figures | figures.get("margins", {})) for name, figures in own]
        sides = DIRECTIONS if any("margins" in figures for _, figures in own) else ()
        return self._table("Against the others", rows, ("volume", "volume_bias", *sides))

    def volume_biases(self) -> Rows:
        rows = [
            (
                name,
                {
                    r: own["volume_bias"]
                    for r, own in part["by_rater"].items()
                    if "volume_bias" in own
                },
            )
            for name, part in self._several.items()
        ]
        columns = {rater: (self._names.rater(rater), 2, "+") for rater in self._raters}
        return table("Volume bias", rows, columns) if rows else []

    def by_pair(self, part: Scores) -> Rows:
        rows = [
            (" against ".join(map(self._names.rater, pair)), part["pairs"][pair[0]][pair[1]])
            for pair in combinations(self._raters, 2)
            if pair[1] in part["pairs"].get(pair[0], {})
        ]
        return self._table("Pair", rows, (*MEASURES, "volume_bias"))

    def candidate(self, part: Scores) -> Rows:
        own = part["candidate"]
        rows = [
            (f"{self._candidate} against each observer", own["metrics"]),
            ("The observers among themselves", own["observers"]),
        ]
        signed = {m: (*self._column(m)[:2], "+") for m in MEASURES}
        difference = table("", [("Difference", own["difference"])], signed)[1]
        return [*self._table("", rows, MEASURES), difference]

    def by_patient(self, part: Scores) -> Rows:
        """The candidate's, worst first."""
        measures, sides = ("dice", MEAN_DISTANCE, *DISTANCES), ("metrics", "observers")
        rows = [
            ["Patient", *(t for m in measures for t in (self._column(m)[0], "Theirs")), "Failed"]
        ]
        for own in part["candidate"]["by_patient"]:
            figures = (
                f"{own[side][m]:.{_COLUMNS[m][1]}f}" if m in own[side] else "n/a"
                for m in measures
                for side in sides
            )
            failed = "yes" if own["metrics"][FAILED] else "no"
            name = self._names.patient(own["patient"])
            if not self._names.is_blind and own["cases"] != [name]:
                name += f" ({some(own['cases'], 2)})"
            rows.append([name, *figures, failed])
        return rows

    def verdicts(self) -> Rows:
        titles = ["Its Dice", "Their Dice", f"Its {self._column('hausdorff')[0]}", "Theirs"]
        rows = [["Structure", "Verdict", "Patients", "Failed in", *titles, "Why"]]
        for name, part in self._parts.items():
            own, sides = part["candidate"], ("metrics", "observers")
            figures = [
                shown(own[side].get(m), _COLUMNS[m][1])
                for m in ("dice", "hausdorff")
                for side in sides
            ]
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
            f"{self._candidate} is within if each of its 1 - Dice, HD95, Hausdorff distance and "
            f"share of failures is shown to be at most {factor:g} times the observers', and its "
            f"Dice and share of successes at least theirs divided by {factor:g}. It is outside if "
            "one is shown not to be. Their distances count as at least the tolerance. "
            f"The tests are one-sided paired t-tests by patient, at {test['level']:.0%} for each "
            f"verdict.{leak if test['leakage'] == YES else ''}"
        )

    def outlier(self, part: Scores) -> str:
        outlier = part["outlier"]
        if outlier is None:
            return "With two raters, neither can be called the outlier."
        lowest, following = (self._names.rater(outlier[key]) for key in ("rater", "next"))
        patients = counted(outlier["gap"]["patients"], "patient")
        gap = f"{shown(outlier['gap'])} in Dice below {following}, in {patients}"
        if outlier["verdict"] == "outlier":
            return f"The outlying rater is {lowest}: {gap}."
        least = f"{lowest} agrees least, {gap}"
        if outlier["verdict"] == "cannot tell":
            few = counted(FEWEST_FOR_VERDICT, "patient")
            return (
                f"We cannot tell whether a rater is an outlier: that takes {few} for each. {least}."
            )
        return f"{least}, which may be chance. That neither shows an outlier nor rules one out."

    def style(self) -> str:
        if self._content["ranked"]:
            return "These raters are ranks by mask size, so no person's style can be measured."
        share = self._content.get("personal_style")
        if share is None:
            needs = f"{FEWEST_FOR_VERDICT} patients in whom the sizes differ"
            return f"A personal style cannot be measured: that needs {needs}."
        fact = (
            f"Who drew a mask explains {shown(share, 2)} of the variance in size within a case, in "
            f"{counted(share['patients'], 'patient')}."
        )
        if share["low"] > 0:
            return f"{fact} So these raters have a personal style, which prompts can learn."
        return f"{fact} So no personal style shows in size, and prompts may add little."

    @property
    def _candidate(self) -> str:
        return self._names.rater(self._content["candidate"]["name"])

    def _of_raters(self, part: Scores | None) -> list[tuple[str, Scores]]:
        found = (part or self._content)["by_rater"]
        shown_raters = (rater for rater in self._raters if rater in found or not part)
        return [(self._names.rater(rater), found.get(rater, {})) for rater in shown_raters]

    def _table(
        self, corner: str, rows: Sequence[tuple[str, Scores]], measures: Sequence[str]
    ) -> Rows:
        return table(corner, rows, {measure: self._column(measure) for measure in measures})

    def _column(self, measure: str) -> Column:
        content, (title, digits) = self._content, _COLUMNS[measure]
        size, power = ("Area", "²") if content["spatial_dims"] == 2 else ("Volume", "³")
        unit, tolerance = content["unit"] or "n/a", content["tolerance"]
        title = title.format(unit=unit, tolerance=tolerance, size=size, power=power)
        return title, digits, "+" * (measure in ("volume_bias", *DIRECTIONS))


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
