"""What the reader knows: the shipped file, and a user's additions to it."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError, model_validator

from diffoseg.io.raster import about
from diffoseg.report_scoring.phrases import Phrases
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.yaml_text import read_yaml

DEVICES = "devices"
_EXAMPLE = "Write YAML such as 'findings: {azygos lobe: {words: [azygos lobe]}}', as UTF-8."

Words = tuple[str, ...]
Cue = Literal[
    "normal", "abnormal", "denied before", "denied after", "probable before", "possible before",
    "possible after", "aside", "history", "turn", "link", "alternative", "opening", "idle",
]  # fmt: skip
Section = Literal["findings", "impression", "history", "other", "advice"]
Stored = TypeVar("Stored", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Term(Strict):
    """A finding. It is named by its `words`, or by one of its `parts` in one of its `states`.

    Attributes:
        family: Findings of one family are near to each other, as opacity and consolidation are.
        near: Further families that it may only be a description of.
        weight: How much it counts in a score. Every finding counts as one in the errors.
        anywhere: Other parts of the body have it too.
        general: It only stands in where a report names nothing more exact of its organ.
        vague: It is wrong only where the other report denies it.
    """

    words: Words = ()
    parts: Words = ()
    states: Words = ()
    organ: str = "chest"
    family: str | None = None
    near: Words = ()
    weight: PositiveFloat = 1
    sided: bool = True
    anywhere: bool = False
    general: bool = False
    vague: bool = False

    @model_validator(mode="after")
    def _can_be_found(self) -> Self:
        if not (self.words or (self.parts and self.states)):
            raise ValueError("a finding needs words, or parts and states")
        return self


class Vocabulary(Strict):
    findings: dict[str, Term]
    cues: dict[Cue, Words]
    side: dict[Literal["left", "right", "both", "more left", "more right"], Words]
    zone: dict[str, Words]
    tip: dict[str, Words]
    severity: dict[Literal["mild", "moderate", "severe"], Words]
    comparison: dict[Literal["unchanged", "worse", "better", "new", "gone"], Words]
    headings: dict[Section, Words]
    lay: dict[str, Words]
    elsewhere: Words
    chest: Words
    foreign: Words
    english: Words

    @cached_property
    def phrases(self) -> Phrases:
        """Those within a sentence."""
        return Phrases(self._entries())

    @cached_property
    def heading_phrases(self) -> Phrases:
        return Phrases(_flat("heading", self.headings))

    @cached_property
    def subject_phrases(self) -> Phrases:
        """Those that tell a report's language and its part of the body."""
        names = ("elsewhere", "chest", "foreign", "english")
        return Phrases(_flat("subject", {name: getattr(self, name) for name in names}))

    def family_of(self, name: str) -> str:
        return self.findings[name].family or name

    def _entries(self) -> Iterator[tuple[str, str, str]]:
        for kind in ("words", "parts", "states"):
            yield from _flat(kind, {name: getattr(t, kind) for name, t in self.findings.items()})
        for kind in ("side", "zone", "tip", "severity", "comparison", "lay"):
            yield from _flat(kind, getattr(self, kind))
        yield from _flat("words", {k: v for k, v in self.lay.items() if k in self.findings})
        yield from ((cue, "", phrase) for _, cue, phrase in _flat("", self.cues))


def _flat(kind: str, groups: Mapping[Any, Words]) -> Iterator[tuple[str, str, str]]:
    return ((kind, name, phrase) for name, phrases in groups.items() for phrase in phrases)


def validated(kind: type[Stored], content: Any, path: StrPath, fix: str) -> Stored:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}.".removeprefix(": ")
        raise DiffosegError(cause, fix, path) from None


@cache
def _shipped() -> Any:
    return read_yaml(Path(__file__).with_suffix(".yaml"), _EXAMPLE)


def additions_in(path: StrPath | None) -> dict[str, Any]:
    return {} if path is None else read_yaml(path, _EXAMPLE)


def vocabulary_with(additions: Mapping[str, Any], path: StrPath | None = None) -> Vocabulary:
    """Their lists are added to the shipped ones, and their other values replace those."""
    vocabulary = validated(Vocabulary, _merged(_shipped(), additions), path or "", _EXAMPLE)
    with about(Path(path or "")):
        _ = vocabulary.phrases, vocabulary.heading_phrases, vocabulary.subject_phrases
    return vocabulary


def _merged(own: Any, added: Any) -> Any:
    if isinstance(own, dict) and isinstance(added, Mapping):
        return own | {key: _merged(own.get(key), value) for key, value in added.items()}
    return own + added if isinstance(own, list) and isinstance(added, list) else added
