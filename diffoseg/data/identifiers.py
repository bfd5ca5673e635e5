"""Names of patients, cases, raters and groups, which people type in more than one way."""

import re

from diffoseg.data.listing import folded
from diffoseg.utils.problems import some

# A zero after a digit or a decimal point counts: 100 is not 10, and 1.05 is not 1.5.
_LEADING_ZEROS = re.compile(r"(?<!\d)(?<!\d[.,])0+(?=\d)")
_PLACEHOLDER = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|deidentified|unknown|removed|redacted|none|null|n/?a|noid"
    r"|patient|id|patientid|dummy|x+|0+)?"
)


def is_placeholder(patient_id: str) -> bool:
    """Whether it is blank, or what an anonymiser writes for everyone."""
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[-_.^*?#<>\s]", "", folded(patient_id))))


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
        """Args:
        within: Only names that share this are joined.
        """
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
