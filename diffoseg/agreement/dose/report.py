"""The tables of a study's dose, from the "dose" of raters.json."""

from diffoseg.agreement.blinding import Names
from diffoseg.agreement.cells import table
from diffoseg.agreement.dose.study import OUTCOMES
from diffoseg.report.headline import Rows, Scores


class DoseReport:
    def __init__(self, content: Scores, names: Names) -> None:
        self._dose, self._names = content["dose"], names
        self._raters = names.in_order(content["raters"])

    def metrics(self, structure: str) -> Rows:
        columns = {
            "mean": ("Observers' mean", 2, ""),
            "range": ("Highest minus lowest", 2, ""),
            "sd": ("Their SD", 2, ""),
            "model_sd": ("The model's SD", 2, ""),
            "candidate": ("Candidate minus observers", 2, "+"),
        }
        own = self._dose["structures"].get(structure, {})
        rows = [(f"{m}, {unit}", own[m]) for m, unit in self._dose["metrics"].items() if m in own]
        used = {key: each for key, each in columns.items() if any(key in row for _, row in rows)}
        return table("Metric", rows, used) if rows else []

    def by_rater(self, structure: str) -> Rows:
        own = self._dose["structures"].get(structure, {})
        known = {
            m: own[m]["by_rater"] for m in self._dose["metrics"] if "by_rater" in own.get(m, {})
        }
        columns = {m: (f"{m}, {self._dose['metrics'][m]}", 2, "+") for m in known}
        rows = [
            (self._names.rater(rater), figures)
            for rater in self._raters
            if (figures := {m: each[rater] for m, each in known.items() if rater in each})
        ]
        return table("Minus the others", rows, columns) if rows else []

    def constraints(self) -> Rows:
        titles = ["Met with every outline", "Failed with every one", "Disputed", "Not known"]
        rows = [
            [self._names.structure(each["structure"]), each["constraint"]]
            + [str(each[key]) for key in ("patients", *OUTCOMES)]
            for each in self._dose["constraints"]
        ]
        return [["Structure", "Constraint", "Patients", *titles], *rows] if rows else []

    def disputed(self) -> Rows:
        names, has_model, rows = self._names, bool(self._dose["model"]), []
        for each in self._dose["disputed"]:
            outlines = {outline["rater"]: outline for outline in each["outlines"]}
            listed = [
                "; ".join(
                    f"{names.rater(rater)}: {outlines[rater]['value']:g}"
                    for rater in names.in_order(outlines)
                    if outlines[rater]["met"] is is_met
                )
                for is_met in (True, False)
            ]
            samples = [f"{each['samples_met']} of {each['samples']}"] * has_model
            where = [names.case(each["case"]), names.structure(each["structure"])]
            rows.append([*where, each["constraint"], *listed, *samples])
        titles = ["Met with", "Failed with", *["Samples that meet it"] * has_model]
        rows = sorted(rows) if names.is_blind else rows
        return [["Case", "Structure", "Constraint", *titles], *rows] if rows else []
