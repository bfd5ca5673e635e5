"""Where an array lies in physical space."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """Attributes:
    spacing: Size of a pixel along each array axis: millimetres if `physical`, else 1.
    """

    spacing: tuple[float, ...]
    physical: bool = False
