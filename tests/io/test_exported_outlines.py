"""Contours and segmentations as other programs write them."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from scipy import ndimage
from skimage.measure import grid_points_in_poly

from diffoseg import DiffosegError
from diffoseg.data.reading.masks import interpolated_labels, read_mask
from diffoseg.io import rtstruct, seg, slicer
from diffoseg.io.alignment import align
from diffoseg.io.contours import fill
from diffoseg.io.geometry import Geometry, Grid
from diffoseg.io.interpolation import interpolated
from diffoseg.io.regions import Region
from diffoseg.io.writing import write_mask
from tests.data.builders import blob, load_one, noise, save, save_nifti
from tests.data.structure_builders import OBLIQUE, SHAPE, Scan, box
from tests.io.test_machine_marks import READERS, case_of, save_slicers, write

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

same = np.testing.assert_equal
PTV, GTV = ((1, 5), (2, 14), (3, 16)), ((2, 4), (5, 9), (6, 11))
SQUARE = [(3, 4), (3, 9), (8, 9), (8, 4)]


def read(path, scan, warnings=None):
    geometry, warnings = case_of(scan).geometry, [] if warnings is None else warnings
    if path.name.endswith(".nrrd"):
        found = slicer.read(path, ["GTV"], geometry, SHAPE, "space", warnings)
    else:
        reader = seg if pydicom.dcmread(path).Modality == "SEG" else rtstruct
        found = reader.read(path, ["GTV", "Couch"], geometry, warnings)
    return dict(found)["GTV"].whole(SHAPE)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return Scan(tmp_path_factory.mktemp("scan"))


def drawn(scan, contours, warnings=None, **others):
    return read(scan.rtstruct("a.dcm", {"GTV": contours, **others}), scan, warnings)


@given(st.integers(0, 2**32 - 1))
def test_a_contour_through_centres_has_the_pixels_on_it(seed):
    random = np.random.default_rng(seed)
    corners = random.integers(-2, 14, (3, 2))
    rounded = corners + random.uniform(-0.05, 0.05, (3, 2))
    same(fill([rounded], np.array([11, 12])), grid_points_in_poly((11, 12), corners))


@pytest.mark.parametrize("direction", [None, OBLIQUE])
def test_a_mask_traced_through_its_edge_pixels_comes_back(tmp_path, direction):
    scan, expected = Scan(tmp_path, direction=direction), box((2, 3), (3, 9), (4, 10))
    hole = [(4, 6), (5, 7), (6, 6), (5, 5)]
    wall = np.add(hole, 9)
    contours = [SQUARE, hole, wall, wall[::-1], [(0, 23)], [(19, 0), (17, 2)]]
    expected[2, 5, 6] = False
    expected[2, *wall.T] = expected[2, [0, 19, 18, 17], [23, 0, 1, 2]] = True
    warnings = []
    same(drawn(scan, [scan.contour(2, each) for each in contours], warnings), expected)
    assert not warnings


@pytest.mark.parametrize("margin", [0, 0.5])
def test_a_contour_that_is_stored_twice_counts_once(scan, margin):
    outer = np.add(SQUARE, margin * np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]))
    again = np.roll(outer[::-1], 1, axis=0)[[0, 1, 2, 3, 0]] + 0.004
    hole = scan.box((2, 3), (5, 7), (6, 8))
    contours = [scan.contour(2, outer), scan.contour(2, again), *hole, *hole, *hole]
    same(drawn(scan, contours), box((2, 3), (3, 9), (4, 10)) ^ box((2, 3), (5, 7), (6, 8)))


def test_interpolated_contours_are_closed(scan):
    contours = scan.box(*PTV)
    contours[0].ContourGeometricType = contours[2].ContourGeometricType = "INTERPOLATED_PLANAR"
    same(drawn(scan, contours), box(*PTV))


def test_a_structure_smaller_than_a_voxel_is_not_empty(scan):
    speck = scan.contour(2, [(4.1, 5.1), (4.1, 5.4), (4.4, 5.3)])
    same(drawn(scan, [speck]), box((2, 3), (4, 5), (5, 6)))


def test_contours_past_the_scan_are_cut_and_a_set_outside_it_is_refused(scan):
    warnings, beyond = [], scan.box((7, 9), *GTV[1:])
    long = scan.box((-3, 10), (15, 30), (-5, 4))
    same(drawn(scan, long, warnings, Couch=beyond), box((0, 6), (15, 20), (0, 4)))
    assert ["reaches past" in str(each) for each in warnings] == [True, True]
    for outside in (beyond, scan.box((1, 3), (30, 40), (3, 9))):
        with pytest.raises(DiffosegError, match=r"a\.dcm: lies outside the image.*'GTV'"):
            drawn(scan, outside)


@pytest.mark.parametrize("step", [0.5, 0.4, 0.2, 0.125])
def test_of_finer_planes_each_slice_takes_the_closest(scan, step):
    heights = np.arange(0.8, 4.2, step) - 0.013
    sides = {at: 2 + n % 9 for n, at in enumerate(heights)}
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
    contours = [scan.contour(at, corners * side + 0.5) for at, side in sides.items()]
    areas = [sides[heights[np.abs(heights - at).argmin()]] ** 2 for at in (1, 2, 3, 4)]
    same(drawn(scan, contours).sum((1, 2)), [0, *areas, 0])


@pytest.mark.parametrize("heights", [(0.5, 1.5, 2.5), (0, 1.5, 3, 4.5)])
def test_planes_between_the_slices_are_refused(scan, heights):
    with pytest.raises(DiffosegError, match="belongs to no slice"):
        drawn(scan, [scan.contour(at, SQUARE) for at in heights])


@pytest.mark.parametrize("format", ["seg", "slicer"])
def test_a_segmentation_of_a_larger_scan_is_cut(tmp_path, format):
    whole, mask, warnings = Scan(tmp_path / "whole"), box((0, 6), (2, 20), (3, 16)), []
    path = write(whole, format, {"GTV": mask})
    for header, file in zip(whole.headers, whole.files, strict=True):
        header.ImagePositionPatient = np.add(header.ImagePositionPatient, [2.8, -1.6, 5]).tolist()
        header.save_as(file)
    same(read(path, whole, warnings), box((0, 4), (4, 20), (0, 12)))
    assert ["reaches past" in str(each) for each in warnings] == [True]


def test_a_mask_that_passes_the_image_is_cut_and_one_outside_it_is_refused(tmp_path):
    def place(values, corner, warnings):
        grid = Grid(values.shape, nib.affines.from_matvec(np.eye(3), corner))
        target = Grid((4, 5, 6), np.eye(4))
        return align(values[None], grid, target, tmp_path, mode="space", warnings=warnings)[0]

    mask, warnings = noise((4, 5, 6)), []
    same(place(np.pad(mask, 2), [-2, -2, -2], warnings), mask)
    assert not warnings
    same(place(np.pad(mask, 2, constant_values=1), [-2, -2, -2], warnings), mask)
    assert len(warnings) == 1
    with pytest.raises(DiffosegError, match="outside the image"):
        place(mask[1:], [0, 0, 6], [])


def test_rounded_directions_fit_and_a_shift_or_a_turn_does_not(tmp_path):
    def place(axes, corner=(0, 0, 0)):
        target = Grid((512, 512, 2), nib.affines.from_matvec(OBLIQUE))
        grid = Grid(target.shape, nib.affines.from_matvec(axes, corner))
        return align(values, grid, target, tmp_path, mode="space")

    values = noise((1, 512, 512, 2))
    same(place(OBLIQUE.round(3)), values)
    for axes, corner in ((OBLIQUE, 0.3 * OBLIQUE[:, 0]), (OBLIQUE.round(2), (0, 0, 0))):
        with pytest.raises(DiffosegError, match="not on the image's grid"):
            place(axes, corner)


def test_a_square_picture_pairs_with_a_nifti_only_where_its_axes_are_known(tmp_path):
    mask = blob((12, 12)) * (np.arange(12) > 3).astype(np.uint8)
    save(tmp_path / "case" / "image.png", noise((12, 12)))
    sitk.WriteImage(sitk.GetImageFromArray(mask), tmp_path / "case" / "ana.nii.gz")
    same(load_one(tmp_path).masks["ana"], mask)
    save_nifti(tmp_path / "case" / "ana.nii.gz", mask.T)
    with pytest.raises(DiffosegError, match=r"ana\.nii\.gz: pairs a square picture"):
        load_one(tmp_path)
    same(load_one(tmp_path, align="index").masks["ana"], mask)


def filled(mask):
    region = interpolated(Region.of(mask), Geometry((2.0, 1.0, 1.0)), "it", None, [])
    return region.whole(mask.shape)


def only(mask, slices):
    return mask * np.isin(np.arange(len(mask)), slices)[:, None, None]


def cone(radii):
    return np.hypot(*np.ogrid[-20:21, -20:21]) <= np.array(radii)[:, None, None]


@pytest.mark.parametrize("slices", [range(0, 13, 2), range(0, 13, 3), [0, 1, 3, 6, 8, 9, 11, 12]])
@pytest.mark.parametrize("hollow", [False, True])
def test_skipped_slices_of_a_cone_come_back(slices, hollow):
    whole = cone(np.arange(6, 19)) & ~(cone(np.arange(3, 16)) & hollow)
    found = filled(only(whole, slices))
    same(only(found, slices), only(whole, slices))
    assert (found & whole).sum((1, 2)) / (found | whole).sum((1, 2)) == pytest.approx(1, abs=0.2)
    assert found.sum() == pytest.approx(whole.sum(), rel=0.03)


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([0, 1, 2, 4, 5, 6], None),
        ([0, 1, 3, 4, 6, 7], None),
        ([0, 1, 2, 4], None),
        ([3, 5], None),
        ([0, 10, 20], None),
        ([0, 2, 4, 8, 10, 12], [0, 1, 2, 3, 4, 8, 9, 10, 11, 12]),
    ],
)
def test_lesions_above_each_other_stay_apart(slices, expected):
    column = cone([5] * 21)
    same(filled(only(column, slices)), only(column, expected or slices))


def test_a_thin_slanting_nerve_is_followed():
    nerve = np.any([box((k, k + 1), (2 * k, 2 * k + 3), (4, 8)) for k in range(5)], axis=0)
    same(filled(only(nerve, [0, 2, 4])), nerve)


def test_two_balls_on_every_other_slice_are_filled_and_not_joined():
    balls = cone([4, 7, 8, 7, 4, -1, -1, 4, 7, 8, 7, 4])
    same(filled(only(balls, [0, 2, 4, 7, 9, 11])).any((1, 2)), balls.any((1, 2)))


def test_lesions_side_by_side_are_each_taken_alone():
    left, right = box((0, 5), (1, 8), (1, 8)), box((0, 5), (10, 18), (12, 20))
    same(filled(only(left, [0, 2, 4]) | right), left | right)
    apart = only(left, [0, 4]) | only(right, [2])
    same(filled(apart), apart)


def test_nested_labels_are_filled_without_a_seam(tmp_path):
    whole = cone(np.arange(8, 17)).astype(np.uint8) + cone(np.arange(3, 12))
    sparse, warnings = only(whole, range(0, 9, 2)), []
    found = interpolated_labels(sparse, Geometry((2.0, 1.0, 1.0)), {}, tmp_path / "a", warnings)
    assert np.mean(found[whole > 0] == whole[whole > 0]) > 0.95 and len(warnings) == 2
    same(ndimage.binary_fill_holes(found[3]), found[3] > 0)


def test_a_persons_skipped_slices_are_filled_in_every_format_and_diffosegs_are_not(tmp_path, scan):
    whole = box((1, 6), *PTV[1:])
    sparse, warnings = only(whole, [1, 3, 5]), []
    for path in (
        scan.rtstruct("a.dcm", {"GTV": scan.box((1, 6), *PTV[1:])[::2]}),
        scan.seg("b.dcm", [("GTV", sparse)]),
        save_slicers(tmp_path / "c.seg.nrrd", sparse),
    ):
        same(read(path, scan, warnings), whole)
    assert ["interpolation" in str(each) for each in warnings] == [True] * 3
    for format in READERS:
        same(read(path := write(scan, format, {"GTV": sparse}), scan), sparse)
        path.unlink()


@pytest.mark.parametrize("name", ["ana.nii.gz", "ana.seg.nrrd", "ana/GTV.nrrd"])
def test_a_mask_file_with_skipped_slices_is_filled_and_a_prediction_is_not(tmp_path, name):
    whole = box((1, 6), *PTV[1:])
    sparse = only(whole, [1, 3, 5]).astype(np.uint8)
    save(tmp_path / "data/case/image.nii.gz", noise(SHAPE))
    (save_slicers if ".seg." in name else save)(tmp_path / "data/case" / name, sparse)
    case = load_one(tmp_path / "data")
    same(case.masks["ana"], whole)
    assert "interpolation" in str(case.warnings[0])
    predicted = write_mask(tmp_path / "sample", sparse, case.geometry, model_made=True)
    same(read_mask(predicted, case), sparse)


def test_skipped_slices_of_an_uneven_series_are_filled(tmp_path):
    scan, heights = Scan(tmp_path), (0, 1, 2, 5, 8, 11)
    for header, file, z in zip(scan.headers, scan.files, heights, strict=True):
        header.ImagePositionPatient[2] = 5 + z
        header.save_as(file)
    path = scan.rtstruct("a.dcm", {"GTV": [scan.contour(z / 2.5, SQUARE) for z in heights[1::2]]})
    region = dict(rtstruct.read(path, ["GTV"], case_of(scan).geometry, []))["GTV"]
    assert region.box[0] == slice(1, 12) and region.inside.all()


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_a_scan_that_an_anonymiser_spoilt_can_be_written_on(tmp_path, format):
    scan = Scan(tmp_path)
    blanked = {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "ANON"}
    blanked |= {"StudyTime": "12:00:00", "PatientWeight": "ANON", "PatientAge": "90+"}
    spoilt = blanked | {"SliceThickness": "0", "SpacingBetweenSlices": "0"}
    for index, (header, file) in enumerate(zip(scan.headers, scan.files, strict=True)):
        for name, text in (spoilt | {"FrameOfReferenceUID": f"1.2.3.{index + 10}"}).items():
            value = text.encode() + b" " * (len(text) % 2)
            header[name] = RawDataElement(Tag(name), None, len(value), value, 0, True, True)
        header.save_as(file)
    path = write(scan, format, {"GTV": box(*GTV)})
    same(read(path, scan), box(*GTV))
    content = pydicom.dcmread(path)
    assert content.PatientID == "P0" and not any(content.get(name) for name in blanked)
    if format == "seg":
        measures = content.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        assert measures.SliceThickness == measures.SpacingBetweenSlices == 2.5
