"""What is wrong with an outline, in a sentence with lengths, and where."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region, nothing
from diffoseg.panel import PanelSamples
from diffoseg.reviewing.reference import border_of, count_holes, largest_piece, pieces_of
from diffoseg.utils.console import counted

# Along the negative and the positive of each axis: of LPS space, and of a picture.
_IN_PATIENT = (("right", "left"), ("front", "back"), ("feet", "head"))
_IN_PICTURE = (("first slice", "last slice"), ("top", "bottom"), ("left", "right"))
# A direction is named if the offset goes this share as far in it as in the main one.
_NAMED = 0.35
_OTHERWISE = "it may have a tunnel, a crack or a ragged border"


@dataclass(frozen=True)
class Finding:
    """`place` is the pixel that shows it best, or None if nothing is marked."""

    sentence: str
    place: tuple[int, ...] | None

    @classmethod
    def of(
        cls, error: str | None, panel: PanelSamples, outline: Region, geometry: Geometry
    ) -> Self:
        """Lengths are to the consensus: the pixels that half of the panel's outlines hold."""
        usual, unit = consensus_of(panel), "mm" if geometry.physical else "px"
        if not (outline.size and usual.size):
            share = f"{len(panel.regions)} of the panel's {panel.count} samples"
            place = _deepest(outline if outline.size else usual)
            if outline.size:
                side = max(np.multiply(outline.inside.shape, panel.spacing))
                text = f"A part {side:.1f} {unit} across lies where the panel outlines nothing."
                return cls(text, place)
            return cls(f"It is empty, and {share} outline something.", place)
        found, reach = cls._of_borders(error, panel, outline, usual, geometry)
        sentence, own = found.sentence, _Outline(outline, panel.spacing)
        wide, tight = (_Outline(consensus_of(panel, s), panel.spacing) for s in (0.25, 0.75))
        if not (outline.inside & wide.region.within(outline.box)).any():
            sentence = f"It lies wholly beside what the panel outlines. {sentence}"
        # Where half of the panel marks a whole slice, one sample decides the consensus.
        sure = max(own.beyond(wide)[0], tight.beyond(own)[0])
        if reach > max(2 * sure, sure + 3 * min(panel.spacing)):
            sentence += (
                " But the panel is split there. Where three quarters of it agree, the gap is at "
                f"most {sure:.1f} {unit}."
            )
        return cls(sentence, found.place)

    @classmethod
    def _of_borders(
        cls,
        error: str | None,
        panel: PanelSamples,
        outline: Region,
        usual: Region,
        geometry: Geometry,
    ) -> tuple[Self, float]:
        """With the length that it gives."""
        own, theirs = (_Outline(each, panel.spacing) for each in (outline, usual))
        (beyond, outermost), (short, innermost) = own.beyond(theirs), theirs.beyond(own)
        reach, place = (beyond, outermost) if beyond >= short else (short, innermost)
        unit = "mm" if geometry.physical else "px"
        text = f"Its border lies up to {reach:.1f} {unit} from the panel's consensus."

        def towards(start: np.ndarray, end: np.ndarray) -> str:
            return f"towards the {_side(end - start, geometry)}"

        if error in ("too_large", "extra_part") and beyond:
            what = "is too large" if error == "too_large" else "has an extra part"
            text = f"It {what}: it reaches {beyond:.1f} {unit} beyond the panel's consensus, "
            text, reach, place = f"{text}{towards(theirs.centre, outermost)}.", beyond, outermost
        elif error in ("too_small", "missed_part") and short:
            what = "is too small" if error == "too_small" else "misses a part"
            text = f"It {what}: the panel's consensus reaches {short:.1f} {unit} beyond it, "
            text, reach, place = f"{text}{towards(own.centre, innermost)}.", short, innermost
        elif error == "shifted":
            reach = float(np.linalg.norm((own.centre - theirs.centre) * panel.spacing))
            where, place = towards(theirs.centre, own.centre), np.rint(own.centre).astype(int)
            text = f"It is shifted: its centre lies {reach:.1f} {unit} from the panel's, {where}."
        elif error == "broken":
            parts = _parts(outline), _parts(usual)
            how = "it has {}, against {}".format(*parts) if len(set(parts)) > 1 else _OTHERWISE
            return cls(f"It is broken: {how}.", _deepest(_flaw(outline)) or _deepest(outline)), 0
        return cls(text, tuple(place.tolist())), reach


def consensus_of(panel: PanelSamples, share: float = 0.5) -> Region:
    if not panel.regions:
        return nothing(len(panel.shape))
    vote = panel.vote(box := panel.around(0))
    return Region.of(vote >= min(vote.max(), share), box)


def _flaw(outline: Region) -> Region:
    """Its largest hole, tunnel or crack, or else its smallest piece."""
    inside = np.pad(outline.inside, 2)
    closed = ndimage.minimum_filter(ndimage.maximum_filter(inside, 3), 3)
    in_plane = ndimage.generate_binary_structure(2, 1).reshape((1, 3, 3)[-inside.ndim :])
    gaps = ndimage.binary_fill_holes(closed, in_plane) & ~inside
    if gaps.any():
        return Region.of(largest_piece(gaps)[(slice(2, -2),) * inside.ndim], outline.box)
    pieces, _ = pieces_of(outline.inside)
    return Region.of(pieces == 1 + np.bincount(pieces.ravel())[1:].argmin(), outline.box)


class _Outline:
    def __init__(self, region: Region, spacing: tuple[float, ...]) -> None:
        self.region, self.spacing = region, spacing
        self.start = np.array([side.start for side in region.box])
        self.centre = np.array(ndimage.center_of_mass(region.inside)) + self.start

    def beyond(self, other: Self) -> tuple[float, np.ndarray]:
        """The farthest that one of its pixels lies from the other's, and that pixel."""
        outside = np.argwhere(self.region.inside & ~other.region.within(self.region.box))
        if not len(outside):
            return 0.0, np.rint(self.centre).astype(int)
        border = np.argwhere(border_of(other.region.inside)) + other.start
        distances, _ = KDTree(border * self.spacing).query((outside + self.start) * self.spacing)
        return float(distances.max()), outside[distances.argmax()] + self.start


def _deepest(region: Region) -> tuple[int, ...] | None:
    if not region.size:
        return None
    places = np.argwhere(region.inside)
    nearest = places[np.linalg.norm(places - places.mean(0), axis=1).argmin()]
    return tuple(int(at + side.start) for at, side in zip(nearest, region.box, strict=True))


def _parts(region: Region) -> str:
    pieces, holes = pieces_of(region.inside)[1], count_holes(region.inside)
    return f"{counted(pieces, 'piece')} and {counted(holes, 'hole')}"


def _side(offset: np.ndarray, geometry: Geometry) -> str:
    """Of the patient where the file places its image in one, and else of the picture."""
    offset, whose, names = np.pad(offset, (3 - len(offset), 0)), "image's", _IN_PICTURE
    moved = offset * (0, *geometry.spacing)[-3:]
    if geometry.physical and geometry.grid and geometry.grid.placed:
        moved, whose, names = geometry.affine[:3, :3] @ offset, "patient's", _IN_PATIENT
    lengths = np.abs(moved)
    axes = [axis for axis in np.argsort(-lengths) if lengths[axis] >= _NAMED * lengths.max()]
    return f"{whose} {' and '.join(names[axis][int(moved[axis] > 0)] for axis in axes)}"
