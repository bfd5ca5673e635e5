"""LIDC's nodules as scans with their readers' masks, for the benchmarks of points.

python benchmarks/nodule_data.py DATA OUT    # writes the stacks of slices as a data set
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.profiles import LIDC
from diffoseg.io.geometry import Geometry
from diffoseg.io.writing import write_map, write_mask
from diffoseg.nodules import calibrating
from diffoseg.utils.boxes import bounding_box
from diffoseg.utils.tables import as_csv

# Slice thickness, slice step and a Gaussian's sigma in millimetres, and an unsharp mask's weight.
CHANGES = {
    "None": (0, 0, 0, 0),
    "Slices of 2.5 mm, or twice as thick": (2.5, 2.5, 0, 0),
    "Slices of 5 mm": (5, 5, 0, 0),
    "Overlapping slices of 5 mm": (5, 0, 0, 0),
    "Smooth kernel": (0, 0, 1.0, 0),
    "Sharp kernel": (0, 0, 0, 1.5),
    "Slices of 5 mm and a smooth kernel": (5, 5, 1.0, 0),
}


@dataclass(frozen=True)
class Nodule:
    """`readers` is (4, *S) booleans on the grid of `scan`. `texture` is 1 to 5, and 5 is solid."""

    name: str
    patient: str
    scan: Case
    readers: np.ndarray
    texture: float = 5.0

    @property
    def majority(self) -> np.ndarray:
        """Two readers of four, as a tie goes in the consensus."""
        return self.readers.sum(0) >= 2

    @property
    def centre(self) -> np.ndarray:
        return np.argwhere(self.readers)[:, 1:].mean(0)

    @property
    def volumes(self) -> np.ndarray:
        """Of the readers who outlined it, in mm^3."""
        voxels = self.readers.sum((1, 2, 3))
        return voxels[voxels > 0] * np.prod(self.scan.geometry.spacing)


def scan_nodules(data: Path) -> list[Nodule]:
    nodules = []
    for folder in sorted((data / "lidc-dicom").iterdir()):
        scan = open_inputs(folder, whole_scans=True)[0].load()
        for entry in open_data(folder).entries:
            block = entry.load()
            start = np.rint(scan.geometry.index_at(block.geometry.affine[:3, 3])).astype(int)
            readers = np.zeros((len(block.masks), *scan.image.shape[1:]), bool)
            for whole, mask in zip(readers, block.masks.values(), strict=True):
                whole[*(np.argwhere(mask) + start).T] = True
            nodules.append(Nodule(entry.id, entry.patient, scan, readers))
    return nodules


def stacked_nodules(data: Path, split: str = "val", every: int = 1) -> Iterator[Nodule]:
    """The PNG slices of each nodule as a small scan, at its own spacing.

    The files keep no Hounsfield units, so black and white get those of a typical crop. The stacks
    end where the outlines do.
    """
    with (data / "lidc-nodules.csv").open() as file:
        facts = {f"{row['patient']}_{row['nodule']}": row for row in csv.DictReader(file)}
    slices, (low, high) = defaultdict(list), LIDC.scans.crop_window
    for entry in open_data(data / "LIDC-IDRI-slices").select(split):
        slices[entry.id.rpartition("_")[0], entry.patient].append(entry)
    for (name, patient), entries in list(slices.items())[::every]:
        if not (row := facts.get(name)):
            continue
        cases = [entry.load() for entry in entries]
        grey = np.stack([case.image for case in cases], 1).astype(float)
        # Where a crop holds the scanner's padding, that is its black, and air is well above it.
        air = np.where(grey > 2, grey, 254).min((2, 3), keepdims=True)
        image = low + (high - low) * (grey - air).clip(0) / (255 - air)
        readers = np.stack([list(case.masks.values()) for case in cases], 1) > 0
        spacing = (float(row["slice_step_mm"]), *[float(row["pixel_mm"])] * 2)
        scan = Case(
            name, patient, image.astype(np.int16), {}, Geometry(spacing, True), cases[0].path
        )
        if readers.any():
            yield Nodule(name, patient, scan, readers, float(row["texture"]))


def within(marked: np.ndarray, scan: Case, reach: float) -> np.ndarray:
    spacing, near = scan.geometry.spacing, np.zeros_like(marked)
    margins = np.ceil(reach / np.array(spacing)).astype(int)
    sides = zip(bounding_box(marked), margins, strict=True)
    box = tuple(slice(max(side.start - margin, 0), side.stop + margin) for side, margin in sides)
    near[box] = ndimage.distance_transform_edt(~marked[box], spacing) <= reach
    return near


def lung_voxels(nodules: list[Nodule], clear: float) -> list[tuple[Case, np.ndarray]]:
    """Each scan, and where its lungs are `clear` millimetres from every outline. Vessels count."""
    pools = []
    for scan in {nodule.patient: nodule.scan for nodule in nodules}.values():
        air = scan.image[0] < -500
        lungs = np.zeros_like(air)
        for plane, lung in zip(air, lungs, strict=True):
            pieces, _ = ndimage.label(plane)
            large = np.bincount(pieces.ravel()) > 3000
            large[[0, *pieces[[0, -1]].ravel(), *pieces[:, [0, -1]].ravel()]] = False
            lung[:] = ndimage.binary_erosion(ndimage.binary_fill_holes(large[pieces]), iterations=3)
        marked = np.any([n.readers.any(0) for n in nodules if n.scan is scan], 0)
        pools.append((scan, lungs & ~within(marked, scan, clear)))
    return pools


def with_lung_beyond(nodule: Nodule, depth: float = 6.0) -> Nodule:
    """A stack with `depth` millimetres more at each end: its end slices without the nodule."""
    scan, count = nodule.scan, int(np.ceil(depth / nodule.scan.geometry.spacing[0])) + 1
    marked = nodule.readers.any((0, 1))
    inside, around = (ndimage.binary_dilation(marked, iterations=n) for n in (3, 8))
    ends = scan.image[0, [0, -1]].copy()
    for plane in ends:
        plane[inside] = np.quantile(plane[around & ~inside], 0.3)
    image = np.concatenate([ends[[0] * count], scan.image[0], ends[[1] * count]])
    readers = np.pad(nodule.readers, [(0, 0), (count, count), (0, 0), (0, 0)])
    return replace(nodule, scan=replace(scan, image=image[None]), readers=readers)


def rescanned(
    nodule: Nodule, growth: float, random: np.random.Generator
) -> tuple[Case, np.ndarray]:
    slices = np.ptp(np.flatnonzero(nodule.readers.any((0, 2, 3)))) + 1
    return calibrating.rescanned(nodule.scan, nodule.centre, slices, growth, random)


def reconstructed(
    scan: Case, centre: np.ndarray, change: str, random: np.random.Generator
) -> tuple[Case, np.ndarray]:
    """The scan as if it had one of `CHANGES`, and where `centre` then lies in it."""
    (thickness, step, blur, sharpen), spacing = CHANGES[change], scan.geometry.spacing
    image, centre = scan.image[0].astype(np.float32), centre.copy()
    count = max(round(thickness / spacing[0]), 2) if thickness else 1
    stride = min(max(round(step / spacing[0]), 1 + (step == thickness)), count)
    first = int(random.integers(stride))
    image = ndimage.uniform_filter1d(image, count, 0, mode="nearest")[first::stride]
    centre[0] = (centre[0] + (count + 1) % 2 / 2 - first) / stride
    image = ndimage.gaussian_filter(image, (0, blur / spacing[1], blur / spacing[2]))
    image += sharpen * (image - ndimage.gaussian_filter(image, (0, 1, 1)))
    geometry = Geometry((stride * spacing[0], *spacing[1:]), True)
    return replace(scan, image=image[None].astype(np.int16), geometry=geometry), centre


def vessel_points(nodules: list[Nodule], count: int, seed: int) -> list[tuple[Case, np.ndarray]]:
    """Seeded voxels of soft tissue inside the lungs, 10 mm or more from every outline."""
    pools = [
        (scan, np.argwhere(lungs & (scan.image[0] > -150)))
        for scan, lungs in lung_voxels(nodules, clear=10)
    ]
    random = np.random.default_rng(seed)
    turns = (pools[number % len(pools)] for number in range(count))
    return [(scan, pool[random.integers(len(pool))]) for scan, pool in turns]


def write_stacks(data: Path, out: Path) -> None:
    """As a data set of small scans: a fifth of the training nodules, and all the others."""
    rows = [["case", "patient", "split", "image", "rater", "mask"]]
    for split, every in (("train", 5), ("val", 1), ("test", 1)):
        for nodule in map(with_lung_beyond, stacked_nodules(data, split, every)):
            name, geometry = nodule.name, nodule.scan.geometry
            (out / name).mkdir(parents=True)
            write_map(out / name / "image", nodule.scan.image[0], geometry)
            # The slices' masks are in no order, so a reader is a rank by size throughout.
            for rank, mask in enumerate(nodule.readers, start=1):
                write_mask(
                    out / name / f"rank{rank}", mask.astype(np.uint8), geometry, model_made=False
                )
                files = [f"{name}/image.nii.gz", f"rank{rank}", f"{name}/rank{rank}.nii.gz"]
                rows.append([name, nodule.patient, split, *files])
    (out / "cases.csv").write_text(as_csv(rows))


if __name__ == "__main__":
    write_stacks(*map(Path, sys.argv[1:]))
