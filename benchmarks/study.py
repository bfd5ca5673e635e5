"""The time and memory of an inter-observer study, with synthetic observers.

    python benchmarks/study.py OUT [--patients 20] [--format rtstruct]

Each scan is 512 x 512 x 150, and five observers outline ten structures on it, from a body outline
to a small node. The study runs in a process of its own, on a quarter of the patients and on all.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from diffoseg.data.cohort import open_inputs
from diffoseg.data.structures.regions import Region
from diffoseg.data.structures.writing import StructureWriter

SHAPE, SPACING = (150, 512, 512), np.array([2.5, 0.98, 0.98])
OBSERVERS = [f"synthetic{number}" for number in range(5)]
# The centre and the radii, in millimetres along (slice, row, column).
STRUCTURES = {
    "Body": ((187, 250, 250), (400, 120, 180)),
    "Lung_L": ((220, 250, 330), (110, 75, 55)),
    "Lung_R": ((220, 250, 170), (110, 75, 55)),
    "Heart": ((190, 220, 260), (50, 45, 55)),
    "Liver": ((80, 250, 200), (65, 70, 85)),
    "Cord": ((187, 330, 250), (400, 6, 6)),
    "PTV": ((240, 250, 170), (35, 35, 35)),
    "CTV": ((240, 250, 170), (27, 27, 27)),
    "GTV": ((240, 250, 170), (20, 20, 20)),
    "Node": ((270, 250, 240), (8, 8, 8)),
}


def outline(centre: np.ndarray, radii: np.ndarray) -> Region:
    low, high = (np.clip((centre + side * radii) / SPACING + side, 0, SHAPE) for side in (-1, 1))
    box = tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))
    axes = zip(np.ogrid[box], SPACING, centre, radii, strict=True)
    return Region.of(sum((((i * s - c) / r) ** 2).astype("f4") for i, s, c, r in axes) < 1, box)


def write_scan(folder: Path, number: int) -> None:
    folder.mkdir(parents=True)
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID, scan.Modality, scan.PatientID = CTImageStorage, "CT", f"P{number}"
    scan.StudyInstanceUID, scan.SeriesInstanceUID = generate_uid(), generate_uid()
    scan.FrameOfReferenceUID = generate_uid()
    scan.PixelSpacing, scan.SliceThickness = SPACING[1:].tolist(), SPACING[0]
    scan.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    pixels = np.random.default_rng(number).integers(0, 200, SHAPE[1:], np.int16)
    for at in range(SHAPE[0]):
        scan.ImagePositionPatient, scan.InstanceNumber = [-250, -250, at * SPACING[0]], at + 1
        scan.set_pixel_data(pixels, "MONOCHROME2", 16)
        scan.save_as(folder / f"{at}.dcm", enforce_file_format=True)


def write_case(folder: Path, number: int, format: str) -> None:
    write_scan(folder / "dicom", number)
    writer = StructureWriter(open_inputs(folder / "dicom")[0].load(), format)
    random = np.random.default_rng(number)
    for observer in OBSERVERS:
        drawn = {
            name: outline(*(np.add(own, random.normal(0, 1.2, 3)) for own in ellipsoid))
            for name, ellipsoid in STRUCTURES.items()
        }
        writer.write(folder / observer, drawn, "synthetic", several=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--patients", type=int, default=20)
    parser.add_argument("--format", default="rtstruct")
    parser.add_argument("--write-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    if arguments.write_only:
        for number in range(arguments.patients):
            if not (folder := out / "all" / f"p{number}").exists():
                write_case(folder, number, arguments.format)
        return
    # A child starts with its parent's peak of memory, so this process must stay small.
    subprocess.run([sys.executable, *sys.argv, "--write-only"], check=True)
    for count in (max(arguments.patients // 4, 1), arguments.patients):
        (data := out / f"first{count}").mkdir(exist_ok=True)
        for number in range(count):
            if not (link := data / f"p{number}").exists():
                link.symlink_to(out / "all" / link.name)
        command = ["raters", data, "--out", out / f"study{count}", "--force"]
        # diffoseg marks the sets that it writes as a machine's, so they must be named.
        command += ["--set", f"data.raters={','.join(OBSERVERS)}"]
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "diffoseg", *command], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("The study failed.")
        seconds = time.perf_counter() - started
        print(f"{count} patients: {seconds:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
