"""What a candidate gets wrong, by its findings against the reference's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from diffoseg.report_scoring.findings import GRADES, Finding, Reader, Reading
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

# Shares of an error: for a finding whose family the other report has, for a further one of a
# family, and for a difference of one grade or in saying "unchanged".
_NEAR, _FURTHER, _SLIGHT = 0.3, 0.5, 0.5
_SIZE_RATIO, _TIP_MILLIMETRES = 1.5, 15
_BOTH = frozenset(["left", "right"])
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
    for name in reference.findings.keys() & candidate.findings.keys():
        errors += _differences(reference.findings[name], candidate.findings[name], vocabulary)
    errors += _comparing(reference, candidate, errors)
    errors += _twins(reference, candidate, errors, reader)
    errors += [*_impression(reference, candidate, vocabulary), *_writing(reference, candidate)]
    return sorted(errors, key=lambda error: (KINDS.index(error.kind), -error.amount, error))


def _is_near(name: str, others: Mapping[str, Finding], vocabulary: Vocabulary) -> bool:
    terms = vocabulary.findings
    return any(
        vocabulary.family_of(other) == vocabulary.family_of(name)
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


def _differences(reference: Finding, candidate: Finding, vocabulary: Vocabulary) -> Iterator[Error]:
    def error(kind: Kind, amount: float, *details: str) -> Error:
        quotes = (each.quote(*details) for each in (reference, candidate))
        return Error(kind, amount, reference.name, *quotes)

    term = vocabulary.findings[reference.name]
    if term.vague or bool(reference.certainty) != bool(candidate.certainty):
        return
    wanted, given = (each.values("comparison") for each in (reference, candidate))
    if not reference.certainty:  # Of what is absent, only that it has gone is news.
        wanted, given = wanted & {"gone"}, given & {"gone"}
    if (invented := given - wanted) and not (invented == {"unchanged"} and given & wanted):
        is_slight = invented == {"unchanged"} and not wanted
        yield error("spurious_comparison", _SLIGHT if is_slight else 1, "comparison")
    elif wanted and not given:
        yield error("omitted_comparison", _SLIGHT if wanted == {"unchanged"} else 1, "comparison")
    if not reference.certainty:
        return
    if is_elsewhere(reference, candidate, is_device=term.organ == DEVICES):
        yield error("wrong_location", 1, "side", "zone", "tip", "size")
    if term.organ != DEVICES and (amount := severity_gap(reference, candidate)):
        yield error("wrong_severity", amount, "severity", "size")


def places(finding: Finding) -> set[tuple[str, str]]:
    """Each side and zone. A mention that says less than another does not hide a difference."""
    found = set()
    for _, mention in finding.stated:
        sides = mention.values("side")
        sides = set(_BOTH) if sides - _BOTH else sides
        zones = mention.values("zone") | mention.values("tip")
        found |= {(side, zone) for side in sides or [""] for zone in zones or [""]}
    sided = {side for side, _ in found if side} or {""}
    found = {(own, zone) for side, zone in found for own in ([side] if side else sided)}
    return {(s, z) for s, z in found if z or sum(s == side for side, _ in found) == 1} - {("", "")}


def is_elsewhere(one: Finding, other: Finding, *, is_device: bool) -> bool:
    """Whether both say where it is, and differ."""
    own, theirs = places(one), places(other)
    sides = [{side for side, _ in each if side} for each in (own, theirs)]
    leans = [each.values("side") - {"both", *_BOTH} for each in (one, other)]
    if any(all(pair) and pair[0] != pair[1] for pair in (sides, leans)):
        return True
    for side in {side for side, _ in own}:
        zones = [
            {z for s, z in each if z and (s == side or not s or not side)} for each in (own, theirs)
        ]
        if all(zones) and zones[0].isdisjoint(zones[1]):
            return True
    gaps = [abs(a - b) for a in _sizes(one) for b in _sizes(other)]
    return is_device and min(gaps, default=0) > _TIP_MILLIMETRES


def severity_gap(one: Finding, other: Finding) -> float:
    """As a share of an error. It is 0 unless both give a grade, or both a size."""
    own, theirs = ({*map(GRADES.index, each.values("severity"))} for each in (one, other))
    grades = abs(max(own) - max(theirs)) if own and theirs else 0
    sizes = [max(_sizes(each), default=0) for each in (one, other)]
    return 1 if grades > 1 or 0 < _SIZE_RATIO * min(sizes) < max(sizes) else _SLIGHT * grades


def _sizes(finding: Finding) -> list[float]:
    return [float(size) for size in finding.values("size")]


def _comparing(reference: Reading, candidate: Reading, errors: list[Error]) -> list[Error]:
    """Only one of the two refers to an earlier study at all."""
    kinds = {error.kind for error in errors}
    if candidate.compares and not reference.compares and "spurious_comparison" not in kinds:
        return [Error("spurious_comparison", _SLIGHT, candidate=candidate.compares[0])]
    if reference.compares and not candidate.compares and "omitted_comparison" not in kinds:
        return [Error("omitted_comparison", _SLIGHT, reference=reference.compares[0])]
    return []


def _twins(
    reference: Reading, candidate: Reading, errors: list[Error], reader: Reader
) -> Iterator[Error]:
    """Sentences that differ only in a side or a denial, whatever they are about."""

    def described(reading: Reading) -> dict[tuple[str, ...], dict[tuple, str]]:
        found: dict[tuple[str, ...], dict[tuple, str]] = {}
        for text in sorted(s.labelled for s in reading.sentences if s.section in BODY):
            words = [token.word for token in reader.parse(text).tokens]
            facts = (not _DENIALS.isdisjoint(words), *(w for w in words if w in _BOTH))
            found.setdefault(tuple(w for w in words if w not in _FILLERS), {})[facts] = text
        return found

    wanted, told = described(reference), {(error.kind, error.finding) for error in errors}
    for rest, variants in sorted(described(candidate).items()):
        own = wanted.get(rest, {})
        if (new := sorted(variants.keys() - own.keys())) and (
            old := sorted(own.keys() - variants.keys())
        ):
            (denials, *sides), (wanted_denials, *wanted_sides) = new[0], old[0]
            kind: Kind = "false_finding" if denials < wanted_denials else "omitted_finding"
            if denials == wanted_denials:
                if len(sides) != len(wanted_sides) or (
                    "and" in rest
                    and {*sides} == _BOTH
                    and len(sides) == 2
                    and len(reader.parse(own[old[0]]).mentions) == 1
                ):
                    continue
                kind = "wrong_location"
            names = [each.name for each in reader.parse(own[old[0]]).mentions]
            if not any((kind, name) in told for name in names):
                yield Error(kind, 1, "", own[old[0]], variants[new[0]])


def _impression(reference: Reading, candidate: Reading, vocabulary: Vocabulary) -> Iterator[Error]:
    """A candidate may add to its impression what the reference has among its findings."""
    terms = vocabulary.findings
    for kind, own, others in (
        (KINDS[0], candidate.impression, reference.findings),
        (KINDS[1], reference.impression, candidate.impression),
    ):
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
            bool(places(one)) == bool(places(other))
            and not is_elsewhere(one, other, is_device=is_device),
        ]
    if not agreements:
        return float(not (wanted or given))
    f1 = 2 * len(wanted.keys() & given.keys()) / (len(wanted) + len(given))
    return (f1 + sum(agreements) / len(agreements)) / 2
