"""Doses and contours whose figures are known, written with pydicom and not with diffoseg."""

import csv

import numpy as np
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTDoseStorage, RTPlanStorage, generate_uid

from tests.data.structure_builders import FRAME, Scan, item

GRADIENT = np.array([0.3, -0.2, 0.5])
# Rows and columns, for a patient who lies head or feet first, supine, prone or on a side.
POSITIONS = [
    (*row, 0, *(way * np.array([-row[1], row[0]])).tolist(), 0)
    for row in ((1, 0), (-1, 0), (0, 1), (0, -1))
    for way in (1, -1)
]


def linear(points):
    return 40 + points @ GRADIENT


def saved(content, path):
    content.SOPInstanceUID = content.get("SOPInstanceUID") or generate_uid()
    content.file_meta = FileMetaDataset()
    content.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save_as(path, enforce_file_format=True)
    return path


def save_dose(
    path,
    gray=linear,
    cosines=POSITIONS[0],
    heights=range(-30, 31, 3),
    absolute=False,
    centre=(0, 0, 0),
    plan="1.2.3.70",
    **tags,
):
    """`gray` gives the dose at (..., 3) points. `heights` are along the normal, from `centre`."""
    across, down = np.reshape(cosines, (2, 3))
    normal, heights = np.cross(across, down), np.array(heights, float)
    height, row, column = np.ix_(heights, np.arange(-30, 31, 2.5), np.arange(-30, 31, 2))
    parts = zip((height, row, column), (normal, down, across), strict=True)
    points = centre + sum(np.multiply.outer(length, axis) for length, axis in parts)
    content = item(
        SOPClassUID=RTDoseStorage,
        Modality="RTDOSE",
        PatientID="P0",
        SeriesInstanceUID=generate_uid(),
        FrameOfReferenceUID=FRAME,
        ImagePositionPatient=points[0, 0, 0].round(4).tolist(),
        ImageOrientationPatient=np.round(cosines, 8).tolist(),
        PixelSpacing=[2.5, 2],
        GridFrameOffsetVector=(points[:, 0, 0, 2] if absolute else heights - heights[0]).tolist(),
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), points.shape, strict=False)),
        **{"BitsAllocated": 32, "BitsStored": 32, "HighBit": 31, "PixelRepresentation": 0},
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        DoseGridScaling=1e-5,
        DoseUnits="GY",
        DoseType="PHYSICAL",
        DoseSummationType="PLAN",
        ReferencedRTPlanSequence=[item(ReferencedSOPInstanceUID=plan)],
        PixelData=np.rint(gray(points) * 1e5).astype("<u4").tobytes(),
    )
    content.update(tags)
    return saved(content, path)


def save_plan(path, label, uid="1.2.3.70", groups=1):
    fractions = [item(FractionGroupNumber=number + 1) for number in range(groups)]
    content = item(SOPClassUID=RTPlanStorage, SOPInstanceUID=uid, Modality="RTPLAN", PatientID="P0")
    content.update({"RTPlanLabel": label, "FractionGroupSequence": fractions})
    return saved(content, path)


def contour(z, corners):
    data = [round(float(value), 3) for x, y in corners for value in (x, y, z)]
    return item(ContourGeometricType="CLOSED_PLANAR", ContourData=data)


def block(x=(-5, 5), y=(-4, 4), z=range(-6, 7, 3)):
    """By default 10 x 8 x 15 mm about the origin, with its half slices."""
    return [contour(at, [(x[0], y[0]), (x[1], y[0]), (x[1], y[1]), (x[0], y[1])]) for at in z]


def save_sets(folder, observers, patient="P0", **tags):
    """A structure set for each observer, and no scan."""
    writer = object.__new__(Scan)
    writer.folder, writer.headers = folder, [item(SeriesInstanceUID="1.2.3.4", PatientID=patient)]
    for name, structures in observers.items():
        writer.rtstruct(f"{name}.dcm", structures, **tags)
    return folder


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
