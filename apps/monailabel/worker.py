"""Answers the app's requests, a line of JSON each, in the Python that has diffoseg."""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

import diffoseg

CONSENSUS = "consensus"
# In millimetres from the last foreground point.
ONE_NODULE = 30


def outline(model: diffoseg.Model, request: dict[str, Any], scratch: Path) -> dict[str, Any]:
    label, layered = request["label"] or CONSENSUS, request["all_segments"]
    if not request["foreground"]:
        raise diffoseg.DiffosegError("there is no point.", "Click on the nodule.")
    if not layered and label not in (CONSENSUS, *model.raters):
        fix = f"Select one of these segments: {', '.join([CONSENSUS, *model.raters])}."
        raise diffoseg.DiffosegError(f"the model has no rater {label!r}.", fix)
    inside, outside = (
        [in_millimetres(request["image"], voxel) for voxel in request[key] or ()]
        for key in ("foreground", "background")
    )
    # The points of other nodules are still in the viewer.
    inside, outside = (
        [point for point in each if math.dist(point, inside[-1]) <= ONE_NODULE]
        for each in (inside, outside)
    )
    is_corrected = len(inside) + len(outside) > 1
    (case,) = diffoseg.predict(
        model,
        request["image"],
        scratch,
        at=inside[0],
        inside=inside if is_corrected else None,
        outside=outside or None,
        rater=model.raters if layered else None if label == CONSENSUS else label,
        representative=True,
        format="slicer" if layered else "nifti",
    )
    # Unlike the samples' majority, `outline` is not empty where few readers would mark it.
    pattern = "[!o]*.seg.nrrd" if layered else "outline.*" if label == CONSENSUS else "rater_*"
    # The server deletes the file once it is sent.
    with tempfile.NamedTemporaryFile(
        suffix=".seg.nrrd" if layered else ".nii.gz", delete=False
    ) as file:
        file.write(next(case.glob(pattern)).read_bytes())
    return {"file": file.name, "lesion": json.loads((case / "summary.json").read_bytes())["lesion"]}


def in_millimetres(image: str, voxel: list[float]) -> tuple[float, ...]:
    """From the voxel's (i, j, k) in Slicer. Only the file's header is read."""
    header = sitk.ImageFileReader()
    header.SetFileName(image)
    header.ReadImageInformation()
    grid = sitk.Image([1, 1, 1], sitk.sitkUInt8)
    grid.SetOrigin(header.GetOrigin())
    grid.SetSpacing(header.GetSpacing())
    grid.SetDirection(header.GetDirection())
    i, j, k = map(float, voxel[:3])
    # Slicer reverses the slices of a left-handed volume when it loads it.
    if np.linalg.det(np.reshape(header.GetDirection(), (3, 3))) < 0:
        k = header.GetSize()[2] - 1 - k
    return grid.TransformContinuousIndexToPhysicalPoint([i, j, k])


def main() -> None:
    try:
        model = diffoseg.load(sys.argv[1])
    except diffoseg.DiffosegError as error:
        sys.exit(str(error))
    print(json.dumps({"labels": [CONSENSUS, *model.raters]}), flush=True)
    for line in sys.stdin:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                answer = outline(model, json.loads(line), Path(scratch))
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
