"""The folder that `evaluate` and `score` write: the scores, and a report that pictures cases."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.listing import full_path
from diffoseg.evaluation.files import ScoreFiles
from diffoseg.evaluation.masks import Prediction, raters_masks
from diffoseg.evaluation.measures import MARKED_BY, SCORES_FILE
from diffoseg.evaluation.per_case import GED, ScoredCase, score_case
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.report.closeups import CloseUp, Gallery, close_ups
from diffoseg.report.pages import scores_page
from diffoseg.utils.files import write_json, write_text

RESULTS = [SCORES_FILE, "cases.csv", "report.html"]
SCORES = ResultKind("scores", beside(*RESULTS))

Draw = Callable[[], Sequence[CloseUp]]


class Results(ScoreFiles):
    def __post_init__(self) -> None:
        super().__post_init__()
        # A case that nobody marked is too easy to be a best case, so those are only a fallback.
        self._gallery, self._unmarked = Gallery(), Gallery()

    def score(
        self, entry: CaseFiles, case: Case, masks: Mapping[str, Prediction], as_read: Case
    ) -> tuple[ScoredCase, Draw]:
        """With what pictures its worst structure. It keeps nothing, so any process may call it."""
        raters = raters_masks(case, self.scoring.labels)
        drawn = raters if as_read is case else raters_masks(as_read, self.scoring.labels)
        scored = score_case(entry, case, raters, masks, self.scoring, drawn)
        name = max(scored.geds, key=scored.geds.__getitem__)
        title = ", ".join(filter(None, [entry.id, name, f"GED {scored.geds[name]:.3f}"]))
        shown = (case.image, raters[name], masks[name].samples, masks[name].prompted)
        return scored, partial(close_ups, title, *shown)

    def keep(self, case: ScoredCase, draw: Draw) -> None:
        """`draw` is called only if the gallery wants the case."""
        self.add(case)
        gallery = self._unmarked if case.info.groups[MARKED_BY] == "0" else self._gallery
        gallery.offer(case.info.id, case.scores.mean(GED), draw)

    def write(self, output: Output, scored: Path, split: str, **about: Any) -> dict[str, Any]:
        """`scored` is the model, or the folder of masks. Returns the content of scores.json."""
        source = {"name": telling_name(scored), "data": full_path(self.cohort.path).name}
        scores, table = self.contents({**source, "split": split, **about})
        page = scores_page(scores, (self._gallery or self._unmarked).thirds())
        with output.writing() as folder:
            write_text(folder / "cases.csv", table)
            write_text(folder / "report.html", page)
            write_json(folder / SCORES_FILE, scores)
        return scores


def telling_name(path: Path) -> str:
    """The folder's name, after its parents' where it only counts folds or seeds, as "0" does."""
    parts = list(full_path(path).parts[1:])
    name = parts[-1:]
    while len(name) < len(parts) and re.fullmatch(r"(?i)(fold|seed|run|[-_ \d])*\d", name[0]):
        name = parts[-len(name) - 1 :]
    return "/".join(name)
