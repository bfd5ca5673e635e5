"""Criteria: which errors each sub-score counts, and how the sub-scores make the score."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, RootModel

from diffoseg.report_scoring.errors import KINDS, Error, Kind
from diffoseg.report_scoring.vocabulary import Strict, Vocabulary, validated
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import folded
from diffoseg.utils.yaml_text import read_yaml

# The columns of scores.csv that are no criterion's.
BEFORE, AFTER = ("id", "system", "score", "errors"), ("s_score", "bleu", "rouge_l", "reasons")
# As if the two shared half a finding, so that errors still count where they share none.
_PRIOR = 0.5
_FAILS = 0.5
_MOST = 50
_EXAMPLE = (
    "Write YAML such as 'missed: {errors: [omitted_finding], weight: 2}'. "
    f"The errors are: {', '.join(KINDS)}."
)


class Criterion(Strict):
    """Attributes:
    findings: Only the errors in these findings, families or organs count. Empty means all.
    check: It passes or fails as a whole, and is worth `weight` points.
    """

    errors: Annotated[tuple[Kind, ...], Field(min_length=1)]
    findings: tuple[str, ...] = ()
    weight: PositiveFloat = 1
    check: bool = False

    def takes(self, error: Error, vocabulary: Vocabulary) -> bool:
        term = vocabulary.findings.get(error.finding)
        names = (error.finding, term.family, term.organ) if term else ()
        return error.kind in self.errors and (
            not self.findings or any(n in self.findings for n in names)
        )


class Criteria(RootModel[Annotated[dict[str, Criterion], Field(min_length=1, max_length=_MOST)]]):
    @property
    def names(self) -> list[str]:
        return list(self.root)

    @property
    def are_checks(self) -> bool:
        return all(each.check for each in self.root.values())

    @property
    def weights(self) -> np.ndarray:
        return np.array([each.weight for each in self.root.values()])

    def tallied(self, errors: Iterable[Error], vocabulary: Vocabulary) -> np.ndarray:
        """(2, criteria): the count of errors, and the same with each finding's weight."""
        tally = np.zeros((2, len(self.root)))
        for error in errors:
            term = vocabulary.findings.get(error.finding)
            takers = [each.takes(error, vocabulary) for each in self.root.values()]
            tally[:, takers] += error.amount * np.array([[1], [term.weight if term else 1]])
        return tally

    def points(self, counts: np.ndarray) -> np.ndarray:
        """Of checks: what each earns, out of 100 in all."""
        return 100 * self.weights / self.weights.sum() * (counts < _FAILS)

    def score(self, costs: np.ndarray, credit: Any) -> Any:
        """Of counts: an F1 from 0 to 100, in which findings and errors have their weights."""
        return 100 * (credit + _PRIOR) / (credit + _PRIOR + costs @ self.weights / 2)


@cache
def _presets() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_suffix(".yaml"), _EXAMPLE)


def criteria_named(source: StrPath, vocabulary: Vocabulary) -> Criteria:
    """A preset, or a file."""
    if (content := _presets().get(str(source))) is None:
        if not Path(source).is_file():
            cause = f"{str(source)!r} is neither a preset of criteria nor a file."
            raise DiffosegError(cause, suggest(str(source), _presets()))
        content = read_yaml(source, _EXAMPLE)
    criteria = validated(Criteria, content, source, _EXAMPLE)
    terms = vocabulary.findings
    known = sorted({*terms, *(t.organ for t in terms.values()), *map(vocabulary.family_of, terms)})
    for name, criterion in criteria.root.items():
        if folded(name) in BEFORE + AFTER:
            raise DiffosegError(f"scores.csv has a column {name} already.", "Rename it.", source)
        for unknown in (each for each in criterion.findings if each not in known):
            raise DiffosegError(
                f"there is no finding {unknown!r}.", suggest(unknown, known), source
            )
        if criterion.check and not criteria.are_checks:
            raise DiffosegError("mixes checks with counts.", "Give `check` to all or none.", source)
    return criteria
