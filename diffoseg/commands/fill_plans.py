"""Which masks `fill` draws for a case, and from which real one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.model import Model
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.names import identity

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Plan:
    """Attributes:
    given: The rater, as the data names them, whose mask is the start.
    given_by: The model's name for that rater, or None for one that it does not know.
    raters: The model's name for each rater to draw, by the data's.
    """

    given: str
    given_by: str | None
    raters: Mapping[str, str]


@dataclass(frozen=True)
class FillRequest:
    """Attributes:
    known: The model's name for each of its raters, by the data's spelling of it.
    raters: Those asked for by name.
    samples: A rater's name for each of the panel's samples.
    given: The raters to start from, by preference.
    """

    known: Mapping[str, str]
    raters: tuple[str, ...]
    samples: tuple[str, ...]
    given: tuple[str, ...]

    @classmethod
    def checked(
        cls, model: Model, cohort: Dataset, raters: Names, num_samples: int, given: Names
    ) -> Self:
        spellings = {identity(rater): rater for rater in cohort.raters}
        known = {spellings.get(identity(rater), rater): rater for rater in model.raters}
        wanted = _listed(raters)
        if "all" in wanted and known and "all" not in known:
            wanted = tuple(name for name in wanted if name != "all") + tuple(known)
        for name in wanted:
            model.blend_for(known.get(name, name))
        for name in _listed(given):
            if name not in cohort.raters:
                cause = f"has no real mask by {name!r} to start from."
                raise DiffosegError(cause, suggest(str(name), cohort.raters), cohort.path)
        count = whole_number("num_samples", num_samples, least=0)
        return cls(
            known,
            tuple(dict.fromkeys(spellings.get(identity(name), name) for name in wanted)),
            tuple(f"panel{number:02d}" for number in range(count)),
            _listed(given),
        )

    def everyone(self, real: Sequence[str]) -> tuple[str, ...]:
        """The raters of the result, with the model's in its own order."""
        return tuple(dict.fromkeys((*self.known, *real, *self.samples)))

    def plan(self, case: Case) -> Plan:
        # Failing a choice, a rater whom the model knows says most, and one to be drawn least.
        usual = sorted(case.masks, key=lambda name: (name in self.raters, name not in self.known))
        given = next(name for name in (*self.given, *usual) if name in case.masks)
        wanted = self.raters
        if not (wanted or self.samples):
            wanted = tuple(name for name in self.known if name not in case.raters)
        raters = {name: self.known[name] for name in wanted if name != given}
        return Plan(given, self.known.get(given), raters)


def _listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
