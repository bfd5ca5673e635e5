"""The names that a report shows: the real ones, or codes."""

import hmac
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from diffoseg.data.case import CaseFiles
from diffoseg.evaluation.table import CaseInfo
from diffoseg.io.dicom_headers import parsing, read_tags, text_of
from diffoseg.io.structures import dicom_kind
from diffoseg.utils.names import folded
from diffoseg.utils.tables import Cell

RATER, PATIENT, CASE, STRUCTURE = "rater", "patient", "case", "structure"
_PEOPLE = ("PatientName", "PatientID", "OperatorsName", "ReviewerName", "ContentCreatorName")
# A word of fewer letters lies within others by chance, as ana does in canal.
_TELLING = 4


@dataclass(frozen=True)
class Names:
    """`codes` are by kind and then by name, in the order in which they are shown."""

    codes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def blinded(
        cls,
        content: Mapping[str, Any],
        cases: Iterable[CaseInfo],
        structures: Iterable[str],
        secret: str,
        people: Iterable[str],
    ) -> Self:
        """The `secret` shuffles the codes. In the order of the alphabet, they could be guessed."""

        def shuffled(names: Iterable[str]) -> list[str]:
            # HMAC's real key is the hash of a long one, and the report prints the secret's hash.
            key = f"blinding {secret}".encode()
            return sorted(set(names), key=lambda name: hmac.digest(key, name.encode(), "sha256"))

        owners = {case.id: case.patient for case in cases}
        raters = {name: f"Observer {n}" for n, name in enumerate(shuffled(content["raters"]), 1)}
        raters |= {content["candidate"]["name"]: "The candidate"} if content["candidate"] else {}
        patients = {name: f"Patient {n}" for n, name in enumerate(shuffled(owners.values()), 1)}
        by_case = {case: patients[patient] for case, patient in owners.items()}
        if len(by_case) > len(patients):
            by_case = {c: f"{by_case[c]}, case {n}" for n, c in enumerate(shuffled(owners), 1)}
        # People put their own names, and their patients', into those of structures.
        words = {word for name in (*raters, *patients, *by_case, *people) for word in _words(name)}
        hidden = {
            name: f"Structure {number}"
            for number, name in enumerate(structures, 1)
            if words & _words(name)
            or any(word in folded(name) for word in words if len(word) >= _TELLING)
        }
        return cls({RATER: raters, PATIENT: patients, CASE: by_case, STRUCTURE: hidden})

    @property
    def is_blind(self) -> bool:
        return bool(self.codes)

    def rater(self, name: str) -> str:
        return self.codes[RATER][name] if self.codes else name

    def patient(self, name: str) -> str:
        return self.codes[PATIENT][name] if self.codes else name

    def case(self, name: str) -> str:
        return self.codes[CASE][name] if self.codes else name

    def structure(self, name: str) -> str:
        return self.codes.get(STRUCTURE, {}).get(name, name)

    def in_order(self, raters: Iterable[str]) -> list[str]:
        return sorted(raters, key=list(self.codes[RATER]).index) if self.codes else list(raters)

    def key(self) -> list[list[Cell]]:
        rows: list[list[Cell]] = [
            [kind, code, name] for kind, own in self.codes.items() for name, code in own.items()
        ]
        return [["kind", "code", "name"], *rows]


def _words(name: str) -> set[str]:
    """Its runs of letters and its long numbers, also where capitals part them, as in DrPatel."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[a-z])", " ", name)
    return set(re.findall(r"[^\W\d_]{2,}|\d{3,}", folded(f"{name} {parted}")))


def people_in(entries: Iterable[CaseFiles]) -> Iterator[str]:
    """The names and ids of patients and operators that the files of outlines give."""
    paths = {each.path for entry in entries for each in entry.outlines if each.contents}
    for path in (path for path in paths if dicom_kind(path)):
        with parsing(path):
            header = read_tags(path)
            texts = [text_of(header, name) for name in _PEOPLE]
        yield from texts
