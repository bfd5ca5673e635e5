"""One pair's score, sub-scores and reasons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from rapidfuzz.distance import Indel
from sacrebleu.metrics import BLEU

from diffoseg.report_scoring.criteria import Criteria
from diffoseg.report_scoring.errors import CLINICAL, Error, credit_of, errors_of, s_score
from diffoseg.report_scoring.findings import Reader, Reading
from diffoseg.report_scoring.pairs import Pair

NOT_SCORED = "Not scored"
_BLEU = BLEU(lowercase=True, effective_order=True)


@dataclass(frozen=True)
class Compared:
    """Attributes:
    tally: As `Criteria.tallied` gives it.
    is_void: The candidate says nothing that can be read, and so omits everything.
    """

    reference: Reading
    candidate: Reading
    errors: Sequence[Error]
    tally: np.ndarray
    credit: float
    is_void: bool


class Learnt(Protocol):
    def revised(self, compared: Compared) -> tuple[np.ndarray, list[str]]:
        """Its own tally, and further reasons."""


@dataclass(frozen=True)
class Scorer:
    reader: Reader
    criteria: Criteria
    learnt: Learnt | None = None

    def compared(self, reference: Reading, candidate: Reading) -> Compared:
        vocabulary, is_void = self.reader.vocabulary, bool(candidate.unread)
        candidate = self.reader("") if is_void else candidate
        errors = errors_of(reference, candidate, self.reader)
        if is_void and not any(error.kind == "omitted_finding" for error in errors):
            # To say that all is normal is a finding too.
            said = min(sentence.labelled for sentence in reference.sentences)
            errors.insert(0, Error("omitted_finding", reference=said))
        tally, credit = (
            self.criteria.tallied(errors, vocabulary),
            credit_of(reference, candidate, vocabulary),
        )
        return Compared(reference, candidate, errors, tally, credit, is_void)

    def row(self, pair: Pair) -> dict[str, Any]:
        """Of scores.csv. None stands for a blank."""
        names, vocabulary = self.criteria.names, self.reader.vocabulary
        row: dict[str, Any] = {"id": pair.id} | ({"system": pair.system} if pair.system else {})
        row |= dict.fromkeys(["score", "errors", *names, "s_score"])
        row |= {
            "bleu": bleu(pair.reference, pair.candidate),
            "rouge_l": rouge_l(pair.reference, pair.candidate),
        }
        reference, candidate = self.reader(pair.reference), self.reader(pair.candidate)
        if reference.unread:
            return row | {
                "reasons": f"{NOT_SCORED}: the reference cannot be judged, as {reference.unread}."
            }
        own = self.compared(reference, candidate)
        criteria = self.criteria.root.values()
        reasons = [str(e) for e in own.errors if any(c.takes(e, vocabulary) for c in criteria)]
        (counts, costs), more = own.tally, list[str]()
        if own.is_void:
            why = candidate.unread if pair.candidate else "it is empty"
            reasons.insert(0, f"The candidate omits everything, as {why}")
        elif self.learnt:
            (counts, costs), more = self.learnt.revised(own)
        if self.criteria.are_checks:
            parts = self.criteria.points(counts) * (not own.is_void)
            score, errors = parts.sum(), sum(e.amount for e in own.errors if e.kind in CLINICAL)
        else:
            parts, score, errors = counts, self.criteria.score(costs, own.credit), counts.sum()
        alike = s_score(reference, own.candidate, vocabulary)
        numbers = [score * (not own.is_void), errors, *parts, alike * (not own.is_void)]
        row |= {
            key: round(float(n), 4)
            for key, n in zip(["score", "errors", *names, "s_score"], numbers, strict=True)
        }
        return row | {"reasons": " | ".join(reasons + more)}


def bleu(reference: str, candidate: str) -> float:
    """sacreBLEU's BLEU-4 of one pair, in lower case and from 0 to 1."""
    texts = [" ".join(text.split()) for text in (candidate, reference)]
    return round(_BLEU.sentence_score(texts[0], texts[1:]).score / 100, 4)


def rouge_l(reference: str, candidate: str) -> float:
    """The F1 of the longest common subsequence of words, which is the Indel similarity."""
    words = [re.findall(r"[^\W_]+", text.casefold()) for text in (reference, candidate)]
    return round(Indel.normalized_similarity(*words), 4) if all(words) else 0.0
