"""The time and memory of `predict --at` on a CT of 512 x 512 x 300.

    python benchmarks/whole_ct.py MODEL DATA OUT

DATA holds lidc-dicom/. The scan is LIDC-IDRI-0003's slices, mirrored until there are 300.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

from diffoseg.data.cohort import open_inputs
from diffoseg.data.geometry import Geometry
from diffoseg.data.io.writing import write_volume
from diffoseg.inference.point_prompts.points import point_text

SLICES, NODULE = 300, (15, 350, 366)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    part = open_inputs(arguments.data / "lidc-dicom/LIDC-IDRI-0003", whole_scans=True)[0].load()
    missing = SLICES - part.image.shape[1]
    image = np.pad(part.image.astype(np.int16), [(0, 0), (0, missing), (0, 0), (0, 0)], "symmetric")
    geometry = Geometry(part.geometry.spacing, physical=True)
    scan = write_volume(arguments.out / "scan", image, geometry, np.int16)
    at = point_text(geometry.affine[:3] @ [*NODULE, 1])
    command = ["predict", arguments.model, scan, "--at", at, "--out", arguments.out, "--force"]
    subprocess.run([sys.executable, "-m", "diffoseg", *command], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = used.ru_utime + used.ru_stime
    print(f"{used.ru_maxrss * 1024 / 1e9:.2f} GB at most, {seconds:.0f} s of processor time")


if __name__ == "__main__":
    main()
