"""Structure sets and segmentations, written with pydicom and highdicom and not with diffoseg."""

import highdicom as hd
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from scipy.spatial.transform import Rotation

from tests.data.builders import itk_image, noise, save, save_dicom

SHAPE = (6, 20, 24)
FRAME = "1.2.3.99"
OBLIQUE = Rotation.from_euler("xyz", (20, -15, 10), degrees=True).as_matrix()


def item(**values):
    made = Dataset()
    made.update(values)
    return made


def box(slices, rows, columns, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[slice(*slices), slice(*rows), slice(*columns)] = True
    return mask


class Scan:
    """A DICOM series in `folder`/dicom. Masks and contours are in its own (slice, row, column)."""

    def __init__(self, folder, seed=0, direction=None, pixels=None, name="dicom", **tags):
        self.folder = folder
        self.image = itk_image(
            noise(SHAPE, seed) if pixels is None else pixels, direction=direction
        )
        self.files = save_dicom(folder / name, self.image, f"1.2.3.{seed + 4}", f"P{seed}")
        self.headers = [pydicom.dcmread(file) for file in self.files]
        for header, file in zip(self.headers, self.files, strict=True):
            header.update({"FrameOfReferenceUID": FRAME} | tags)
            header.save_as(file)

    def contour(self, at, points, kind="CLOSED_PLANAR"):
        placed = [
            self.image.TransformContinuousIndexToPhysicalPoint((float(c), float(r), float(at)))
            for r, c in points
        ]
        return item(
            ContourGeometricType=kind,
            NumberOfContourPoints=len(points),
            ContourData=[round(value, 4) for point in placed for value in point],
        )

    def box(self, slices, rows, columns):
        """The contours around `box` of the same arguments."""
        (top, bottom), (left, right) = np.subtract([rows, columns], 0.5)
        corners = [(top, left), (top, right), (bottom, right), (bottom, left)]
        return [self.contour(at, corners) for at in range(*slices)]

    def rtstruct(self, name, structures, frame=FRAME, automatic=(), series=None, **tags):
        scan = item(SeriesInstanceUID=series or self.headers[0].SeriesInstanceUID)
        study = item(RTReferencedSeriesSequence=[scan])
        content = item(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=generate_uid(),
            Modality="RTSTRUCT",
            StructureSetLabel="Plan 1",
            PatientID=self.headers[0].PatientID,
            ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[study])],
            StructureSetROISequence=[
                item(
                    ROINumber=n,
                    ROIName=written,
                    ReferencedFrameOfReferenceUID=frame,
                    ROIGenerationAlgorithm="AUTOMATIC" if written in automatic else "MANUAL",
                )
                for n, written in enumerate(structures, 1)
            ],
            ROIContourSequence=[
                item(ReferencedROINumber=n, ContourSequence=contours)
                for n, contours in enumerate(structures.values(), 1)
            ],
        )
        content.update(tags)
        content.file_meta = FileMetaDataset()
        content.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content.save_as(path, enforce_file_format=True)
        return path

    def seg(self, name, segments, kind="BINARY"):
        """`segments` are (name, mask) pairs."""
        tissue = codes.SCT.Tissue
        content = hd.seg.Segmentation(
            self.headers,
            np.stack([mask for _, mask in segments], -1),
            kind,
            [
                hd.seg.SegmentDescription(n, label, tissue, tissue, "MANUAL")
                for n, (label, _) in enumerate(segments, 1)
            ],
            *(generate_uid(), 2, generate_uid(), 1, "tests", "tests", "1", "1"),
        )
        content.save_as(self.folder / name)
        return self.folder / name


def save_structures(folder, raters, seed=0):
    """A case with a NIfTI file per rater and structure."""
    first = next(iter(next(iter(raters.values())).values()))
    save(folder / "image.nii.gz", noise(first.shape, seed))
    for rater, structures in raters.items():
        for name, mask in structures.items():
            save(folder / rater / f"{name}.nii.gz", mask.astype(np.uint8))
    return folder


def masks_of(case):
    shape = case.image.shape[1:]
    return {
        rater: {name: region.whole(shape) for name, region in own.items()}
        for rater, own in case.structures.items()
    }
