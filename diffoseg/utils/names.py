"""Names of patients, cases, raters and groups, which people type in more than one way."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from diffoseg.utils.files import safe_name
from diffoseg.utils.problems import some

# A zero after a digit or a decimal point counts: 100 is not 10, and 1.05 is not 1.5.
_LEADING_ZEROS = re.compile(r"(?<!\d)(?<!\d[.,])0+(?=\d)")
_PLACEHOLDER = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|deidentified|unknown|removed|redacted|none|null|n/?a|noid"
    r"|patient|id|patientid|dummy|x+|0+)?"
)


@lru_cache(maxsize=256)
def natural(name: str) -> tuple[str | int, ...]:
    """A sort key that puts slice-2 before slice-10."""
    parts = re.split(r"(\d+)", name.casefold())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def composed(name: str) -> str:
    """One spelling of accents: macOS stores them apart from their letters."""
    # Bytes that are not UTF-8, as old archives leave in names, could not be printed or saved.
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def tidied(name: str) -> str:
    """`name` with every run of blanks, such as no-break spaces, as one plain space."""
    return " ".join(composed(name).replace("\0", " ").split())


def folded(name: str) -> str:
    """A key under which spellings that look alike are equal."""
    return tidied(unicodedata.normalize("NFKC", name)).casefold()


def is_placeholder(patient_id: str) -> bool:
    """Whether it is blank, or what an anonymiser writes for everyone."""
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[-_.^*?#<>\s]", "", folded(patient_id))))


@lru_cache(maxsize=256)
def identity(name: str) -> str:
    """A key under which names are equal if only letter case, spaces or leading zeros differ."""
    return _LEADING_ZEROS.sub("", folded(name)).replace(" ", "")


def patient_key(patient_id: str) -> str:
    """Empty where the id does not tell who the patient is."""
    return "" if is_placeholder(patient_id) else identity(patient_id)


def may_be_same(patient: str, other: str) -> bool:
    """Of two `patient_key`s."""
    return patient == other or not (patient and other)


class Spellings:
    """Gives each name the first spelling that was met for it."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._met: dict[tuple[str, str], dict[str, None]] = {}

    def first(self, name: str, within: str = "") -> str:
        """Only names that are `within` the same thing are joined."""
        met = self._met.setdefault((identity(name), within), {})
        met[name] = None
        return next(iter(met))

    @property
    def names(self) -> list[str]:
        return [next(iter(met)) for met in self._met.values()]

    def warnings(self) -> list[str]:
        joined = [" and ".join(map(repr, met)) for met in self._met.values() if len(met) > 1]
        warning = (
            f"Names that differ only by letter case, spaces or leading zeros are read as one "
            f"{self._kind}: {some(joined, 4)}. If they are not, rename them."
        )
        return [warning] if joined else []


def listed(names: str | Sequence[str] | None) -> list[str]:
    """Each may hold several, with commas between them."""
    given = [names] if isinstance(names, str) else names or ()
    return [name.strip() for each in given for name in each.split(",") if name.strip()]


def case_id(*parts: str) -> str:
    """`parts` as one visible folder name."""
    name = safe_name(composed("_".join(parts)))
    return f"%2E{name[1:]}" if name.startswith(".") else name


def shortest_ids(names: Sequence[Sequence[str]]) -> list[str]:
    """An id for each path: its last part, or all its parts where the last is shared."""
    counts = Counter(case_id(parts[-1]).casefold() for parts in names)
    return distinct(
        case_id(parts[-1]) if counts[case_id(parts[-1]).casefold()] == 1 else case_id(*parts)
        for parts in names
    )


def distinct(ids: Iterable[str]) -> list[str]:
    """`ids` with a number after each repeat, in any letter case."""
    names: dict[str, str] = {}
    for wanted in ids:
        name, copy = wanted, 1
        while name.casefold() in names:
            copy += 1
            name = f"{wanted}_{copy}"
        names[name.casefold()] = name
    return list(names.values())
