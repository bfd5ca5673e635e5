"""What a candidate gets wrong, by its findings against the reference's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from diffoseg.report_scoring.details import SLIGHT, is_elsewhere, is_placed, paired, severity_gap
from diffoseg.report_scoring.findings import SIDES, Finding, Reader, Reading
from diffoseg.report_scoring.mentions import PRESENT
from diffoseg.report_scoring.sentences import BODY
from diffoseg.report_scoring.vocabulary import DEVICES, Vocabulary

Kind = Literal[
    "false_finding", "omitted_finding", "wrong_location", "wrong_severity", "spurious_comparison",
    "omitted_comparison", "wrong_impression", "wrong_organ", "wrong_history", "grammar",
    "terminology",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)
# The others count these again, or are about the writing.
CLINICAL = KINDS[:6]

# Shares of an error: for a finding whose family the other report has, and for a further one of it.
_NEAR, _FURTHER = 0.3, 0.5
_BOTH = frozenset(SIDES)
_DENIALS = frozenset(["no", "not", "without"])
_FILLERS = _DENIALS | _BOTH | {"a", "an", "with"}
_GARBLED = re.compile(r"(?i)\b([a-z]{2,}) \1\b|\b(?:the|an|of|and|or|with|in)\W*$")


class Error(NamedTuple):
    """`amount` is the share of one error that it counts as. `finding` may be empty."""

    kind: Kind
    amount: float = 1
    finding: str = ""
    reference: str = ""
    candidate: str = ""

    def __str__(self) -> str:
        title = self.kind.replace("_", " ").capitalize() + f" ({self.finding})" * bool(self.finding)
        quotes = [
            f"the {who} says “{getattr(self, who)}”"
            for who in ("candidate", "reference")
            if getattr(self, who)
        ]
        return f"{title}: {', but '.join(quotes)}" if quotes else title


def errors_of(reference: Reading, candidate: Reading, reader: Reader) -> list[Error]:
    vocabulary = reader.vocabulary
    errors = [
        *_unmatched("false_finding", candidate.present, reference.findings, vocabulary),
        *_unmatched("omitted_finding", reference.present, candidate.findings, vocabulary),
    ]
    for one, other in _matches(reference, candidate, vocabulary):
        errors += _details(one, other, vocabulary)
    for name in reference.findings.keys() & candidate.findings.keys():
        errors += _comparison(name, reference, candidate, vocabulary)
    errors += _comparing(reference, candidate, errors)
    errors += _twins(reference, candidate, errors, reader)
    errors += [*_impression(reference, candidate, vocabulary), *_writing(reference, candidate)]
    return sorted(errors, key=lambda error: (KINDS.index(error.kind), -error.amount, error))


def _is_near(name: str, others: Mapping[str, Finding], vocabulary: Vocabulary) -> bool:
    terms = vocabulary.findings
    return any(
        vocabulary.family_of(other) in (vocabulary.family_of(name), *terms[name].near)
        or (
            terms[other].organ == terms[name].organ
            and (terms[other].general or terms[name].general)
        )
        for other, finding in others.items()
        if finding.certainty
    )


def _unmatched(
    kind: Kind,
    present: Mapping[str, Finding],
    others: Mapping[str, Finding],
    vocabulary: Vocabulary,
) -> Iterator[Error]:
    terms, families = vocabulary.findings, set[str]()
    for name in sorted(present, key=lambda n: (terms[n].vague, -present[n].certainty, n)):
        other, family = others.get(name), vocabulary.family_of(name)
        if (other and other.certainty) or (terms[name].vague and not other):
            continue
        amount = present[name].certainty
        if _is_near(name, others, vocabulary) and not (other and other.is_denied):
            amount *= _NEAR
        # "Opacity, which may be atelectasis or pneumonia" is one thing that was seen.
        if family in families or (terms[name].vague and families):
            amount *= _FURTHER
        families.add(family)
        quotes = (other.quote() if other else "", present[name].quote())
        yield Error(kind, amount, name, *(quotes if kind == "false_finding" else quotes[::-1]))


def _matches(
    reference: Reading, candidate: Reading, vocabulary: Vocabulary
) -> Iterator[tuple[Finding, Finding]]:
    """The findings that both have, and then as one the rest of each family that both have."""
    shared = reference.present.keys() & candidate.present.keys()
    yield from ((reference.present[name], candidate.present[name]) for name in shared)
    rests: tuple[dict[str, Finding], dict[str, Finding]] = ({}, {})
    for rest, reading in zip(rests, (reference, candidate), strict=True):
        for name in sorted(reading.present.keys() - shared):
            first = rest.get(family := vocabulary.family_of(name), Finding(name, ()))
            rest[family] = Finding(first.name, [*first.mentions, *reading.present[name].mentions])
    yield from ((rests[0][f], rests[1][f]) for f in rests[0].keys() & rests[1].keys())


def _error(kind: Kind, amount: float, one: Finding, other: Finding, *details: str) -> Error:
    return Error(kind, amount, one.name, one.quote(*details), other.quote(*details))


def _details(one: Finding, other: Finding, vocabulary: Vocabulary) -> Iterator[Error]:
    term = vocabulary.findings[one.name]
    if not term.vague and is_elsewhere(one, other, is_device=term.organ == DEVICES):
        yield _error("wrong_location", 1, one, other, "side", "zone", "tip", "size")
    if not term.vague and term.organ != DEVICES and (amount := severity_gap(one, other)):
        yield _error("wrong_severity", amount, one, other, "severity", "size")


def _comparison(
    name: str, reference: Reading, candidate: Reading, vocabulary: Vocabulary
) -> Iterator[Error]:
    one, other = reference.findings[name], candidate.findings[name]
    if vocabulary.findings[name].vague or bool(one.certainty) != bool(other.certainty):
        return
    if one.certainty and any(a.isdisjoint(b) for a, b in paired(one, other, "comparison")):
        yield _error("spurious_comparison", 1, one, other, "comparison")
        return
    ways: dict[Kind, tuple[Finding, Finding, Reading]] = {
        "spurious_comparison": (other, one, reference),
        "omitted_comparison": (one, other, candidate),
    }
    for kind, (own, theirs, reading) in ways.items():
        # The other report may say it of the same family, in the same sentence, or of everything.
        said = (reading.comparisons.get(key, set()) for key in (vocabulary.family_of(name), ""))
        lone = own.values("comparison").difference(*said)
        # Of what is absent, only that it has gone is news.
        if (lone := lone if own.certainty else lone & {"gone"}) and not theirs.values("comparison"):
            yield _error(kind, SLIGHT if lone == {"unchanged"} else 1, one, other, "comparison")


def _comparing(reference: Reading, candidate: Reading, errors: list[Error]) -> list[Error]:
    """Only one of the two refers to an earlier study at all."""
    kinds = {error.kind for error in errors}
    if candidate.compares and not reference.compares and "spurious_comparison" not in kinds:
        return [Error("spurious_comparison", SLIGHT, candidate=candidate.compares[0])]
    if reference.compares and not candidate.compares and "omitted_comparison" not in kinds:
        return [Error("omitted_comparison", SLIGHT, reference=reference.compares[0])]
    return []


def _twins(
    reference: Reading, candidate: Reading, errors: list[Error], reader: Reader
) -> Iterator[Error]:
    """Sentences that differ only in a side or a denial, whatever they are about."""

    def described(reading: Reading) -> dict[tuple[str, ...], dict[tuple, str]]:
        """By its other words, and then by its denial and its sides, each sentence."""
        found: dict[tuple[str, ...], dict[tuple, str]] = {}
        for text in sorted(s.labelled for s in reading.sentences if s.section in BODY):
            words = [token.word for token in reader.parse(text).tokens]
            facts = (not _DENIALS.isdisjoint(words), tuple(sorted(_BOTH.intersection(words))))
            found.setdefault(tuple(w for w in words if w not in _FILLERS), {})[facts] = text
        return found

    wanted, told = described(reference), {(error.kind, error.finding) for error in errors}
    for rest, given in sorted(described(candidate).items()):
        own = wanted.get(rest, {})
        lone = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        for old, new in zip(*lone, strict=False):
            kind: Kind = "false_finding" if old[0] else "omitted_finding"
            if old[0] == new[0]:
                kind = "wrong_location"
            is_told = any((kind, each.name) in told for each in reader.parse(own[old]).mentions)
            if not is_told and (old[0] != new[0] or (old[1] and new[1])):
                yield Error(kind, 1, "", own[old], given[new])


def _impression(reference: Reading, candidate: Reading, vocabulary: Vocabulary) -> Iterator[Error]:
    """A candidate may add to its impression what the reference has among its findings."""
    terms = vocabulary.findings
    wanted, given = reference.impression, candidate.impression
    if given is None:
        given = candidate.findings
    # With no impression to go by, what the reference has may be anywhere in the candidate.
    omitted = (reference.findings, candidate.findings) if wanted is None else (wanted, given)
    for kind, own, others in ((KINDS[0], given, reference.findings), (KINDS[1], *omitted)):
        present = {name: finding for name, finding in own.items() if finding.certainty}
        organs = {terms[name].organ for name, finding in others.items() if finding.certainty}
        for error in _unmatched(kind, present, others, vocabulary):
            yield error._replace(kind="wrong_impression")
            if terms[error.finding].organ not in organs:
                yield error._replace(kind="wrong_organ")


def _writing(reference: Reading, candidate: Reading) -> Iterator[Error]:
    histories = [
        sorted(s.text for s in r.sentences if s.section == "history")
        for r in (reference, candidate)
    ]
    words = [set(re.findall(r"[^\W\d]{4,}", " ".join(each).casefold())) for each in histories]
    if all(words) and words[0].isdisjoint(words[1]):
        yield Error("wrong_history", 1, "", histories[0][0], histories[1][0])
    wanted = Counter(reference.sentences)
    texts = {sentence.text for sentence in wanted}
    for sentence, count in Counter(candidate.sentences).items():
        is_garbled = sentence.text not in texts and _GARBLED.search(
            sentence.text.replace("XXXX", "X")
        )
        if sentence.section in BODY and (is_garbled or count > max(wanted[sentence], 1)):
            yield Error("grammar", candidate=sentence.text)
    yield from (Error("terminology", candidate=t) for t in candidate.lay if t not in reference.lay)


def credit_of(reference: Reading, candidate: Reading, vocabulary: Vocabulary) -> float:
    """How much of the reference the candidate has, in the findings' weights."""
    total = 0.0
    for name, finding in reference.present.items():
        share = (
            1
            if name in candidate.present
            else _FURTHER * _is_near(name, candidate.present, vocabulary)
        )
        total += (
            share
            * finding.certainty
            * vocabulary.findings[name].weight
            * (not vocabulary.findings[name].vague)
        )
    return total


def s_score(reference: Reading, candidate: Reading, vocabulary: Vocabulary) -> float:
    """The mean of the F1 over findings, and of how those that match agree in their details."""
    wanted, given = (
        {name: own for name, own in each.present.items() if not vocabulary.findings[name].vague}
        for each in (reference, candidate)
    )
    agreements = []
    for name in sorted(wanted.keys() & given.keys()):
        one, other, is_device = (
            wanted[name],
            given[name],
            vocabulary.findings[name].organ == DEVICES,
        )
        agreements += [
            (one.certainty == PRESENT) == (other.certainty == PRESENT),
            bool(one.values("severity")) == bool(other.values("severity"))
            and (is_device or not severity_gap(one, other)),
            is_placed(one) == is_placed(other)
            and not is_elsewhere(one, other, is_device=is_device),
        ]
    if not agreements:
        return float(not (wanted or given))
    f1 = 2 * len(wanted.keys() & given.keys()) / (len(wanted) + len(given))
    return (f1 + sum(agreements) / len(agreements)) / 2
