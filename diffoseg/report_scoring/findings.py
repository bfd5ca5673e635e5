"""A report as its findings, each with presence, certainty, severity, location and comparison."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from diffoseg.report_scoring.mentions import ABSENT, Mention, parsed
from diffoseg.report_scoring.phrases import tokens_of
from diffoseg.report_scoring.sentences import BODY, Sentence, sentences_of
from diffoseg.report_scoring.vocabulary import Vocabulary

SIDES = ("left", "right")
GRADES = ("mild", "moderate", "severe")
_SHORT = 8


@dataclass(frozen=True)
class Finding:
    """All that a report says of one thing. To affirm it anywhere outweighs a denial."""

    name: str
    mentions: Sequence[tuple[Sentence, Mention]]

    @cached_property
    def certainty(self) -> float:
        """0 where it is absent."""
        return max(mention.certainty for _, mention in self.mentions)

    @cached_property
    def stated(self) -> list[tuple[Sentence, Mention]]:
        """The mentions that count, in an order that does not depend on the report's."""
        own = (pair for pair in self.mentions if bool(pair[1].certainty) == bool(self.certainty))
        return sorted(own, key=lambda pair: (-pair[1].certainty, pair[0].labelled))

    @property
    def is_denied(self) -> bool:
        """In so many words, and not only by calling a part normal."""
        return self.certainty == ABSENT and any(m.denial for _, m in self.mentions)

    def values(self, kind: str) -> set[str]:
        return set().union(*(mention.values(kind) for _, mention in self.stated))

    def by_side(self, kind: str) -> dict[str, set[str]]:
        """The values for "left", for "right", and under "" those that name no side.

        In "large right and small left", a detail belongs to the nearest side.
        """
        found: dict[str, set[str]] = {}
        for _, mention in self.stated:
            sides = [tag for tag in mention.details if tag.kind == "side"]
            for tag in (tag for tag in mention.details if tag.kind == kind):
                own = min(sides, key=lambda s: abs(s.start - tag.start - 0.1), default=None)
                names = SIDES if own and own.value not in SIDES else [own.value if own else ""]
                for name in names:
                    found.setdefault(name, set()).add(tag.value)
        return found

    def quote(self, *kinds: str) -> str:
        """A sentence, if possible one that gives such a detail."""
        telling = (s for s, mention in self.stated if any(map(mention.values, kinds)))
        return next(telling, self.stated[0][0]).labelled


@dataclass(frozen=True)
class Reading:
    """Attributes:
    unread: Why the text cannot be judged, if it cannot.
    impression: None if it has no such heading.
    compares: The sentences that refer to an earlier study.
    comparisons: What those say, by the families that they name, or under "" if they name none.
    lay: The sentences with words that a radiologist would not use.
    """

    sentences: Sequence[Sentence]
    findings: Mapping[str, Finding]
    impression: Mapping[str, Finding] | None
    unread: str
    compares: Sequence[str]
    comparisons: Mapping[str, set[str]]
    lay: Sequence[str]

    @cached_property
    def present(self) -> dict[str, Finding]:
        return {name: each for name, each in self.findings.items() if each.certainty}


class Reader:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # Reports repeat their sentences, and systems share their references.
        self.parse = lru_cache(2**12)(partial(parsed, vocabulary=vocabulary))

    def __call__(self, report: str) -> Reading:
        sentences = sentences_of(report, self.vocabulary)
        body = [each for each in sentences if each.section in BODY]
        findings, last = self._findings(body), [s for s in body if s.section == "impression"]

        def with_tag(*kinds: str) -> list[str]:
            own = (s.labelled for s in body)
            return sorted(
                {text for text in own if any(t.kind in kinds for t in self.parse(text).tags)}
            )

        compares = sorted({s.labelled for s in body if self.parse(s.labelled).comparisons})
        comparisons: dict[str, set[str]] = {}
        for parse in map(self.parse, compares):
            for family in [self.vocabulary.family_of(m.name) for m in parse.mentions] or [""]:
                comparisons.setdefault(family, set()).update(parse.comparisons)
        unread = self._why_unread(
            report, findings, general=bool(compares or with_tag("normal", "denied before"))
        )
        impression = self._findings(last) if last else None
        return Reading(
            sentences, findings, impression, unread, compares, comparisons, with_tag("lay")
        )

    def _findings(self, sentences: Iterable[Sentence]) -> dict[str, Finding]:
        found: dict[str, list[tuple[Sentence, Mention]]] = {}
        for sentence in sentences:
            for mention in self.parse(sentence.labelled).mentions:
                found.setdefault(mention.name, []).append((sentence, mention))
        findings = {name: Finding(name, found[name]) for name in sorted(found)}
        terms = self.vocabulary.findings
        exact = {
            terms[n].organ for n, own in findings.items() if own.certainty and not terms[n].general
        }
        return {
            n: f for n, f in findings.items() if not (terms[n].general and terms[n].organ in exact)
        }

    def _why_unread(self, report: str, findings: Mapping[str, Finding], *, general: bool) -> str:
        """`general`: it says that something is normal, absent or as before."""
        words = [token.word for token in tokens_of(report)]
        counts = Counter(tag.value for tag in self.vocabulary.subject_phrases.tags(words))
        terms = (self.vocabulary.findings[name] for name in findings)
        of_chest = max(counts["chest"], any(not term.anywhere for term in terms))
        if counts["foreign"] > counts["english"]:
            return "it is not in English"
        if counts["elsewhere"] > 2 * of_chest:
            return "it is not about the chest"
        is_summary = general and (of_chest or len(words) <= _SHORT)
        return "" if findings or is_summary else "no finding is recognised in it"
