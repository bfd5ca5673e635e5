"""What a file of named structures holds, as far as can be told without its image."""

from collections.abc import Sequence
from dataclasses import dataclass, field


def told_apart(names: Sequence[str], by_machine: Sequence[bool]) -> list[str]:
    """Namesakes are parts of one structure, but a machine's is no part of a person's."""
    pairs = list(zip(names, by_machine, strict=True))
    by_hand = {name for name, made in pairs if not made}
    return [f"{name} (automatic)" if made and name in by_hand else name for name, made in pairs]


@dataclass(frozen=True)
class Contents:
    """Attributes:
    drawn: The structures' names, as written. An empty one is here only if a machine made it.
    skipped: What gives no mask, such as a point, each with the reason.
    label: What the file calls itself.
    series: The SeriesInstanceUID of the images that it refers to.
    images: The SOPInstanceUIDs of those images, as far as it lists them.
    operator: Who the file says made it.
    frames_of_reference: Those that its structures are in.
    machine_made: Those of `drawn` that an algorithm made.
    """

    drawn: Sequence[str]
    skipped: Sequence[tuple[str, str]] = field(default_factory=list)
    label: str = ""
    series: str = ""
    operator: str = ""
    frames_of_reference: frozenset[str] = frozenset()
    machine_made: frozenset[str] = frozenset()
    images: frozenset[str] = frozenset()
