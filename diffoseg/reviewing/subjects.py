"""What is reviewed or calibrated on: a structure's outlines in one case, with the model's panel."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.io.regions import Region, members, union
from diffoseg.model import Model
from diffoseg.nodules.measuring import VESSEL, Measurement
from diffoseg.nodules.points import point_at
from diffoseg.panel import FOREGROUND, PanelSamples, image_kind
from diffoseg.transforms.preprocessing import exceeds
from diffoseg.utils.boxes import box_shape

# Pieces that lie within so many millimetres, or two voxels, are of one lesion.
_GAP = 5.0
# A lesion with less probability is an outline's own only if it has this Dice with it.
_LIKELY, _LEAST_DICE = 0.7, 0.1


@dataclass(frozen=True)
class Subject:
    """`name` is the structure's in the data, and `structure` that in the model."""

    name: str
    structure: str
    outlines: Mapping[str, Region]
    source: PanelSamples | Measurement

    @property
    def found(self) -> Measurement | None:
        """The lesion, if the model outlines what lies at a point."""
        return self.source if isinstance(self.source, Measurement) else None

    @cached_property
    def panel(self) -> PanelSamples:
        own = self.source
        return own.outliner.panels()[self.structure] if isinstance(own, Measurement) else own


def structures_for(model: Model, cohort: Dataset, *, each_a_lesion: bool = False) -> dict[str, str]:
    """For each of the data's structures, the model's.

    Args:
        each_a_lesion: A model of one lesion at a point may take structures of any names.
    """
    own = list(members(model.labels, model.structures))
    if each_a_lesion and cohort.structures and len(own) == 1 and model.outlines_at_points:
        return dict.fromkeys(cohort.structures, own[0])
    return model.structures_in(cohort) or {name: name for name in own}


def is_at_points(model: Model, case: Case) -> bool:
    """Whether the case is a scan in which each lesion must be pointed at."""
    crop = model.spec.largest_crop or ()
    is_scan = case.image.ndim == 4 or (bool(crop) and exceeds(case.image.shape, crop))
    return model.outlines_at_points and case.geometry.physical and is_scan


def kind_of(model: Model, case: Case) -> str:
    return image_kind(case.image.ndim - 1, at_point=is_at_points(model, case))


def outlines_in(case: Case, name: str, model: Model) -> dict[str, Region]:
    """By each rater who drew the structure."""
    if case.structures:
        return case.regions(name)
    inside = members(model.labels, model.structures)[name]
    return {rater: Region.of(inside[case.stack([rater], model.labels)[0]]) for rater in case.masks}


def subjects_in(
    case: Case, names: Mapping[str, str], model: Model, points: int = 1
) -> Iterator[Subject]:
    """One for each structure, and for the foreground if `names` has it. In a scan that needs
    points, one for each lesion that a structure holds, sought at up to so many `points`."""
    outlines = {name: outlines_in(case, name, model) for name in names if name != FOREGROUND}
    dims = case.image.ndim - 1
    if FOREGROUND in names:
        whole = [rater for rater in case.raters if all(rater in own for own in outlines.values())]
        each = list(outlines.values())
        outlines[FOREGROUND] = {rater: union((own[rater] for own in each), dims) for rater in whole}
    if not is_at_points(model, case):
        panels = model.panels(case, case.image, case.geometry.spacing)
        for name, own in outlines.items():
            if own:
                yield Subject(name, names[name], own, panels[names[name]])
        return
    for name, own in outlines.items():
        for lesion in lesions_of(union(own.values(), dims), case):
            if is_too_large(lesion, case, model):
                continue
            found = lesion_in(lesion, case, model, points)
            parts = {
                r: Region.of(mask.within(lesion.box) & lesion.inside, lesion.box)
                for r, mask in own.items()
            }
            yield Subject(name, names[name], parts, found)


def lesions_of(outline: Region, case: Case) -> list[Region]:
    if not outline.size:
        return []
    sides = np.maximum(np.ceil(_GAP / np.array(case.geometry.spacing)), 2).astype(int) + 1
    groups = outline.inside * ndimage.label(ndimage.maximum_filter(outline.inside, sides))[0]
    return [Region.of(groups == number, outline.box) for number in range(1, groups.max() + 1)]


def is_too_large(lesion: Region, case: Case, model: Model) -> bool:
    """Whether it is wider than the crops that the model outlines."""
    scans, spacing = model.profile.scans, case.geometry.spacing[-2:]
    crop = np.multiply(
        model.spec.fingerprint.largest_shape[-2:], scans.usual_pixel if scans else spacing
    )
    return bool((np.multiply(box_shape(lesion.box)[-2:], spacing) > crop).any())


def lesion_in(outline: Region, case: Case, model: Model, points: int) -> Measurement:
    """What the model finds at the outline's middle, or else at the first of its other `points`.

    The middle of an outline that has leaked, or lies beside its lesion, may be in clear tissue.
    Its other points may be on specks that have nothing to do with it.
    """
    depths = ndimage.distance_transform_edt(np.pad(outline.inside, 1), case.geometry.spacing)
    voxels, start = np.argwhere(outline.inside), [side.start for side in outline.box]
    places = voxels * case.geometry.spacing
    chosen = [
        np.linalg.norm(places - places.mean(0), axis=1).argmin(),
        depths[*(voxels + 1).T].argmax(),
    ]
    while len(chosen) < points:  # Each as far as can be from those before it.
        chosen.append(KDTree(places[chosen]).query(places)[0].argmax())
    first = None
    for index in dict.fromkeys(chosen[:points]):
        found = Measurement(model, case, point_at(case, voxels[index] + start))
        drawn, first = found.outline_on_scan, first or found
        dice = 2 * (drawn.within(outline.box) & outline.inside).sum() / (drawn.size + outline.size)
        if dice >= _LEAST_DICE or (found.probability >= _LIKELY and VESSEL not in found.doubts):
            return found
    return first or found
