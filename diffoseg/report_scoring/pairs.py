"""The table of pairs: a reference report and a candidate in each row, and any ratings of it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg.data.listing import existing
from diffoseg.data.tables import read_table
from diffoseg.io.raster import about
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.groups import is_missing, number_in
from diffoseg.utils.names import Spellings, folded, tidied
from diffoseg.utils.problems import some

MOST_CHARACTERS = 20_000
RATING, ERRORS = JUDGEMENTS = ("rating", "errors")
_TEXTS, _NAMES = ("reference", "candidate"), ("id", "system", "patient")
_JUDGEMENT = re.compile(rf"({RATING}|{ERRORS})(?:[ _-]+(.+))?")

Source = StrPath | Iterable[Mapping[str, Any] | Sequence[str]]


@dataclass(frozen=True)
class Pair:
    """Attributes:
    patient: Whatever intervals resample: the column of that name, or else the id.
    judgements: The radiologists', by "rating" or "errors", and the name of who gave it.
    """

    id: str
    system: str
    patient: str
    reference: str
    candidate: str
    judgements: Mapping[tuple[str, str], float]


def read_pairs(source: Source, required: Sequence[str] = _TEXTS) -> list[Pair]:
    if not isinstance(source, str | PathLike):
        numbered = enumerate(source, 1)
        return _pairs([(f"pair {n}", _cells(row, n, required)) for n, row in numbered])
    with about(path := existing(Path(source))):
        if path.suffix.lower() in (".xlsx", ".xls", ".ods") or path.is_dir():
            raise DiffosegError("is not a table of text.", "Save it as CSV, and give that file.")
        rows = read_table(path, required, verbatim=_TEXTS)
        return _pairs([(f"the row that ends on line {row.line}", row.cells) for row in rows])


def _cells(row: Any, number: int, required: Sequence[str]) -> dict[str, str]:
    if isinstance(row, tuple | list) and len(row) == len(_TEXTS):
        row = dict(zip(_TEXTS, row, strict=True))
    if not (isinstance(row, Mapping) and set(required) <= {folded(str(key)) for key in row}):
        fix = "Give (reference, candidate) pairs, or mappings with those keys."
        raise DiffosegError(f"pair {number} has no {' and '.join(required)}.", fix)
    # A data frame holds NaN for a blank.
    return {folded(str(k)): "" if v is None or v != v else str(v) for k, v in row.items()}


def _pairs(rows: Sequence[tuple[str, Mapping[str, str]]]) -> list[Pair]:
    if not rows:
        raise DiffosegError("there are no reports.", "Give a row for each.")
    pairs, patients, known = [], Spellings("patient"), (*_TEXTS, *_NAMES)
    if others := [
        name for name in rows[0][1] if name not in known and not _JUDGEMENT.fullmatch(name)
    ]:
        log.warning(
            f"These columns are not read: {some(others)}. If one holds the id, the system or the "
            "patient, give it that name."
        )
    for where, cells in rows:
        reference, candidate = (cells.get(name, "").strip() for name in _TEXTS)
        if not reference:
            raise DiffosegError(
                f"{where} has an empty reference.", "Fill it in, or remove the row."
            )
        if (length := max(len(reference), len(candidate))) > MOST_CHARACTERS:
            cause = f"{where} has a text of {length:,} characters, of at most {MOST_CHARACTERS:,}."
            raise DiffosegError(cause, "Give one report in each cell. Look for a quote left open.")
        names = {key: tidied(cells.get(key, "")) for key in _NAMES}
        for key in (key for key, name in names.items() if key in cells and not name):
            raise DiffosegError(f"{where} has no {key}.", "Fill it in, or remove that column.")
        judgements = dict(_judgements(cells, where))
        patient = patients.first(names["patient"])
        pairs.append(Pair(names["id"], names["system"], patient, reference, candidate, judgements))
    return _with_ids(pairs)


def _judgements(cells: Mapping[str, str], where: str) -> Iterable[tuple[tuple[str, str], float]]:
    for column, text in cells.items():
        if (match := _JUDGEMENT.fullmatch(column)) and not is_missing(text):
            if (number := number_in(text)) is None:
                raise DiffosegError(f"{where} has {text!r} as its {column}.", "Give a number.")
            yield (match[1], match[2] or ""), number


def _with_ids(pairs: list[Pair]) -> list[Pair]:
    """Without ids, systems are paired by their references."""
    repeats, numbers = Counter[tuple[str, str]](), dict[tuple[str, int], str]()
    firsts: dict[str, Pair] = {}
    seen, result = set(), []
    for pair in pairs:
        if not pair.id:
            repeats[pair.system, text := tidied(pair.reference)] += 1
            number = numbers.setdefault((text, repeats[pair.system, text]), str(len(numbers) + 1))
            pair = replace(pair, id=number)
        first = firsts.setdefault(pair.id, pair)
        if pair.system and (tidied(first.reference), first.patient) != (
            tidied(pair.reference),
            pair.patient,
        ):
            cause = (
                f"{first.system} and {pair.system} differ in the reference or patient of {pair.id}."
            )
            raise DiffosegError(cause, "Give every system the same ones, or other ids.")
        if pair.system and (pair.id, pair.system) in seen:
            raise DiffosegError(f"{pair.system} has the id {pair.id} twice.", "Keep one row.")
        seen.add((pair.id, pair.system))
        result.append(pair)
    return [replace(pair, patient=pair.patient or pair.id) for pair in result]
