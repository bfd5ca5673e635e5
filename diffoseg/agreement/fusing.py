"""`raters --write`: consensus masks, in which structures nest as they do for every observer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import mode

import numpy as np
from scipy import ndimage

from diffoseg.agreement.direction import spread_of
from diffoseg.agreement.measures import RaterMasks
from diffoseg.data.case import Case, CaseFiles
from diffoseg.evaluation.masks import region_of
from diffoseg.io.regions import Region, Structures, Style, union
from diffoseg.io.structures import StructureWriter, file_for
from diffoseg.io.writing import write_map, write_mask
from diffoseg.metrics.agreement import staple
from diffoseg.metrics.fusion import majority
from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.boxes import intersection
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some


def write_fused(
    folder: Path,
    fusions: Sequence[str],
    format: str,
    case: Case,
    panels: Sequence[RaterMasks],
    labels: Sequence[int],
    styles: Mapping[str, Style],
) -> None:
    if format in ("seg", "rtstruct") and not case.has_image:
        raise DiffosegError(
            f"has masks but no scan, and --format {format} must refer to a DICOM series.",
            "Pass --format nifti or --format slicer, or add the scan.",
            case.path,
        )
    several = len(case.structure_names) > 1
    drawn = [case.structures[r] for r in case.structures if any(r in p.raters for p in panels)]
    if drawn and (alone := [panel.structures[0] for panel in panels if len(panel.raters) < 2]):
        also = " and gets no consensus" if fusions else ""
        log.warning(f"{case.id}: only one rater drew {some(alone, 4)}, so it is in no pair{also}.")
        panels = [panel for panel in panels if len(panel.raters) > 1]
    for fusion in fusions if panels else ():
        stem, regions = folder / fusion / case.id, dict[str, Region]()
        for panel in panels:
            if fusion == "mean":
                file = file_for(stem, panel.structures[0], several=several)
                write_map(file, _shares(panel.masks), case.geometry)
                continue
            if fusion == "spread":
                for own in panel.by_structure():
                    file = file_for(stem, own.structures[0], several=several or bool(labels[2:]))
                    write_map(file, _spread_map(own, case), case.geometry)
                continue
            fused = nested_labels(panel.masks, majority if fusion == "majority" else _staple)
            if drawn or format != "nifti":
                regions |= {name: region_of(fused, k) for k, name in enumerate(panel.structures)}
            else:
                values = np.array(labels, dtype=np.min_scalar_type(max(labels)))
                write_mask(stem, values[fused.labels(0)], case.geometry, model_made=True)
        if regions:
            writer = StructureWriter(format, case.geometry, case.image.shape[1:], case.path)
            writer.write(
                stem, nested_structures(regions, drawn), fusion, several=several, styles=styles
            )


def styles_in(entry: CaseFiles) -> dict[str, Style]:
    """For each structure, the colour and the type that most of the observers' files give it."""
    given: dict[str, list[Style]] = defaultdict(list)
    for each in entry.used:
        if each.contents and (style := each.contents.styles.get(each.written or "")):
            given[each.structure or ""].append(style)
    return {
        name: Style(*(mode([*filter(None, parts)] or parts) for parts in zip(*own, strict=True)))
        for name, own in given.items()
    }


def _spread_map(panel: RaterMasks, case: Case) -> np.ndarray:
    values = np.zeros(panel.masks.shape, np.float32)
    if spread := spread_of(list(panel.regions(case).values()), case.geometry.spacing):
        values[*spread.places.T] = spread.values
    return values


def _staple(masks: PackedMasks) -> PackedMasks:
    return staple(masks).fused


def _shares(masks: PackedMasks) -> np.ndarray:
    """The foreground's share of the votes, or every label's where there are more than two."""
    shares, rows = np.zeros((len(masks.bits), *masks.shape), np.float32), masks.box()[0]
    for index, share in enumerate(shares):
        share[rows] = sum(masks.region(index, n, rows) for n in range(len(masks)))
        share[rows] /= len(masks)
    return shares if len(shares) == 1 else np.concatenate([[1 - shares.sum(0)], shares]).clip(0)


def nested_structures(
    fused: Mapping[str, Region], observers: Iterable[Structures]
) -> dict[str, Region]:
    """Each structure, grown to hold those that lie in it for every observer who drew both."""
    shown, denied = set(), set()
    for own in observers:
        for inner, outer in permutations([name for name in fused if name in own], 2):
            if not _lies_in(own[inner], own[outer]):
                denied.add((inner, outer))
            elif own[inner].inside.size:
                shown.add((inner, outer))
    grown = dict(fused)
    # Again and again, since a structure that has grown may stick out of a third.
    while out := [(i, o) for i, o in shown - denied if not _lies_in(grown[i], grown[o])]:
        for inner, outer in out:
            grown[outer] = union([grown[inner], grown[outer]], len(grown[inner].box))
    return grown


def _lies_in(inner: Region, outer: Region) -> bool:
    is_in_box = not inner.inside.size or intersection(inner.box, outer.box) == inner.box
    return is_in_box and not (inner.inside & ~outer.within(inner.box)).any()


def nested_labels(masks: PackedMasks, fuse: Callable[[PackedMasks], PackedMasks]) -> PackedMasks:
    """The fused label map, with no gap between a class and one that surrounds it.

    Where the votes split between a core, the ring around it and the background, none of them
    wins. So the ring is fused together with what it surrounds, and takes the pixels left over.
    """
    fused = fuse(masks)
    if len(masks.bits) < 2:
        return fused
    surrounds = _surrounds(masks)
    for ring in np.argsort(surrounds.sum(1), kind="stable"):
        if cores := np.flatnonzero(surrounds[ring]).tolist():
            together = np.bitwise_or.reduce(masks.bits[[ring, *cores]], keepdims=True)
            whole = fuse(replace(masks, bits=together))
            fused.bits[ring] |= whole.bits[0] & ~np.bitwise_or.reduce(fused.bits)
    return fused


def _surrounds(masks: PackedMasks) -> np.ndarray:
    """(F, F): whether, in each mask that has both, a column's class lies in a row's holes."""
    count, (rows, *rest) = len(masks.bits), masks.box()
    shown, denied = np.zeros((2, count, count), bool)
    in_plane = ndimage.generate_binary_structure(2, 1).reshape((1, 3, 3)[-len(masks.shape) :])
    for index, volumes in enumerate(masks.volumes().T):
        if np.count_nonzero(volumes) < 2:
            continue
        labels, present = masks.labels(index, rows)[:, *rest], volumes > 0
        for ring, box in enumerate(ndimage.find_objects(labels)):
            if box is not None:
                filled = ndimage.binary_fill_holes(labels[box] == ring + 1, in_plane)
                held = np.bincount(labels[box][filled], minlength=count + 1)[1:]
                shown[ring] |= present & (held == volumes)
                denied[ring] |= held < volumes
    return shown & ~denied & ~np.eye(count, dtype=bool)
