"""What the papers' released code does, and which parts of it `protocol` leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass

from diffoseg.utils.settings import Overrides

_BY_IDENTITY = "takes each expert's Dice after matching masks to experts. Here it is by identity."
_ON_TEST = "picks its checkpoint by the score on the test fold. Here the last weights are scored."
_PROBABILITIES = (
    "takes soft Dice from the mean of the samples' probabilities, which no user gets as masks. "
    "Here it is from the masks' vote, for every method."
)
_RANKED = {f"fold{i}": {"data.fold": f"dpersona-{i}", "data.rank": True} for i in range(4)}


@dataclass(frozen=True)
class Protocol:
    """Attributes:
    folds: The settings that make each fold, by its name.
    cases: How many cases the paper's own data holds.
    unsound: What that code does and `protocol` never does.
    optional: What that code does and `protocol` does with `like_code`.
    inputs_of: A preset whose input and augmentation settings the protocol fixes.
    """

    paper: str
    preset: str
    folds: Mapping[str, Overrides]
    cases: int
    unsound: tuple[str, ...]
    optional: tuple[str, ...] = ()
    inputs_of: str | None = None

    def departures(self, *, like_code: bool) -> list[str]:
        left_out = [f"{fact} --like-code does too." for fact in self.optional if not like_code]
        return [f"{self.paper}'s code {fact}" for fact in (*self.unsound, *left_out)]


PROTOCOLS = {
    "diffoseg-lidc": Protocol(
        "DiffOSeg",
        "paper",
        _RANKED,
        1609,
        (
            "shuffles slices into folds, so test slices share scans with training. "
            "Here the folds are by patient.",
            "scores the whole set, training slices included, or only fold 0. "
            "Here each slice is scored once, by the fold that held it out.",
            _BY_IDENTITY,
        ),
        ("does not rank the masks by area.", "takes GED from the Stage I model."),
    ),
    "diffoseg-npc": Protocol(
        "DiffOSeg",
        "paper",
        {"fold0": {}},
        170,
        (
            "scores the slices in training_2d, which are of the training volumes. "
            "Here the held-out volumes are scored, on their own grid.",
            _BY_IDENTITY,
        ),
        ("takes GED from the Stage I model.",),
        inputs_of="npc",
    ),
    "dpersona-lidc": Protocol("D-Persona", "d-persona", _RANKED, 1609, (_ON_TEST, _PROBABILITIES)),
    "dpersona-npc": Protocol(
        "D-Persona", "d-persona", {"fold0": {}}, 170, (_ON_TEST, _PROBABILITIES), inputs_of="npc"
    ),
}
