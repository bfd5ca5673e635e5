"""DICOM as scanners and archives write it."""

import numpy as np
import pydicom
import pytest
from pydicom import Dataset
from pydicom.uid import (
    BasicTextSRStorage,
    ComputedRadiographyImageStorage,
    CTImageStorage,
    EnhancedCTImageStorage,
    RLELossless,
    RTPlanStorage,
    SecondaryCaptureImageStorage,
    generate_uid,
)

from diffoseg import DiffosegError
from diffoseg.data.opening import open_inputs, open_scan
from diffoseg.data.options import DataOptions
from diffoseg.io.dicom import read_dicom
from tests.data.builders import noise

PIXELS = noise((8, 10, 12)).astype(np.uint16)
AXIAL = [1, 0, 0, 0, 1, 0]


def item(**tags):
    content = Dataset()
    for name, value in tags.items():
        setattr(content, name, value)
    return content


def write(path, kind=CTImageStorage, pixels=None, shade="MONOCHROME2", rle=False, **tags):
    tags = {"Modality": "CT", "SeriesInstanceUID": "1.2.3"} | tags
    content = item(SOPClassUID=kind, SOPInstanceUID=generate_uid(), **tags)
    if pixels is not None:
        content.set_pixel_data(pixels, shade, 16)
    if rle:
        content.compress(RLELossless)
    syntax = {} if pixels is not None else {"implicit_vr": True, "little_endian": True}
    content.save_as(path, enforce_file_format=True, **syntax)


def series(folder, positions, numbers=None, **tags):
    usual = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [0.5, 0.5], "SliceThickness": 9}
    usual |= {"SpacingBetweenSlices": 7, "RescaleSlope": 1, "RescaleIntercept": -1024}
    for index, place in enumerate(positions):
        write(
            folder / f"{index}.dcm",
            pixels=PIXELS[index],
            ImagePositionPatient=[f"{x:.4f}" for x in (place if np.ndim(place) else (0, 0, place))],
            InstanceNumber=(numbers or range(1, 9))[index],
            **usual | tags,
        )
    return folder


def read(folder, fill_gaps=False):
    raster = read_dicom(folder, None, fill_gaps)
    return raster.values[0].T, raster.grid.affine


def hounsfield(slices=range(8)):
    return PIXELS[list(slices)].astype(int) - 1024


@pytest.mark.parametrize(("step", "digits"), [(0.625, 2), (1.25, 1), (0.3125, 2)])
def test_rounded_positions_give_the_step_whatever_the_tags_say(tmp_path, step, digits):
    values, affine = read(series(tmp_path, np.round(np.arange(8) * step, digits)))
    assert np.array_equal(values, hounsfield())
    assert affine[2, 2] == pytest.approx(step, abs=0.01)


def test_plans_reports_and_localisers_are_passed_over(tmp_path):
    series(tmp_path, range(8))
    write(tmp_path / "plan.dcm", RTPlanStorage, Modality="RTPLAN", SeriesInstanceUID="1.5")
    write(tmp_path / "report.dcm", BasicTextSRStorage, Modality="SR", SeriesInstanceUID="1.6")
    scout = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": [0, 0, 0]}
    scout |= {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "PixelSpacing": [1, 1]}
    write(tmp_path / "scout.dcm", pixels=PIXELS[0, :5], **scout)
    assert np.array_equal(read(tmp_path)[0], hounsfield())


@pytest.mark.parametrize("name", ["!first.dcm", "last.dcm"])
@pytest.mark.parametrize(
    "stray",
    [
        {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]},
        {"pixels": PIXELS[0, :5]},
        {"kind": SecondaryCaptureImageStorage},
        {"kind": SecondaryCaptureImageStorage, "SeriesInstanceUID": "1.9"},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "ImagePositionPatient": [0, 0, 8]},
        {"ImagePositionPatient": None, "PixelSpacing": [0, 0]},
    ],
)
def test_a_stray_picture_in_the_series_is_passed_over(tmp_path, name, stray):
    usual = {"pixels": PIXELS[5], "PixelSpacing": [0.5, 0.5], "ImageOrientationPatient": AXIAL}
    write(tmp_path / name, **usual | {"ImagePositionPatient": [0, 0, 0]} | stray)
    assert np.array_equal(read(series(tmp_path, range(8)))[0], hounsfield())


def rewrite(folder, **tags):
    """Each tag is a function of the slice's number."""
    for index, file in enumerate(sorted(folder.iterdir())):
        content = pydicom.dcmread(file)
        content.update({name: value(index) for name, value in tags.items()})
        content.save_as(file)
    return folder


def test_a_slice_of_another_size_is_not_lost_without_a_word(tmp_path):
    series(tmp_path, range(8))
    usual = {"PixelSpacing": [0.5, 0.5], "ImageOrientationPatient": AXIAL}
    write(tmp_path / "3.dcm", pixels=PIXELS[3, :5], ImagePositionPatient=[0, 0, 3], **usual)
    with pytest.raises(DiffosegError, match="slices are missing"):
        read(tmp_path)


@pytest.mark.parametrize("rle", [False, True])
@pytest.mark.parametrize("step", [0, -1, None])
def test_spacing_tags_that_cannot_be_right_do_not_matter(tmp_path, step, rle):
    tags = {"SpacingBetweenSlices": step, "SliceThickness": step}
    values, affine = read(series(tmp_path, np.arange(8) * 2, rle=rle, **tags))
    assert np.array_equal(values, hounsfield()) and affine[2, 2] == 2


def test_pixels_of_no_size_are_refused(tmp_path):
    with pytest.raises(DiffosegError, match=r"0\.dcm: has no usable PixelSpacing"):
        read(series(tmp_path, range(8), PixelSpacing=[0, 0]))


def test_directions_that_are_rounded_differently_still_stack(tmp_path):
    def cosines(index):
        return np.round([1, 0, 0, 0, np.cos(0.2), np.sin(0.2)], 3 + index % 2).tolist()

    series(tmp_path, range(8), PixelSpacing=[4, 4])
    assert np.array_equal(read(rewrite(tmp_path, ImageOrientationPatient=cosines))[0], hounsfield())


def test_a_new_series_uid_in_every_file_is_still_one_series(tmp_path):
    rewrite(series(tmp_path, range(8)), SeriesInstanceUID=lambda index: f"1.7.{index}")
    assert np.array_equal(read(tmp_path)[0], hounsfield())


def test_two_phases_are_no_copies_though_all_files_have_one_uid(tmp_path):
    rewrite(series(tmp_path, [0, 1, 2, 3] * 2), SOPInstanceUID=lambda _: "1.7")
    with pytest.raises(DiffosegError, match="same position"):
        read(tmp_path)


@pytest.mark.parametrize("rle", [False, True])
@pytest.mark.parametrize("placed", [False, True])
def test_a_modality_lut_takes_the_place_of_the_rescaling(tmp_path, placed, rle):
    table, entry = (np.arange(100) ** 2).astype("<u2"), item(ModalityLUTType="US")
    entry.add_new("LUTDescriptor", "US", [100, 50, 16])
    entry.add_new("LUTData", "OW", table.tobytes())
    tags = {"rle": rle, "ModalityLUTSequence": [entry]}
    if placed:
        series(tmp_path, range(8), **tags)
    else:
        write(tmp_path / "a.dcm", ComputedRadiographyImageStorage, PIXELS[0], Modality="CR", **tags)
    expected = table[PIXELS.clip(50, 149) - 50]
    assert np.array_equal(read(tmp_path)[0], expected if placed else expected[:1])


@pytest.mark.parametrize("shade", ["MONOCHROME1", "MONOCHROME2"])
def test_a_radiograph_with_a_spacing_of_zero_takes_the_detectors(tmp_path, shade):
    def radiograph(name, **tags):
        tags |= {"Modality": "CR", "ImagerPixelSpacing": [0.2, 0.1]}
        write(tmp_path / name, ComputedRadiographyImageStorage, PIXELS[0], shade, **tags)
        return read(tmp_path / name)

    values, affine = radiograph("zero.dcm", PixelSpacing=[0, 0], SpacingBetweenSlices=0)
    assert np.array_equal(values, radiograph("sound.dcm")[0])
    assert np.diag(affine)[:2] == pytest.approx([0.1, 0.2])


def test_a_list_of_files_is_read_without_the_rest_of_their_folder(tmp_path):
    files = sorted(series(tmp_path, range(8)).iterdir())
    (tmp_path / "damaged.dcm").write_bytes(files[0].read_bytes()[:200])
    assert np.array_equal(read(files[::-1])[0], hounsfield())


@pytest.mark.parametrize("rle", [False, True])
def test_monochrome1_keeps_its_hounsfield_units(tmp_path, rle):
    values, _ = read(series(tmp_path, range(8), shade="MONOCHROME1", rle=rle))
    assert np.array_equal(values, hounsfield())


def write_enhanced(path, **tags):
    order = [3, 0, 7, 1, 6, 2, 5, 4]
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 2 * k])],
            PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-k)],
        )
        for k in order
    ]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.6], SliceThickness=9)],
    )
    groups = {
        "PerFrameFunctionalGroupsSequence": frames,
        "SharedFunctionalGroupsSequence": [shared],
    }
    write(path, EnhancedCTImageStorage, PIXELS[order], **groups, **tags)


@pytest.mark.parametrize("rle", [False, True])
def test_enhanced_frames_are_placed_and_rescaled_one_by_one(tmp_path, rle):
    write_enhanced(tmp_path / "all.dcm", rle=rle)
    values, affine = read(tmp_path)
    assert np.array_equal(values, 2 * PIXELS.astype(int) - np.arange(8)[:, None, None])
    assert np.abs(np.diag(affine)[:3]) == pytest.approx([0.6, 0.5, 2])


def test_two_enhanced_files_without_uids_at_the_same_positions_are_refused(tmp_path):
    for path in tmp_path / "arterial.dcm", tmp_path / "venous.dcm":
        write_enhanced(path)
        content = pydicom.dcmread(path)
        del content.SOPInstanceUID, content.SeriesInstanceUID
        content.save_as(path)
    with pytest.raises(DiffosegError, match=r"venous\.dcm: lies at the same position as arterial"):
        read(tmp_path)


def test_a_jump_within_the_plane_is_refused(tmp_path):
    with pytest.raises(DiffosegError, match="shifted in its plane"):
        read(series(tmp_path, [(10 * (k > 3), 0, k) for k in range(8)]))


def test_gantry_tilt_does_not_inflate_a_voxel(tmp_path):
    cosine, sine = np.cos(np.radians(20)), np.sin(np.radians(20))
    tilted = [1, 0, 0, 0, f"{cosine:.6f}", f"{sine:.6f}"]
    (entry,) = open_inputs(series(tmp_path, np.arange(8) * 2, ImageOrientationPatient=tilted))
    assert np.prod(entry.load().geometry.spacing) == pytest.approx(0.5 * cosine, rel=1e-3)


def test_uneven_steps_put_each_slice_where_it_lies(tmp_path):
    heights = np.array([0, 1, 2, 3, 4, 7, 10, 13])
    values, affine = read(series(tmp_path, heights))
    nearest = np.abs(heights - affine[2, 2] * np.arange(len(values))[:, None]).argmin(1)
    assert len(values) == 14
    assert np.array_equal(values, hounsfield(nearest))


def test_a_lost_slice_is_refused_until_a_setting_decides(tmp_path):
    places = [0, 1, 2, 3, 5, 6, 7, 8]
    with pytest.raises(DiffosegError, match=r"data\.fill_gaps"):
        read(series(tmp_path, places, numbers=places))
    assert len(read(tmp_path, fill_gaps=True)[0]) == 9


@pytest.mark.parametrize("heights", [range(8), [0, 1, 2, 3, 4, 7, 10, 13]])
@pytest.mark.parametrize("cosines", [AXIAL, [-1, 0, 0, 0, 1, 0], [0, 1, 0, 1, 0, 0]])
def test_a_scan_for_points_decodes_only_the_slices_asked_for(tmp_path, heights, cosines):
    series(tmp_path, heights, ImageOrientationPatient=cosines)
    whole = open_inputs(tmp_path)[0].load()
    scan = open_scan(tmp_path, DataOptions()).load()
    assert np.array_equal(scan.block((slice(None),) * 3), whole.image)
    assert np.array_equal(scan.geometry.affine, whole.geometry.affine)

    last = tmp_path / "7.dcm"
    last.write_bytes(last.read_bytes()[:-100])
    scan, box = open_scan(tmp_path, DataOptions()).load(), (slice(1, 4), slice(2, 7), slice(3, 9))
    assert np.array_equal(scan.block(box), whole.block(box))
    with pytest.raises(DiffosegError, match=r"7\.dcm.*truncated"):
        scan.block((slice(None),) * 3)
