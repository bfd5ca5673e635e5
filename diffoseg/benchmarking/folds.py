"""The folds and seeds over which each row of a benchmark is trained again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diffoseg.utils.errors import DiffosegError, whole_number

MOST_SEEDS = 100


@dataclass(frozen=True)
class Repeat:
    """Attributes:
    folder: Its place below a row's own folder. Empty if the row has no other.
    settings: What it changes.
    """

    folder: str
    settings: dict[str, Any]

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def data_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key != "seed"}

    def title(self, row: str) -> str:
        return f"{row}, {self.folder}" if self.folder else row


def seeds_meant(seeds: int | Sequence[int] | None, first: int) -> list[int]:
    """A count stands for that many seeds from `first` on."""
    if isinstance(seeds, Sequence):
        listed: Sequence[int] = list(
            dict.fromkeys(whole_number("seeds", s, least=0) for s in seeds)
        )
    else:
        count = 1 if seeds is None else whole_number("seeds", seeds, least=1)
        listed = range(first, first + min(count, MOST_SEEDS + 1))
    if not 0 < len(listed) <= MOST_SEEDS:
        raise DiffosegError(f"seeds is {seeds}.", f"Give from 1 to {MOST_SEEDS} seeds.")
    return list(listed)


def repeats_of(folds: int | None, seeds: Sequence[int]) -> list[Repeat]:
    """All seeds share the folds, so that a case's scores can be averaged."""
    if folds is None:
        return [Repeat(f"seed{seed}" * (len(seeds) > 1), {"seed": seed}) for seed in seeds]
    return [
        Repeat(f"seed{seed}-fold{fold}", {"seed": seed, "data.fold": fold, "data.folds": folds})
        for seed in seeds
        for fold in range(folds)
    ]
