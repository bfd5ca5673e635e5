"""A study's report.html, with the real names or with codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from diffoseg.agreement.blinding import Names
from diffoseg.agreement.direction import spread_of
from diffoseg.agreement.dose.report import DoseReport
from diffoseg.agreement.figures import histograms, spread_figure
from diffoseg.agreement.findings import findings
from diffoseg.agreement.report import Report
from diffoseg.agreement.study import Study
from diffoseg.report.closeups import GalleryCase
from diffoseg.report.headline import Scores
from diffoseg.report.pages import heat_map, picture, render_page
from diffoseg.utils.threads import in_threads

# With more raters, tables of pairs cannot be read, and the page leaves them to the files.
_MOST_TABULATED = 20


class Pages:
    def __init__(self, content: Scores, study: Study) -> None:
        self._content, self._study = content, study
        worst = {name: own for name, own in study.worst.items() if own.geometry.is_placed_volume}
        spreads = in_threads(lambda w: spread_of(w.outlines, w.geometry.spacing), [*worst.values()])
        self._spreads = {
            name: spread_figure(spread, own.geometry)
            for (name, own), spread in zip(worst.items(), spreads, strict=True)
            if spread
        }
        self._curves = study.dose.drawn if study.dose else {}
        self._histograms = {name: histograms(cases) for name, cases in self._curves.items()}

    def page(self, names: Names) -> str:
        content, study, pairs = self._content, self._study, self._content["pairwise_dice"]
        raters = names.in_order(study.raters)
        tabulated = raters if len(raters) <= _MOST_TABULATED else []
        heat = heat_map([(names.rater(r), None, pairs.get(r, {})) for r in tabulated], tabulated)
        cases = [[names.case(c["case"]), f"{c['dice']:.3f}"] for c in content["most_disputed"]]
        dosed = content["dose"]["structures"] if content["dose"] else {}
        return render_page(
            "agreement.html",
            "diffoseg.agreement",
            content=content,
            names=names,
            raters=[names.rater(rater) for rater in raters],
            structures=[n for n in study.structures if n in content["structures"] or n in dosed],
            findings=findings(content, names),
            report=Report(content, names),
            dose=DoseReport(content, names),
            pairwise=heat if pairs else [],
            pair_counts=sorted({e["patients"] for own in pairs.values() for e in own.values()}),
            disputed=[["Case", "Pairwise Dice"], *cases],
            picture=self._picture(study.disputed, names) if study.disputed else None,
            pictures={n: self._picture([own.picture], names) for n, own in study.worst.items()},
            spreads=self._spreads,
            histograms=self._histograms,
            curves={n: [names.case(c.case) for c in own] for n, own in self._curves.items()},
        )

    def _picture(self, cases: Sequence[GalleryCase], names: Names) -> dict[str, Any]:
        renamed = []
        for case in cases:
            rows = [
                replace(
                    row,
                    title=f"{names.case(case.case)}, {row.title}",
                    raters={names.rater(r): row.raters[r] for r in names.in_order(row.raters)},
                )
                for row in case.rows
            ]
            renamed.append(replace(case, rows=rows))
        return picture(renamed, [names.rater(r) for r in names.in_order(self._study.raters)])
