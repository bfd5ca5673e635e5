"""The findings that one sentence names: whether each is there, and its details.

A sentence is cut into clauses at words such as "but", and those into segments at commas and words
such as "and". A denial or a doubt reaches over a clause, and a detail belongs to a segment.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from diffoseg.report_scoring.phrases import Tag, Token, tokens_of
from diffoseg.report_scoring.vocabulary import DEVICES, Vocabulary
from diffoseg.utils.errors import DiffosegError

ABSENT, POSSIBLE, PROBABLE, PRESENT = 0.0, 0.5, 0.8, 1.0
MOST_WORDS = 400
DETAILS = ("side", "zone", "tip", "severity", "comparison", "size")
_MILLIMETRES = {
    "mm": 1,
    "millimeter": 1,
    "millimeters": 1,
    "cm": 10,
    "centimeter": 10,
    "centimeters": 10,
}
_HEDGES = {"probable before": PROBABLE, "possible before": POSSIBLE}
_STATES = ("states", "normal", "abnormal")
_LONGEST_LABEL, _NEAR, _FAR = 6, 3, 14
_PLACES = ("side", "zone")
_OPENINGS = ("opening", "severity", "comparison", "side")
_FORMERLY = ("previously", "was", "from")
_VERBS = frozenset(["is", "are", "was", "were"])
_OF = frozenset(["of", "the", "in", "at", "within", "involving", "along"])


@dataclass
class Mention:
    """Attributes:
    tag: Its name, or the state that its part is in.
    first: Its first token.
    denial: The words that deny it.
    """

    name: str
    tag: Tag
    first: int
    certainty: float = PRESENT
    denial: Tag | None = None
    details: list[Tag] = field(default_factory=list)

    def values(self, kind: str) -> set[str]:
        return {tag.value for tag in self.details if tag.kind == kind}


@dataclass(frozen=True)
class Parse:
    tokens: Sequence[Token]
    tags: Sequence[Tag]
    mentions: Sequence[Mention]
    comparisons: frozenset[str]


def parsed(sentence: str, vocabulary: Vocabulary) -> Parse:
    tokens = tokens_of(sentence)
    words = [token.word for token in tokens]
    if len(words) > MOST_WORDS:
        cause = f"a sentence has {len(words):,} words and marks, and the limit is {MOST_WORDS}."
        raise DiffosegError(cause, f"Put full stops into “{sentence[:60]}…”.")
    tags = vocabulary.phrases.tags(words)
    for at, (number, unit) in enumerate(pairwise(words)):
        if unit in _MILLIMETRES and number[0].isdecimal() and words[at - 1] not in _FORMERLY:
            tags.append(Tag("size", str(float(number) * _MILLIMETRES[unit]), at, at + 2))
    tags += [Tag(word, "", at, at + 1) for at, word in enumerate(words) if word in ",;:()?"]
    tags.sort(key=lambda tag: tag.start)
    mentions, comparisons = list[Mention](), set[str]()
    for own_tags in _clauses(tags):
        own = (clause := _Clause(own_tags, words, vocabulary)).read()
        states = {each.tag.start for each in own if each.tag.kind == "states"}
        # "Increased markings" compares nothing.
        compared = [t for t in clause.details() if t.kind == "comparison" and t.start not in states]
        comparisons.update(tag.value for tag in compared)
        for last in () if own else mentions[-1:]:  # "An effusion, which has improved"
            last.details += compared
        mentions += own
    return Parse(tokens, tags, _with_label(mentions, tags, words), frozenset(comparisons))


def _clauses(tags: Sequence[Tag]) -> Iterator[list[Tag]]:
    clause: list[Tag] = []
    for tag in tags:
        # "If there is"
        is_conditional = any(each.kind == "aside" and each.end == tag.start for each in clause[-1:])
        if tag.kind == ";" or (tag.kind == "turn" and not is_conditional):
            yield clause
            clause = []
        else:
            clause.append(tag)
    yield clause


def _with_label(
    mentions: list[Mention], tags: Sequence[Tag], words: Sequence[str]
) -> list[Mention]:
    """In "Effusion: none seen", the label names a finding, and the rest says what there is."""
    if ":" not in words[: _LONGEST_LABEL + 1]:
        return mentions
    colon = words.index(":")
    body = [each for each in mentions if each.tag.start > colon]
    answers = [
        t for t in tags if t.start > colon and t.kind in ("denied before", "denied after", "normal")
    ]
    kept = []
    labels = [each for each in mentions if each.tag.start < colon]
    # "Effusion or pneumothorax: small effusion" says nothing for the other.
    is_answered = not {each.name for each in labels}.isdisjoint(each.name for each in body)
    for mention in labels:
        if same := [each for each in body if each.name == mention.name]:
            same[0].details += [tag for tag in mention.details if tag.start < colon]
        if is_answered:
            continue
        if answers and not any(each.certainty for each in body):
            mention.certainty, mention.denial = ABSENT, answers[0]
        kept.append(mention)
    return kept + body


class _Clause:
    def __init__(self, tags: list[Tag], words: Sequence[str], vocabulary: Vocabulary) -> None:
        self.tags, self.words, self.terms = tags, words, vocabulary.findings
        self.breaks = self._of("link", ",", "(", ")", *_HEDGES, "possible after", "denied before")

    def read(self) -> list[Mention]:
        stated = list(self._stated())
        # The "calcified" of an aorta is no calcification of its own.
        taken = {each.tag.start for each in stated if each.tag.kind == "states"}
        named = [Mention(t.value, t, t.start) for t in self._of("words") if t.start not in taken]
        mentions = sorted(named + stated, key=lambda each: (each.tag.start, each.name))
        mentions = [each for each in mentions if not self._is_aside(each.tag.start)]
        for mention in mentions:
            self._judge(mention)
        self._give_details([each for each in mentions if each.tag.kind != "normal"])
        return mentions

    def details(self) -> list[Tag]:
        return [tag for tag in self._of(*DETAILS) if not self._between(0, tag.start, "aside")]

    def _of(self, *kinds: str) -> list[Tag]:
        return [tag for tag in self.tags if tag.kind in kinds]

    def _between(self, start: int, end: int | None, *kinds: str) -> list[Tag]:
        end = len(self.words) if end is None else end
        return [tag for tag in self.tags if start <= tag.start < end and tag.kind in kinds]

    def _segment(self, tag: Tag) -> int:
        return sum(each.start <= tag.start for each in self.breaks)

    def _stated(self) -> Iterator[Mention]:
        """Such as "the heart is enlarged", "enlargement of the heart" and "the heart is normal"."""
        for part in self._of("parts"):
            nouns = self._between(part.end, part.end + 1, "words", "states")
            if nouns and all(tag.value != part.value for tag in nouns) and nouns[0].kind == "words":
                continue  # The "hilar" of a hilar mass.
            states = [tag for tag in self._of(*_STATES) if tag.value in ("", part.value)]
            earlier = [tag for tag in states if tag.end <= part.start]
            before = [tag for tag in earlier if self._modifies(tag, part)]
            after = [t for t in states if t.start >= part.end and self._is_said_of(t, part)]
            shared = [tag for tag in earlier if tag.kind == "normal"]
            if state := next(iter(before[-1:] + after + shared[-1:]), None):
                yield Mention(part.value, state, min(part.start, state.start))
            elif any(tag.value == "unchanged" for tag in self._of("comparison")):
                yield Mention(part.value, part._replace(kind="normal"), part.start)

    def _other_findings(self, start: int, end: int, like: Tag) -> list[Tag]:
        """An aorta may be tortuous and calcified, so those of its own family do not count."""
        family = self.terms[like.value].family or like.value
        return [
            t for t in self._between(start, end, "words") if self.terms[t.value].family != family
        ]

    def _modifies(self, state: Tag, noun: Tag) -> bool:
        """Whether a state that comes first is an adjective of the noun, or is "of" it."""
        gap, is_of = self.words[state.end : noun.start], self.words[state.end] in _OF
        is_predicate = gap and not is_of and self.words[max(state.start - 1, 0)] in _VERBS
        stops = self._other_findings(state.end, noun.start, noun)
        stops += self._between(state.end, noun.start, ":", "denied before", "parts")
        if not self._between(state.end, noun.start, "words"):
            stops += self._between(state.end, noun.start, "link", ",")
        return len(gap) <= _NEAR * (1 + is_of) and not (stops or is_predicate)

    def _is_said_of(self, state: Tag, part: Tag) -> bool:
        """Of a state that follows. It is not so in "the heart and enlarged nodes"."""
        nouns = self._between(state.end, None, "parts", "words")
        is_apart = self._segment(state) != self._segment(part)
        is_adjective = nouns and self._modifies(state, nouns[0])
        if is_adjective and (is_apart or (nouns[0].kind == "words" and state.kind != "normal")):
            return False
        passed = self._other_findings(part.end, state.start, part)
        passed += self._between(part.end, state.start, "normal")
        if "with" in self.words[part.end : state.start]:
            passed += self._between(part.end, state.start, "parts")
        return not passed and state.start < part.end + _FAR

    def _is_aside(self, at: int) -> bool:
        history = self._between(0, at, "history")
        is_past = history and not self._between(history[-1].end, at, ",", "link")
        return bool(self._between(0, at, "aside") or is_past)

    def _judge(self, mention: Mention) -> None:
        tag = mention.tag
        denials = [
            t for t in self._between(0, tag.start, "denied before") if self._denies(t, mention)
        ]
        denials += [
            t for t in self._between(tag.start, None, "denied after") if self._denies_back(t, tag)
        ]
        # "Resolved effusion", and "Not seen: effusion".
        leading = self._between(0, tag.start, "denied after")[-1:]
        if leading and not self._between(0, leading[0].start, "words", "parts"):
            denials += [t for t in leading if self._denies(t, mention)]
        if tag.kind == "normal":
            is_not = any(
                self.words[t.start] == "not" and 0 <= tag.start - t.end < 2 for t in denials
            )
            mention.certainty = PRESENT if is_not else ABSENT
        elif denials:
            mention.certainty, mention.denial = ABSENT, denials[0]
        else:
            mention.certainty = min(self._doubts(tag), default=PRESENT)

    def _doubts(self, tag: Tag) -> Iterator[float]:
        for hedge in self._between(0, tag.start, *_HEDGES):
            if self._is_list(hedge.end, tag.start, ("opening", "comparison")):
                yield _HEDGES[hedge.kind]
        for hedge in self._between(tag.end, None, "possible after", "alternative", "?")[:1]:
            if not self._between(tag.end, hedge.start, "link", "words", *_HEDGES):
                yield POSSIBLE
        if self._between(tag.start - _NEAR, tag.start, "alternative", "?"):
            yield POSSIBLE

    def _denies(self, denial: Tag, mention: Mention) -> bool:
        at = mention.tag.start
        if self.words[denial.start] == "non":
            return denial.end == at
        joints = self._between(denial.end, mention.first + 1, ",", "link")
        gap = self.words[denial.end : mention.first]
        if any(self.words[tag.end - 1] == "with" for tag in joints):
            return False
        if gap.count(")") > gap.count("(") or (
            "(" in gap and "," in gap[: gap.index("(")] and gap.count("(") > gap.count(")")
        ):
            return False
        if not joints or self._between(joints[-1].start, None, "alternative"):
            return True
        return _VERBS.isdisjoint(self.words[mention.first : at]) and self._is_list(denial.end, at)

    def _denies_back(self, denial: Tag, tag: Tag) -> bool:
        """Commas alone make no list: "small effusion, pneumothorax is not seen"."""
        joints = self._between(tag.end, denial.start, ",", "link")
        has_more = joints and self._between(joints[-1].end, denial.start, "words", "parts")
        if self._between(tag.end, denial.start, "denied before", *_HEDGES):
            return False
        return not (has_more and joints[-1].kind == ",") and self._is_list(tag.end, denial.start)

    def _is_list(self, start: int, end: int, openings: Sequence[str] = _OPENINGS) -> bool:
        """Whether no comma or "and" between the two starts a statement of its own."""
        return not any(
            self._between(joint.end, joint.end + 1, *openings)
            or not _VERBS.isdisjoint(self.words[start : joint.start])
            or self.words[joint.end - 1] == "with"
            for joint in self._between(start, end, ",", "link")
            if self.words[joint.start] != "or"
        )

    def _give_details(self, mentions: Sequence[Mention]) -> None:
        for tag in self.details():
            for mention in self._owners(tag, mentions):
                if self._fits(tag, mention):
                    mention.details.append(tag)
        for one, other in pairwise(mentions):  # "Left basal scar, or atelectasis"
            if other.certainty < PRESENT:
                self._share([tag for tag in one.details if tag.kind in _PLACES], one, other)
        for one, other in pairwise(mentions[::-1]):  # "Scar and atelectasis at the left base"
            if one.first - other.tag.end <= 1:
                later = [tag for tag in one.details if tag.start > one.tag.start]
                self._share([tag for tag in later if tag.kind in _PLACES], one, other)
                self._share([tag for tag in later if tag.kind == "comparison"], one, other)

    def _fits(self, detail: Tag, mention: Mention) -> bool:
        term = self.terms[mention.name]
        unfit = ("zone", "severity") if term.organ == DEVICES else ("tip",)
        # A large heart is not severely enlarged, nor increased markings worse than before.
        is_its_state = detail.start == mention.tag.start and mention.tag.kind == "states"
        is_its_state &= detail.value == "severe" or detail.kind == "comparison"
        return not (detail.kind in unfit + _PLACES * (not term.sided) or is_its_state)

    def _share(self, details: list[Tag], one: Mention, other: Mention) -> None:
        kinds = _PLACES if any(tag.kind in _PLACES for tag in details) else ("comparison",)
        is_alike = self.terms[one.name].organ == self.terms[other.name].organ
        if is_alike and not any(map(other.values, kinds)):
            other.details += [tag for tag in details if self._fits(tag, other)]

    def _owners(self, detail: Tag, mentions: Sequence[Mention]) -> list[Mention]:
        def beside(tag: Tag) -> list[Mention]:
            return [each for each in mentions if self._segment(each.tag) == self._segment(tag)]

        if own := beside(detail):
            return own
        earlier = [each for each in mentions if each.tag.start < detail.start]
        later = [each for each in mentions if each.tag.start > detail.start]
        # "Small, left and right effusions": adjectives alone lead up to the next finding.
        tagged = {at for tag in self._of(*DETAILS, "link", ",") for at in range(tag.start, tag.end)}
        if later and (not earlier or tagged.issuperset(range(detail.start, later[0].first))):
            return later[:1]
        return beside(earlier[-1].tag) if earlier else []
