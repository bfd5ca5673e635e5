"""Named structures, written in each format and read again."""

import shutil
import subprocess

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from pydicom.pixels import get_encoder
from pydicom.uid import RLELossless

from diffoseg.data.opening import open_inputs
from diffoseg.io.regions import Region
from diffoseg.io.structures import StructureWriter
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import load_one
from tests.data.structure_builders import (
    FRAME,
    OBLIQUE,
    SHAPE,
    Scan,
    box,
    masks_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

same = np.testing.assert_equal


def ragged(seed, shape=SHAPE):
    """With holes, islands, lone voxels and corners that touch."""
    return np.random.default_rng(seed).random(shape) < 0.5


def written(tmp_path, format, structures, scan):
    (entry,) = open_inputs(scan.folder / "dicom")
    case = entry.load()
    regions = {name: Region.of(mask) for name, mask in structures.items()}
    writer = StructureWriter(format, case.geometry, case.image.shape[1:], case.path)
    writer.write(scan.folder / "tool", regions, "test", several=True)
    return next(scan.folder.glob("tool*"))


@pytest.mark.parametrize("direction", [None, OBLIQUE, np.diag([-1.0, 1, -1])])
@pytest.mark.parametrize("format", ["nifti", "seg", "rtstruct", "slicer"])
def test_what_is_written_reads_back(tmp_path, format, direction):
    structures = {
        "Größe": ragged(0),
        "b c": ragged(1) & box((2, 4), (3, 9), (5, 20)),
        "none": box((0, 0), (0, 0), (0, 0)),
    }
    written(tmp_path, format, structures, Scan(tmp_path / "case", direction=direction))
    same(masks_of(load_one(tmp_path)), {"tool": structures})


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_dicom_is_marked_and_refers_to_its_source(tmp_path, format):
    scan = Scan(tmp_path / "case")
    path = written(tmp_path, format, {"GTV": ragged(0)}, scan)
    content, source = pydicom.dcmread(path), scan.headers[0]
    assert (content.PatientID, content.StudyInstanceUID) == ("P0", source.StudyInstanceUID)
    assert content.FrameOfReferenceUID == FRAME and "RESEARCH" in content.SeriesDescription
    assert content.SeriesInstanceUID != source.SeriesInstanceUID
    assert "AUTOMATIC" in str(content) and source.SOPInstanceUID in str(content)
    if format == "seg":
        uids = [header.SOPInstanceUID for header in scan.headers]
        same(hd.seg.segread(path).get_pixels_by_source_instance(uids)[..., 0], ragged(0))


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_dciodvfy_finds_no_error(tmp_path, real_data, format):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dciodvfy, from dicom3tools")
    (entry,) = open_inputs(real_data / "dicom-objects" / "dcmqi-seg" / "24x38x3" / "image")
    case = entry.load()
    regions = {"GTV": Region.of(ragged(0, (3, 38, 24))), "none": Region.of(np.zeros((3, 38, 24)))}
    writer = StructureWriter(format, case.geometry, case.image.shape[1:], case.path)
    writer.write(tmp_path / "tool", regions, "test", several=True)
    said = subprocess.run(
        ["dciodvfy", tmp_path / "tool.dcm"], capture_output=True, text=True
    ).stderr
    assert ("Segmentation" if format == "seg" else "RTStructureSet") in said
    assert [line for line in said.splitlines() if "Error" in line] == []


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_a_name_that_dicom_cannot_hold_is_not_blamed_on_the_scan(tmp_path, format):
    with pytest.raises(DiffosegError, match=r"^DICOM cannot hold the name"):
        written(tmp_path, format, {"n" * 65: ragged(0)}, Scan(tmp_path / "case"))


def test_a_seg_of_run_length_encoded_bits_is_read(tmp_path):
    structures = {
        "GTV": ragged(0) | box((1, 3), (0, 9), (0, 99)),
        "b": box((2, 4), (3, 9), (5, 20)),
    }
    path = written(tmp_path, "seg", structures, Scan(tmp_path / "case"))
    content = pydicom.dcmread(path)
    packed = [np.packbits(frame, bitorder="little") for frame in content.pixel_array]
    as_bytes = {
        "rows": 1,
        "columns": packed[0].size,
        "number_of_frames": 1,
        "samples_per_pixel": 1,
        "bits_allocated": 8,
        "bits_stored": 8,
        "pixel_representation": 0,
        "photometric_interpretation": "MONOCHROME2",
    }
    frames = [get_encoder(RLELossless).encode(each.tobytes(), **as_bytes) for each in packed]
    content.PixelData = encapsulate(frames)
    content.file_meta.TransferSyntaxUID = RLELossless
    content.save_as(path)
    same(masks_of(load_one(tmp_path)), {"tool": structures})
