"""Whole scans with masks, as the crops around each lesion that a centred model takes."""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage

from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.structures.regions import Region
from diffoseg.io.geometry import Geometry
from diffoseg.nodules.crops import Crops
from diffoseg.transforms.loading import exceeds
from diffoseg.utils.boxes import bounding_box, shifted
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some


def lesions_in(marked: np.ndarray) -> Iterator[Region]:
    """The connected pieces of a mask, in boxes of three axes."""
    marked = marked.reshape(-1, *marked.shape[-2:])
    box = bounding_box(marked)
    if box[0].stop:
        pieces, _ = ndimage.label(marked[box], np.ones((3, 3, 3)))
        for number, own in enumerate(ndimage.find_objects(pieces), start=1):
            yield Region(shifted(own, box), pieces[own] == number)


def crop_around(scan: Case, lesion: Region, crops: Crops) -> Case:
    """The lesion's slices, cut as `--at` cuts them. The masks keep only that lesion."""
    voxels = crops.working_index(np.argwhere(lesion.inside) + [side.start for side in lesion.box])
    first, last = np.clip(np.rint(np.sort(voxels[:, 0])[[0, -1]]), 0, crops.slices - 1).astype(int)
    slices, centre = range(first, last + 1), (int(voxels[:, 1].mean()), int(voxels[:, 2].mean()))
    shape = scan.volume_shape
    own = crops.cut_mask(lesion.whole(shape), slices, centre)
    masks = {
        r: crops.cut_mask(m.reshape(shape), slices, centre) * own for r, m in scan.masks.items()
    }
    geometry = Geometry(tuple(crops.spacing.tolist()), scan.geometry.physical)
    image = crops.cut(slices, centre)
    return replace(
        scan, image=image, masks=masks, geometry=geometry, centred_crop=False, structures={}
    )


def as_lesion_crops(cohort: Cohort, spec: ModelSpec) -> Cohort:
    """A case for each lesion, if these are CT scans and the model takes crops of such scans."""
    if not (spec.fingerprint.profile.scans and spec.dims == 2) or cohort.lidc or not cohort.entries:
        return cohort
    problems: list[DiffosegError] = []
    with collect(problems):
        first = cohort.entries[0].load()
        is_crop = not exceeds(first.image.shape, spec.fingerprint.largest_shape[-2:])
        if not first.geometry.physical or (is_crop and first.image.min() >= 0):
            return cohort
        del first
    entries, blank = [], []
    for entry in progress(cohort.entries, "Cutting crops"):
        with collect(problems):
            own = list(_crops_of(entry, spec))
            entries += own
            blank += [] if own else [entry.id]
    raise_all([*cohort.problems, *problems])
    log.info(f"Cut {counted(len(entries), 'lesion')} from {counted(len(cohort.entries), 'scan')}.")
    if blank:
        log.warning(f"No rater marked anything in {some(blank, 4)}, so nothing is cut from there.")
    return replace(cohort, entries=entries)


def _crops_of(entry: Entry, spec: ModelSpec) -> Iterator[Entry]:
    scan = entry.load()
    scan = replace(scan, masks=dict(scan.masks))
    crops, marked = Crops(scan, spec.fingerprint), np.zeros(scan.image.shape[1:], bool)
    for mask in scan.masks.values():
        np.logical_or(marked, mask, out=marked)
    for number, lesion in enumerate(lesions_in(marked), start=1):
        crop, packed = crop_around(scan, lesion, crops), io.BytesIO()
        # Kept small, because reading a whole scan again for each of its lesions would be slow.
        np.savez_compressed(packed, np.rint(crop.image).astype(np.uint8), *crop.masks.values())
        name = f"{entry.id}_lesion-{number}"
        empty = replace(crop, id=name, image=np.empty(0), masks={})
        yield replace(
            entry, id=name, load=partial(_unpacked, empty, list(crop.masks), packed.getvalue())
        )


def _unpacked(case: Case, raters: list[str], packed: bytes) -> Case:
    image, *masks = np.load(io.BytesIO(packed)).values()
    return replace(case, image=image, masks=dict(zip(raters, masks, strict=True)))
