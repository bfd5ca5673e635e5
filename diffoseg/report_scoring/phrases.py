"""Words, and finding a vocabulary's phrases among them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from diffoseg.utils.errors import DiffosegError

_TOKEN = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[,;:()?]")
_SLOT = re.compile(r"[^\W_]+\*?(\|[^\W_]+\*?)*")
_MOST_SLOTS = 12


class Token(NamedTuple):
    word: str
    start: int
    end: int


def tokens_of(text: str) -> list[Token]:
    return [Token(_folded(found[0]), *found.span()) for found in _TOKEN.finditer(text)]


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


class Tag(NamedTuple):
    """A phrase that was found: what it stands for, and its tokens from `start` to before `end`."""

    kind: str
    value: str
    start: int
    end: int


class _Slot(NamedTuple):
    words: frozenset[str]
    stems: tuple[str, ...]
    optional: bool

    def takes(self, word: str) -> bool:
        return word in self.words or word.startswith(self.stems)


def _slots(phrase: str) -> list[_Slot]:
    slots = []
    # As in a report, "x-ray" and "t4" are two words each.
    for text in re.sub(r"[-/]|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)", " ", _folded(phrase)).split():
        optional = text.startswith("(") and text.endswith(")")
        if not _SLOT.fullmatch(text := text[1:-1] if optional else text):
            fix = "Write words, with a|b for either, (a) for an optional one, and a* for a stem."
            raise DiffosegError(f"the phrase {phrase!r} cannot be read.", fix)
        stems = tuple(word[:-1] for word in text.split("|") if word.endswith("*"))
        slots.append(_Slot(frozenset(text.split("|")), stems, optional))
    if len(slots) > _MOST_SLOTS or all(slot.optional for slot in slots):
        fix = f"Give it 1 to {_MOST_SLOTS} words, of which one is not optional."
        raise DiffosegError(f"the phrase {phrase!r} is empty or too long.", fix)
    return slots


class Phrases:
    """Takes (kind, value, phrase). At each place, the longest phrases win."""

    def __init__(self, entries: Iterable[tuple[str, str, str]]) -> None:
        self._entries = [(kind, value, _slots(phrase)) for kind, value, phrase in entries]
        self._starting_with = lru_cache(2**16)(self._rests)

    def tags(self, words: Sequence[str]) -> list[Tag]:
        found, at = list[Tag](), 0
        while at < len(words):
            ends = {
                (kind, value, end): None
                for kind, value, rest in self._starting_with(words[at])
                for end in _ends(rest, words, at + 1)
            }
            longest = max((end for *_, end in ends), default=at + 1)
            found += [Tag(kind, value, at, end) for kind, value, end in ends if end == longest]
            at = longest
        return found

    def _rests(self, word: str) -> list[tuple[str, str, Sequence[_Slot]]]:
        rests: list[tuple[str, str, Sequence[_Slot]]] = []
        for kind, value, slots in self._entries:
            for place, slot in enumerate(slots, 1):
                if slot.takes(word):
                    rests.append((kind, value, slots[place:]))
                if not slot.optional:
                    break
        return rests


def _ends(slots: Sequence[_Slot], words: Sequence[str], at: int) -> Iterator[int]:
    if not slots:
        yield at
        return
    if at < len(words) and slots[0].takes(words[at]):
        yield from _ends(slots[1:], words, at + 1)
    if slots[0].optional:
        yield from _ends(slots[1:], words, at)


def plain(phrase: str) -> str | None:
    """The phrase's first spelling, if that has whole words."""
    words = [text.split("|")[0] for text in phrase.split() if not text.startswith("(")]
    return None if any("*" in word for word in words) else " ".join(words)
