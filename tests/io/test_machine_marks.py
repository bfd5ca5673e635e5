"""What a file says of who made its structures, and of which scan."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom.dataset import FileMetaDataset
from scipy import ndimage

from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import read_files
from diffoseg.io import model_made as marks
from diffoseg.io import rtstruct, seg, slicer
from diffoseg.io.contours import trace
from diffoseg.io.dicom import read_dicom
from diffoseg.io.regions import Region
from diffoseg.io.structures import StructureWriter
from tests.data.builders import itk_image, save
from tests.data.structure_builders import FRAME, OBLIQUE, SHAPE, Scan, box, item

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

same = np.testing.assert_equal
GTV = ((2, 4), (5, 9), (6, 11))
EMPTY = np.zeros(SHAPE, bool)
READERS = {"rtstruct": rtstruct, "seg": seg, "slicer": slicer}


def case_of(scan):
    return read_files([scan.folder / "dicom"], {}, DataOptions(), False)


def write(scan, format, structures):
    regions = {name: Region.of(mask) for name, mask in structures.items()}
    case = case_of(scan)
    writer = StructureWriter(format, case.geometry, case.image.shape[1:], case.path)
    writer.write(scan.folder / "tool", regions, "t", several=True)
    return next(scan.folder.glob("tool*"))


def read(reader, path, scan):
    regions = reader.read(path, reader.contents(path).drawn, case_of(scan).geometry, [])
    return {name: region.whole(SHAPE) for name, region in regions}


def through_a_planning_system(scan, path, added=None):
    """Only names and points are kept: rounded, run backwards, and started elsewhere."""
    content, structures = pydicom.dcmread(path), {}
    for roi, drawn in zip(content.StructureSetROISequence, content.ROIContourSequence, strict=True):
        structures[roi.ROIName] = [
            item(
                ContourGeometricType="CLOSED_PLANAR",
                ContourData=[
                    f"{value:.2f}"
                    for value in np.roll(np.reshape(each.ContourData, (-1, 3))[::-1], 5, 0).flat
                ],
            )
            for each in drawn.get("ContourSequence", ())
        ]
    return scan.rtstruct("back.dcm", structures | (added or {}))


def strip_header(path):
    content = pydicom.dcmread(path)
    content.preamble, content.file_meta = None, FileMetaDataset()
    content.save_as(bare := path.with_suffix(".1"), implicit_vr=True, little_endian=True)
    assert b"DICM" not in bare.read_bytes()[:132]
    return bare


@pytest.mark.parametrize("format", READERS)
def test_all_that_diffoseg_writes_is_a_machines_also_where_it_is_empty(tmp_path, format):
    path = write(Scan(tmp_path), format, {"GTV": box(*GTV), "none": EMPTY})
    found = READERS[format].contents(path)
    assert (found.drawn, found.machine_made) == (["GTV", "none"], {"GTV", "none"})


@pytest.mark.parametrize("direction", [None, OBLIQUE])
def test_the_mark_survives_a_planning_system_and_changes_no_voxel(tmp_path, direction):
    scan = Scan(tmp_path, direction=direction)
    structures = {"GTV": np.random.default_rng(0).random(SHAPE) < 0.7, "e": EMPTY}
    path = write(scan, "rtstruct", structures)
    back = through_a_planning_system(scan, path)
    assert rtstruct.contents(back).machine_made == {"GTV", "e"}
    same(read(rtstruct, back, scan), structures)
    back = through_a_planning_system(scan, path, added={"Cord": scan.box(*GTV)})
    assert rtstruct.contents(back).machine_made == {"GTV"}


@pytest.mark.parametrize(
    ("tags", "colour", "expected"),
    [
        ({"SeriesDescription": "RESEARCH ONLY, diffoseg staple"}, [255, 0, 0], {"GTV"}),
        ({"StructureSetLabel": "RESEARCH"}, [242, 61, 61], {"GTV"}),
        ({"StructureSetLabel": "RESEARCH"}, [255, 0, 0], set()),
        ({"StructureSetName": "for diffoseg"}, [242, 61, 61], set()),
    ],
)
def test_labels_tell_where_the_contours_were_drawn_anew(tmp_path, tags, colour, expected):
    scan = Scan(tmp_path)
    content = pydicom.dcmread(path := scan.rtstruct("a.dcm", {"GTV": scan.box(*GTV)}))
    content.update(tags)
    content.ROIContourSequence[0].ROIDisplayColor = colour
    content.save_as(path)
    assert rtstruct.contents(path).machine_made == expected


def test_only_automatic_structures_are_a_machines(tmp_path):
    scan, kinds = Scan(tmp_path), ("AUTOMATIC", "SEMIAUTOMATIC", "MANUAL")
    content = pydicom.dcmread(path := scan.rtstruct("a.dcm", dict.fromkeys(kinds, scan.box(*GTV))))
    for roi in content.StructureSetROISequence:
        roi.ROIGenerationAlgorithm = roi.ROIName
    content.save_as(path)
    assert rtstruct.contents(path).machine_made == {"AUTOMATIC"}


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.25, 0.5, 0.98, 4.0]))
def test_the_signature_is_found_after_rounding_and_not_in_jagged_contours(seed, pixel):
    random = np.random.default_rng(seed)
    for polygon in trace(random.random((9, 9)) < 0.7):
        points = pixel * polygon @ OBLIQUE[:2] + random.uniform(-300, 300, 3)
        assert not marks.is_signed(points.round(2))
        assert marks.is_signed(marks.signed(points, OBLIQUE[2], pixel).round(2))
    trembling = np.cumsum(random.normal(0, pixel / 5, (2000, 2)), axis=0) @ OBLIQUE[:2]
    assert not marks.is_signed(trembling.round(2))


def test_no_real_contour_has_the_signature(real_data):
    files = [*(real_data / "dicom-objects").rglob("RS*.dcm")]
    assert len(files) == 5
    assert not any(rtstruct.contents(file).machine_made for file in files)


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.5, 0.7, 0.9]))
def test_holes_stay_open_for_a_reader_that_joins_contours(seed, share):
    plane = np.random.default_rng(seed).random((11, 13)) < share
    centres = np.argwhere(np.ones_like(plane))
    covered = []
    for polygon in trace(plane):
        points = marks.signed(np.pad(polygon, ((0, 0), (0, 1))), np.array([0, 0, 1]), 1.0)
        covered.append(Polygon(points[:, :2]).contains_points(centres).reshape(plane.shape))
    same(sum(covered), plane)
    assert len(covered) == ndimage.label(plane)[1]


def save_slicers(path, mask, **more):
    image = itk_image(mask.astype(np.uint8))
    for index, name in enumerate(("GTV", "CTV")):
        tags = {"Name": name, "Layer": 0, "LabelValue": index + 1, "Extent": "0 23 0 19 0 5"}
        for key, value in (tags | more).items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    return save(path, image)


def test_a_segment_that_nobody_painted_is_missing(tmp_path):
    scan, segments = Scan(tmp_path), [("GTV", box(*GTV)), ("CTV", EMPTY)]
    zeros = pydicom.dcmread(scan.seg("zeros.dcm", [("GTV", box(*GTV)), ("CTV", box(*GTV))]))
    zeros.PixelData = zeros.PixelData[:120] + bytes(120)
    zeros.save_as(tmp_path / "zeros.dcm")
    for found in (
        slicer.contents(save_slicers(tmp_path / "a.seg.nrrd", box(*GTV))),
        seg.contents(scan.seg("binary.dcm", segments)),
        seg.contents(scan.seg("labels.dcm", segments, "LABELMAP")),
        seg.contents(tmp_path / "zeros.dcm"),
        rtstruct.contents(scan.rtstruct("a.dcm", {"GTV": scan.box(*GTV), "CTV": []})),
    ):
        assert (found.drawn, [name for name, _ in found.skipped]) == (["GTV"], ["CTV"])
        assert not found.machine_made


def test_a_slicer_file_without_tags_is_known_by_its_colours(tmp_path):
    image = sitk.ReadImage(write(Scan(tmp_path), "slicer", {"GTV": box(*GTV)}))
    assert image.EraseMetaData("Segment0_Tags")
    assert slicer.contents(save(tmp_path / "old.seg.nrrd", image)).machine_made == {"GTV"}


@pytest.mark.parametrize("format", ["rtstruct", "seg"])
def test_a_file_with_no_preamble_says_what_it_refers_to_and_reads_the_same(tmp_path, format):
    scan, reader = Scan(tmp_path), READERS[format]
    bare = strip_header(write(scan, format, {"GTV": box(*GTV)}))
    found = reader.contents(bare)
    assert (found.series, found.frames_of_reference) == ("1.2.3.4", {FRAME})
    assert scan.headers[2].SOPInstanceUID in found.images
    same(read(reader, bare, scan), {"GTV": box(*GTV)})


@pytest.mark.parametrize("shade", ["MONOCHROME1", "MONOCHROME2"])
def test_a_series_with_no_preamble_reads_the_same(tmp_path, shade):
    scan = Scan(tmp_path)
    for header, file in zip(scan.headers, scan.files, strict=True):
        header.PhotometricInterpretation = shade
        header.save_as(file)
    bare = read_dicom([strip_header(file) for file in scan.files], None, False)
    same(bare.values[0].T, sitk.GetArrayFromImage(scan.image))
    same(bare.grid.affine, read_dicom(scan.files, None, False).grid.affine)
