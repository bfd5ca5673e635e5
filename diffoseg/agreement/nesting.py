"""Keeping, in a consensus, what every observer drew inside something else."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import permutations

import numpy as np
from scipy import ndimage

from diffoseg.io.regions import Region, Structures, union
from diffoseg.metrics.packing import PackedMasks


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
    if not inner.inside.size:
        return True
    sides = zip(inner.box, outer.box, strict=True)
    if any(own.start < other.start or own.stop > other.stop for own, other in sides):
        return False
    return not (inner.inside & ~outer.within(inner.box)).any()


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
