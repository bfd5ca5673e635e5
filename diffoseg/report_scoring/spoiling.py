"""Reports spoilt by rules, so that their errors are counted, and harmless rewordings of them."""

from collections.abc import Callable, Iterator
from itertools import groupby
from random import Random

from diffoseg.report_scoring.errors import Error, Kind
from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.mentions import Mention
from diffoseg.report_scoring.phrases import Tag, plain
from diffoseg.report_scoring.sentences import BODY, Sentence

_OPPOSITES = {
    "wrong_location": {"left": "right", "upper": "lower", "apical": "basilar", "apex": "base"},
    "wrong_severity": {
        "mild": "severe",
        "mildly": "markedly",
        "small": "large",
        "minimal": "extensive",
    },
}
_CLAIMS = ("There is {}.", "{} is seen.", "Mild {} is present.", "Findings of {} are noted.")
_DENIALS = (
    "No {}.",
    "There is no {}.",
    "No evidence of {}.",
    "{} is not seen.",
    "Negative for {}.",
)
_COMPARISONS = (", new since the prior study", ", which is worse than before", ", improved")
_STANDS_FOR_COMPARISON = {
    "unchanged": "present",
    "stable": "",
    "persistent": "",
    "again": "",
    "new": "",
}
_HISTORIES = ("Fall from a ladder.", "Haemoptysis.", "Before hip surgery.")
_REWORDED = 0.25


class Spoiler:
    """Changes a copy of a report, one error at a time. No finding is touched twice."""

    def __init__(self, report: str, reader: Reader, random: Random) -> None:
        reading = reader(report)
        self.errors: list[Error] = []
        self._reader, self._random, self._present = reader, random, reading.present
        self._sentences = [Sentence(each.labelled, each.section) for each in reading.sentences]
        self._vocabulary = vocabulary = reader.vocabulary
        self._names = {
            name: spellings
            for name, term in vocabulary.findings.items()
            if (spellings := [*filter(None, map(plain, term.words))])
            and not (term.vague or term.general)
        }
        families = set(map(vocabulary.family_of, self._present))
        self._absent = [name for name in self._names if vocabulary.family_of(name) not in families]

    def __str__(self) -> str:
        sections = groupby(self._sentences, lambda sentence: sentence.section)
        titles = {"other": "technique", "advice": "recommendations"}
        return "\n".join(
            f"{titles.get(name, name).upper()}:\n" + "\n".join(f"- {each.text}" for each in own)
            for name, own in sections
        )

    def spoil(self, kind: Kind) -> bool:
        """False if the report gives no chance of such an error."""
        ways: dict[Kind, list[Callable[[], list[str] | None]]] = {
            "false_finding": [self._invent, self._drop_denial],
            "omitted_finding": [self._omit],
            "wrong_location": [lambda: self._reverse(kind, ("side", "zone"))],
            "wrong_severity": [lambda: self._reverse(kind, ("severity",))],
            "spurious_comparison": [self._compare],
            "omitted_comparison": [self._drop_comparison],
            "wrong_history": [self._change_history],
            "grammar": [self._stutter],
            "terminology": [self._use_lay_words],
        }
        names = self._random.choice(ways[kind])() if kind in ways else None
        self.errors += [Error(kind, 1, name) for name in names or ()]
        return bool(names)

    def reword(self) -> None:
        """Synonyms, and other ways and choices of saying what is absent. It comes before errors."""
        random = self._random
        for index in reversed(self._body()):
            mentions = self._reader.parse(self._sentences[index].text).mentions
            if not mentions or random.random() > _REWORDED:
                continue
            first = mentions[0]
            if all(
                each.denial and each.name in self._names and not each.details for each in mentions
            ):
                self._put(index, *(self._said(_DENIALS, each.name) for each in mentions))
            elif first.tag.kind == "words" and first.name in self._names:
                self._replace(index, first.tag, random.choice(self._names[first.name]))
            elif not any(each.certainty or each.details for each in mentions) and self._body()[1:]:
                self._put(index)
        for name in random.sample(self._absent, min(random.randrange(3), len(self._absent))):
            self._absent.remove(name)
            self._sentences.append(Sentence(self._said(_DENIALS, name), "impression"))

    def _body(self) -> list[int]:
        return [index for index, each in enumerate(self._sentences) if each.section in BODY]

    def _mentions(self) -> Iterator[tuple[int, Mention]]:
        """In a random order, of the findings that no error has touched."""
        spoilt = {error.finding for error in self.errors}
        parses = (
            (index, self._reader.parse(self._sentences[index].text)) for index in self._body()
        )
        found = [
            (i, m)
            for i, own in parses
            for m in own.mentions
            if spoilt.isdisjoint(n.name for n in own.mentions)
        ]
        self._random.shuffle(found)
        return iter(found)

    def _affirming(self, name: str) -> list[tuple[int, Mention]]:
        return [
            (index, own) for index, own in self._mentions() if own.name == name and own.certainty
        ]

    def _said(self, forms: tuple[str, ...], name: str) -> str:
        return (
            self._random.choice(forms).format(self._random.choice(self._names[name])).capitalize()
        )

    def _put(self, index: int, *texts: str) -> None:
        self._sentences[index : index + 1] = [
            self._sentences[index]._replace(text=t) for t in texts
        ]

    def _word(self, index: int, tag: Tag) -> str:
        tokens = self._reader.parse(self._sentences[index].text).tokens
        return " ".join(token.word for token in tokens[tag.start : tag.end])

    def _replace(self, index: int, tag: Tag, words: str) -> None:
        tokens = self._reader.parse(text := self._sentences[index].text).tokens
        text = " ".join(
            f"{text[: tokens[tag.start].start]}{words}{text[tokens[tag.end - 1].end :]}".split()
        )
        self._put(index, text[:1].upper() + text[1:])

    def _invent(self) -> list[str] | None:
        spoilt = {error.finding for error in self.errors}
        if not (names := [name for name in self._absent if name not in spoilt]):
            return None
        name = self._random.choice(names)
        self._sentences.append(Sentence(self._said(_CLAIMS, name), "impression"))
        return [name]

    def _drop_denial(self) -> list[str] | None:
        for index, mention in self._mentions():
            if (denial := mention.denial) and self._word(index, denial) == "no":
                others = self._reader.parse(self._sentences[index].text).mentions
                names = {each.name for each in others if each.denial == denial}
                if names.isdisjoint(self._present):
                    self._replace(index, denial, "")
                    return sorted(names)
        return None

    def _omit(self) -> list[str] | None:
        for _, mention in self._mentions():
            if mention.certainty and not self._vocabulary.findings[mention.name].vague:
                before = {each.name for _, each in self._mentions() if each.certainty}
                indices = sorted(
                    {index for index, _ in self._affirming(mention.name)}, reverse=True
                )
                is_denied = mention.name in self._names and self._random.random() < _REWORDED
                for index in indices:
                    self._put(index, *[self._said(_DENIALS, mention.name)] if is_denied else ())
                return sorted(
                    before - {each.name for _, each in self._mentions() if each.certainty}
                )
        return None

    def _reverse(self, kind: Kind, details: tuple[str, ...]) -> list[str] | None:
        opposites = _OPPOSITES[kind] | {new: old for old, new in _OPPOSITES[kind].items()}
        for _, mention in self._mentions():
            tags = {
                (index, tag): opposites[word]
                for index, own in self._affirming(mention.name)
                for tag in own.details
                if tag.kind in details and (word := self._word(index, tag)) in opposites
            }
            if chosen := {
                key: word for key, word in tags.items() if key[1].kind == next(iter(tags))[1].kind
            }:
                for (index, tag), word in chosen.items():
                    self._replace(index, tag, word)
                return [mention.name]
        return None

    def _compare(self) -> list[str] | None:
        for index, mention in self._mentions():
            if (
                mention.name in self._present
                and not self._present[mention.name].values("comparison")
                and mention.certainty
            ):
                self._put(
                    index,
                    f"{self._sentences[index].text.rstrip('.')}{self._random.choice(_COMPARISONS)}.",
                )
                return [mention.name]
        return None

    def _drop_comparison(self) -> list[str] | None:
        for index, mention in self._mentions():
            tags = [
                t
                for _, own in self._affirming(mention.name)
                for t in own.details
                if t.kind == "comparison"
            ]
            if (
                len(tags) == 1
                and mention.certainty
                and tags[0] in mention.details
                and (word := self._word(index, tags[0])) in _STANDS_FOR_COMPARISON
            ):
                self._replace(index, tags[0], _STANDS_FOR_COMPARISON[word])
                return [mention.name]
        return None

    def _change_history(self) -> list[str] | None:
        kept = [each for each in self._sentences if each.section != "history"]
        if len(kept) == len(self._sentences):
            return None
        self._sentences = [Sentence(self._random.choice(_HISTORIES), "history"), *kept]
        return [""]

    def _stutter(self) -> list[str] | None:
        for index, _ in self._mentions():
            first, *rest = self._sentences[index].text.split()
            self._put(index, " ".join([first, first.lower(), *rest]))
            return [""]
        return None

    def _use_lay_words(self) -> list[str] | None:
        for index, mention in self._mentions():
            if mention.tag.kind == "words" and (
                lay := [*filter(None, map(plain, self._vocabulary.lay.get(mention.name, ())))]
            ):
                self._replace(index, mention.tag, self._random.choice(lay))
                return [""]
        return None
