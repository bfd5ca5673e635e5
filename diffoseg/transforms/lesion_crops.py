"""The crops that a centred model takes: cut from a whole scan as its training crops were cut.

`Crops` cuts them anywhere and puts masks back. `as_lesion_crops` makes a case of each lesion.
"""

import io
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.profiles import DataProfile, ScanProfile
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region
from diffoseg.transforms.preprocessing import exceeds, scale_slices
from diffoseg.utils.boxes import Box, bounding_box, shifted
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some
from diffoseg.utils.resampling import pixel_centres, resample_axis, support

Centre = tuple[int, int]

_SQUARE = 1.05
# In Hounsfield units. Scanners fill the corners outside their field of view with -1500 or less.
_AIR, _PADDING_BELOW, _DENSEST_LUNG = -1024, -1400, -400
_LUNG, _DENSE_BONE = (-950, -200), (700, 1300)
_LEAST_AIR, _SLICES_CHECKED = 0.01, 10


class Fingerprint(Protocol):
    """What a model's `spec.fingerprint` says of the images that it was trained on."""

    @property
    def profile(self) -> DataProfile: ...

    @property
    def largest_shape(self) -> tuple[int, ...]: ...


class Crops:
    """A scan on the working grid: its own axes, and its own voxels unless those are unfamiliar.

    The grid does not depend on the point, so that two clicks on one nodule see the same pixels.

    Attributes:
        spacing: Millimetres per working (slice, row, column).
        slices: How many working slices the scan has.
        has_tissue: It is a CT with more than lung in it, so a grey level has a fixed density.
    """

    def __init__(self, scan: Case, fingerprint: Fingerprint) -> None:
        self._scan, self._shape = scan, scan.volume_shape
        self._scans = fingerprint.profile.scans
        self._size = np.array(fingerprint.largest_shape[-2:])
        own = np.linalg.norm(scan.geometry.affine[:3, :3], axis=0)
        self.has_tissue = bool(self._scans) and _brightest_of_lung_ct(scan) > _DENSEST_LUNG
        self._hidden: tuple[np.ndarray, float] | None = None
        self.spacing = _familiar_spacing(own, self._scans) if self._scans else own
        self._ratios = self.spacing / own
        self.slices = int(np.ceil(self._shape[0] / self._ratios[0]))

    def working_index(self, index: np.ndarray) -> np.ndarray:
        return (index + 0.5) / self._ratios - 0.5

    def corner(self, centre: Centre) -> np.ndarray:
        """The working (row, column) of a crop's first pixel."""
        return centre - self._size // 2

    def cut(self, slices: range, centre: Centre) -> np.ndarray:
        """(C, slices, rows, columns) on the training files' scale. The scan's edge repeats."""
        return self.block((slices.start, *self.corner(centre)), (len(slices), *self._size))

    def around(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first working voxel of a box, and the grey levels in it, within the scan's slices."""
        first, last = np.floor(low).astype(int), np.ceil(high).astype(int)
        first[0], last[0] = max(first[0], 0), min(last[0], self.slices - 1)
        return first, self.block(first.tolist(), (last - first + 1).tolist())[0]

    def grey(self, density: float) -> float:
        """The grey level of so many Hounsfield units."""
        low, high = self._scans.crop_window if self._scans else (0, 255)
        return (density - low) * 255 / (high - low)

    def without(self, pixels: np.ndarray, grey: float) -> Self:
        """Crops in which (n, 3) working voxels are painted over."""
        other = copy(self)
        other._hidden = pixels, grey
        return other

    def block(self, starts: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
        values = self._read(starts, sizes)
        if self._hidden:
            pixels, grey = self._hidden
            values[:, *within(pixels - starts, sizes).T] = grey
        return values

    def _read(self, starts: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
        box, places = [], []
        for start, size, ratio, length in zip(
            starts, sizes, self._ratios, self._shape, strict=True
        ):
            centres = pixel_centres(start, start + size, ratio)
            box.append(support(centres, ratio, length))
            places.append(centres - box[-1].start)
        block = self._scan.block(tuple(box)).astype(np.float32)
        if not self._scans:
            return _resampled(block, places, self._ratios)
        # The training crops ran from their own minimum to their maximum. That would let metal,
        # bone or padding anywhere in the crop change the lesion's contrast.
        low, high = self._scans.crop_window
        values = _resampled(block.clip(low, high), places, self._ratios)
        return (values - low) * (255 / (high - low)) if self.has_tissue else scale_slices(values)

    def cut_mask(self, mask: np.ndarray, slices: range, centre: Centre) -> np.ndarray:
        """The same box of a (slice, row, column) mask, by nearest voxel and empty outside."""
        starts, sizes = (slices.start, *self.corner(centre)), (len(slices), *self._size)
        voxels = [
            np.floor((start + np.arange(size) + 0.5) * ratio).astype(int)
            for start, size, ratio in zip(starts, sizes, self._ratios, strict=True)
        ]
        inside = [own.clip(0, length - 1) for own, length in zip(voxels, mask.shape, strict=True)]
        cut = mask[np.ix_(*inside)]
        for axis in range(3):
            cut.swapaxes(0, axis)[voxels[axis] != inside[axis]] = 0
        return cut

    def on_scan(self, masks: np.ndarray, start: Sequence[int]) -> tuple[Box, np.ndarray]:
        """Working (N, *S) classes that begin at `start` -> a box of the scan, and them in it."""
        padded = np.pad(masks, [(0, 0), (1, 1), (1, 1), (1, 1)])
        box, places = [], []
        for first, size, ratio, length in zip(
            start, masks.shape[1:], self._ratios, self._shape, strict=True
        ):
            low = int(np.clip(np.floor(first * ratio), 0, length - 1))
            high = int(np.clip(np.ceil((first + size) * ratio), low + 1, length))
            box.append(slice(low, high))
            places.append(pixel_centres(low, high, 1 / ratio) + 1 - first)
        placed = np.zeros((len(masks), *map(len, places)), np.uint8)
        for label in range(1, masks.max() + 1):
            placed[_resampled(padded == label, places, 1 / self._ratios) >= 0.5] = label
        return tuple(box), placed


def within(pixels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Those of (n, 3) indices that an array of `shape` has."""
    return pixels[((pixels >= 0) & (pixels < shape)).all(1)]


def _familiar_spacing(spacing: np.ndarray, scans: ScanProfile) -> np.ndarray:
    step, plane = spacing[0], spacing[1:]
    low, high = scans.pixels
    familiar = low <= plane.min() and plane.max() <= min(high, _SQUARE * plane.min()) + 1e-4
    # Very thin slices are noisier than any that the model has seen, so neighbours are averaged.
    merged = step * round(scans.usual_slice / step) if step < scans.thinnest_slice else step
    return np.array([merged, *(plane if familiar else [scans.usual_pixel] * 2)])


def _resampled(values: np.ndarray, places: Sequence[Tensor], widths: np.ndarray) -> np.ndarray:
    result = torch.from_numpy(values)
    for axis, (centres, width) in enumerate(zip(places, widths, strict=True), start=1):
        result = resample_axis(result, axis, centres, width)
    return result.contiguous().numpy()


def _brightest_of_lung_ct(scan: Case) -> float:
    """Refuses a scan that is MR, a mask, already windowed, or not rescaled to Hounsfield units."""
    step = -(-scan.volume_shape[0] // _SLICES_CHECKED)
    seen = scan.block((slice(step // 2, None, step), slice(None), slice(None)))
    everything = seen.flat[:: 1 + 2 * (seen.size // 200_000)]
    values = everything[everything >= _PADDING_BELOW]
    fix = "Give the original DICOM series, or export it without windowing or normalising."
    if _is_stored(values):
        doubt = "soft tissue is near 1,000, as in stored values whose rescale was not applied"
        fix = "Give the original DICOM series, or add its RescaleIntercept, usually -1024."
    elif _is_rescaled_twice(everything):
        doubt = "air is near -2,000, as if the RescaleIntercept had been added twice"
        fix = "Give the original DICOM series, or take the intercept away once: usually add 1024."
    elif np.count_nonzero(values < _DENSEST_LUNG) <= _LEAST_AIR * len(values):
        doubt = f"hardly any are those of air or lung ({_AIR} to {_DENSEST_LUNG})"
    else:
        return float(np.quantile(values, 0.999))
    raise DiffosegError(
        f"is not a CT of the lung in Hounsfield units: its values run from "
        f"{seen.min():.4g} to {seen.max():.4g}, and {doubt}.",
        fix,
        scan.path,
    )


def _is_stored(values: np.ndarray) -> bool:
    """Padding may pass for air, so lung is counted. No chest has much more dense bone than lung."""
    lung, dense = (np.count_nonzero((a < values) & (values < b)) for a, b in (_LUNG, _DENSE_BONE))
    return bool(dense > 3 * lung)


def _is_rescaled_twice(values: np.ndarray) -> bool:
    """Padding is one value, or two if the scan was padded again. Air and lung have many."""
    _, counts = np.unique(values[values < _PADDING_BELOW], return_counts=True)
    return bool(np.sort(counts)[:-2].sum() > 0.1 * len(values))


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


def as_lesion_crops(cohort: Dataset, fingerprint: Fingerprint) -> Dataset:
    """A case for each lesion, if these are CT scans and the model takes crops of such scans."""
    takes_crops = fingerprint.profile.scans and len(fingerprint.largest_shape) == 2
    if not takes_crops or cohort.lidc or not cohort.entries:
        return cohort
    problems: list[DiffosegError] = []
    with collect(problems):
        first = cohort.entries[0].load()
        is_crop = not exceeds(first.image.shape, fingerprint.largest_shape)
        if not first.geometry.physical or (is_crop and first.image.min() >= 0):
            return cohort
        del first
    entries, blank = [], []
    for entry in progress(cohort.entries, "Cutting crops"):
        with collect(problems):
            own = list(_crops_of(entry, fingerprint))
            entries += own
            blank += [] if own else [entry.id]
    raise_all([*cohort.problems, *problems])
    log.info(f"Cut {counted(len(entries), 'lesion')} from {counted(len(cohort.entries), 'scan')}.")
    if blank:
        log.warning(f"No rater marked anything in {some(blank, 4)}, so nothing is cut from there.")
    return replace(cohort, entries=entries)


def _crops_of(entry: CaseFiles, fingerprint: Fingerprint) -> Iterator[CaseFiles]:
    scan = entry.load()
    scan = replace(scan, masks=dict(scan.masks))
    crops, marked = Crops(scan, fingerprint), np.zeros(scan.image.shape[1:], bool)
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
