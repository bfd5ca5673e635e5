"""A report as sentences, each in its section."""

import html
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from diffoseg.report_scoring.phrases import tokens_of
from diffoseg.report_scoring.vocabulary import Vocabulary

_MARKUP = re.compile(r"[*`#]+|_{2,}|</?(?:b|i|p|u|br|li|ul|ol|em|strong|div|span|h\d) ?/?>")
_ITEM = re.compile(r"\s*(?:[-\u2010-\u2015•·▪◦+]|\*(?!\*)|\(?\d{1,2}[.)](?!\d))\s*")
# After a full stop that is no decimal point or abbreviation, and before an item within a line.
_END = re.compile(
    r"(?<=[.!])(?<!\bvs\.)(?<!\bDr\.)(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bapprox\.)(?:\s+|(?=[A-Z][a-z]))"
    r"|\s(?=[-•] [A-Z])|\s(?=\d{1,2}[.)] [A-Z])"
)
_UNFINISHED = re.compile(
    r"(?i)(?:,|\b(?:a|an|the|of|in|at|on|to|or|and|with|without|no|not|is|are|for|left|right"
    r"|pleural|pulmonary|focal|acute|airspace|small|large|mild|moderate))$"
)
_BOLD = re.compile(r"\*\*[^*]+\*\*")
_NO_TITLE = re.compile(r"(?i):|\b(?:no|not|without|normal|clear|is|are)\b")
_LONGEST_HEADING, _WRAPPED = 4, 60
BODY = ("findings", "impression")


class Sentence(NamedTuple):
    """`section` is a heading's kind. `label` is a heading such as "Heart" on a line above it."""

    text: str
    section: str = "findings"
    label: str = ""

    @property
    def labelled(self) -> str:
        return f"{self.label}: {self.text}" if self.label else self.text


class _Part(NamedTuple):
    """`heading` is the kind of section that starts here. `bullet` is that of its line, if it is
    an item of a list, and None where it starts no line."""

    text: str
    heading: str = ""
    bullet: str | None = None


def sentences_of(report: str, vocabulary: Vocabulary) -> list[Sentence]:
    parts = list(_parts(report, vocabulary))
    # Nothing says where a history or a technique ends, if the findings follow with no heading.
    is_open = all(part.heading != "findings" for part in parts)
    sentences, section, label, count = [], "findings", _Part(""), 0
    for part in parts:
        is_below = bool(part.bullet) and part.bullet != label.bullet
        if part.heading:
            section, label, count = part.heading, _Part(""), 0
        elif count and is_open and section in ("history", "other") and not part.bullet:
            section = "findings"
        if count and part.bullet is not None and not is_below:
            label = _Part("")
        if part.text.endswith(":"):
            label, count = part, 0
        elif any(map(str.isalpha, part.text)):
            has_label = (is_below or not count) and ":" not in part.text
            sentences.append(Sentence(part.text, section, label.text[:-1] * has_label))
        count += bool(part.text) and not part.text.endswith(":")
    return sentences


def _parts(report: str, vocabulary: Vocabulary) -> Iterator[_Part]:
    for line, bullet in _lines(report, vocabulary):
        if whole := _heading(line, vocabulary):
            yield _Part("", whole)
            continue
        for number, piece in enumerate(_END.split(line)):
            own, text = _bulleted(piece)
            part = _Part(text, "", own or (None if number else bullet))
            while found := _first_heading(part.text, vocabulary):
                start, end, kind = found
                yield part._replace(text=part.text[:start].strip())
                part = _Part(part.text[end:].strip(), kind)
            yield part


def _bulleted(line: str) -> tuple[str, str]:
    """The indent and mark that all items of its list share, if it is one, and the rest."""
    item = _ITEM.match(line)
    return (re.sub(r"\d+", "1", item[0].rstrip()), line[item.end() :]) if item else ("", line)


def _depth(bullet: str) -> tuple[int, bool]:
    return len(bullet) - len(bullet.lstrip()), "1" not in bullet


def _lines(report: str, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Each with its bullet. Those that were only wrapped are joined again."""
    raws = unicodedata.normalize("NFKC", html.unescape(report)).splitlines()
    following = iter([*(_bulleted(raw)[0] for raw in raws if raw.strip()), ""][1:])
    lines, earlier = list[tuple[str, str]](), ""
    for bullet, raw in map(_bulleted, raws):
        line = " ".join(_MARKUP.sub(" ", raw).split()).replace(" :", ":")
        if line.startswith("|"):  # A row of a Markdown table.
            line, bullet = (
                ": ".join(filter(None, map(str.strip, line.split("|", 2)))).rstrip("| "),
                "|",
            )
        below = next(following) if bullet or raw.strip() else ""
        # Bold words head a list that is further in, or that has bullets below their number.
        has_list = below and (not bullet or _depth(below) > _depth(bullet))
        is_title = raw.lstrip().startswith("#") or (has_list and _BOLD.fullmatch(raw.strip()))
        if is_title and line[-1:].isalpha() and not _NO_TITLE.search(line):
            line += ":"
        # Capitals do not show where a sentence starts, but a full line with no stop goes on.
        is_wrapped = line[:2].isupper() and len(earlier) > _WRAPPED and earlier[-1].isalpha()
        goes_on = (
            line[:1].islower() or line[:1].isdigit() or _UNFINISHED.search(earlier) or is_wrapped
        )
        is_open = earlier and not earlier.endswith(":") and not _heading(earlier, vocabulary)
        if line and is_open and goes_on and not bullet and ":" not in line[:30]:
            lines[-1] = (f"{lines[-1][0]} {line}", lines[-1][1])
        elif line:
            lines.append((line, bullet))
        earlier = line
    return lines


def _heading(text: str, vocabulary: Vocabulary) -> str:
    """The kind of section that all of `text` names."""
    words = [token.word for token in tokens_of(text[:60].rstrip(": "))]
    tags = vocabulary.heading_phrases.tags(words)
    return next((tag.value for tag in tags if tag.end - tag.start == len(words)), "")


def _first_heading(text: str, vocabulary: Vocabulary) -> tuple[int, int, str] | None:
    """Before a colon. Within a sentence it needs a capital, as where lines have been joined."""
    for colon in re.finditer(":", text):
        offset = max(colon.start() - 60, 0)
        for token in tokens_of(text[offset : colon.start()])[-_LONGEST_HEADING:]:
            start = offset + token.start
            kind = _heading(text[start : colon.start()], vocabulary)
            # "Lung findings:" and "Heart assessment:" start no section.
            is_label = ":" not in text[:start] and len(text[:start].split()) == 1
            if kind and (not start or (text[start].isupper() and not is_label)):
                return start, colon.end(), kind
    return None
