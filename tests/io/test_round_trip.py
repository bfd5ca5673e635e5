import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

import diffoseg
from diffoseg.data.opening import open_inputs
from diffoseg.data.phantoms import make_phantom
from diffoseg.data.reading.masks import read_mask
from diffoseg.io.writing import write_map, write_mask
from tests.data.builders import blob, itk_image, load_one, noise, save, save_dicom, save_nifti

SUFFIXES = [".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd"]
LESION = make_phantom(1, shape=(6, 9, 12)).masks["halo"]
orientations = st.builds(
    lambda order, sides: "".join(
        ("LR", "PA", "SI")[axis][side] for axis, side in zip(order, sides, strict=True)
    ),
    st.permutations(range(3)),
    st.tuples(*[st.integers(0, 1)] * 3),
)
tilts = st.tuples(*[st.integers(-20, 20)] * 3).map(
    lambda angles: Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
)
spacings = st.tuples(*[st.integers(3, 50).map(lambda tenths: tenths / 10)] * 3)
origins = st.tuples(*[st.integers(-3000, 3000).map(lambda tenths: tenths / 10)] * 3)


def read_input(path):
    (entry,) = open_inputs(path)
    return entry.load()


def assert_same_grid(written, original):
    assert written.GetSize() == original.GetSize()
    np.testing.assert_allclose(written.GetSpacing(), original.GetSpacing(), rtol=1e-4)
    np.testing.assert_allclose(written.GetOrigin(), original.GetOrigin(), atol=1e-3)
    np.testing.assert_allclose(written.GetDirection(), original.GetDirection(), atol=1e-4)


@pytest.mark.parametrize("suffix", [*SUFFIXES, "dicom"])
@given(orientations, orientations, tilts, spacings, origins)
def test_a_volume_in_any_orientation_reads_alike_and_is_written_back_in_place(
    tmp_path_factory, suffix, stored, mask_stored, tilt, spacing, origin
):
    folder = tmp_path_factory.mktemp("case")
    plain = itk_image(noise(LESION.shape) + 1000 * LESION.astype("i2"), spacing, origin, tilt)
    image = sitk.DICOMOrient(plain, stored)
    if suffix == "dicom":
        if np.linalg.det(np.reshape(image.GetDirection(), (3, 3))) < 0:
            image = image[:, :, ::-1]  # A series has no order but that along its normal.
        save_dicom(folder / "dicom", image)
    else:
        save(folder / f"image{suffix}", image)
    save(folder / "rater.nrrd", sitk.DICOMOrient(plain >= 1000, mask_stored))

    case = load_one(folder)

    reference = read_input(save(tmp_path_factory.mktemp("plain") / "plain.mha", plain))
    np.testing.assert_array_equal(case.image, reference.image)
    np.testing.assert_allclose(case.geometry.affine, reference.geometry.affine, atol=2e-3)
    np.testing.assert_array_equal(case.masks["rater"], case.image[0] >= 1000)
    path = write_mask(folder / "prediction", 7 * (case.image[0] >= 1000), case.geometry)
    written = sitk.ReadImage(path)
    assert_same_grid(written, image)
    expected = 7 * (sitk.GetArrayFromImage(image) >= 1000)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), expected)
    np.testing.assert_array_equal(read_mask(path, case), 7 * case.masks["rater"])


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(st.integers(0, 359), st.booleans(), spacings, origins)
def test_a_turned_slice_is_written_back_in_place(
    tmp_path_factory, suffix, angle, mirrored, spacing, origin
):
    folder = tmp_path_factory.mktemp("slice")
    turn = Rotation.from_euler("z", angle, degrees=True).as_matrix()[:2, :2]
    image = itk_image(blob((9, 12)), spacing[:2], origin[:2], turn * [1, -1 if mirrored else 1])
    case = read_input(save(folder / f"slice{suffix}", image))

    written = sitk.ReadImage(write_mask(folder / "mask", case.image[0], case.geometry))

    assert_same_grid(written, image)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), blob((9, 12)))


def test_a_prediction_lands_on_an_asymmetric_phantom_stored_turned(trained, tmp_path):
    phantom = make_phantom(7, seed=1, shape=(32, 32))
    tilt = Rotation.from_euler("xyz", (10, -8, 15), degrees=True).as_matrix()
    # Padding on one side moves the lesion well away from its mirror images.
    image, lesion = (
        sitk.DICOMOrient(itk_image(plane[None], (1, 1, 1), direction=tilt), "ARI")
        for plane in (
            np.pad(phantom.image[0], ((0, 16), (0, 24)), constant_values=0.22),
            np.pad(phantom.masks["generous"], ((0, 16), (0, 24))),
        )
    )

    (folder,) = diffoseg.predict(trained, save(tmp_path / "in.nrrd", image), out=tmp_path / "out")

    written = sitk.ReadImage(folder / "consensus.nii.gz")
    assert_same_grid(written, image)
    predicted, expected = (sitk.GetArrayFromImage(mask) > 0 for mask in (written, lesion))
    assert 2 * np.sum(predicted & expected) / (predicted.sum() + expected.sum()) > 0.6


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
def test_a_picture_gives_png_masks_and_tiff_maps(tmp_path, suffix):
    Image.fromarray(noise((9, 12))).save(tmp_path / f"in{suffix}")
    case = read_input(tmp_path / f"in{suffix}")
    maps = np.stack([case.image[0] / 256] * 3)

    mask_path = write_mask(tmp_path / "rater_a.b", blob((9, 12)).astype(int) * 300, case.geometry)
    map_path = write_map(tmp_path / "probability", maps, case.geometry)

    np.testing.assert_array_equal(case.image[0], noise((9, 12)))
    assert (mask_path.name, map_path.name) == ("rater_a.b.png", "probability.tif")
    np.testing.assert_array_equal(Image.open(mask_path), blob((9, 12)).astype(int) * 300)
    np.testing.assert_array_equal(tifffile.imread(map_path), maps.astype("f4"), strict=True)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_stack_is_a_volume(tmp_path, compression):
    first, *rest = (Image.fromarray(plane) for plane in noise((5, 9, 12)))
    first.save(tmp_path / "in.tif", save_all=True, append_images=rest, compression=compression)
    case = read_input(tmp_path / "in.tif")

    path = write_mask(tmp_path / "mask", blob((5, 9, 12)), case.geometry)

    np.testing.assert_array_equal(case.image[0], noise((5, 9, 12)))
    np.testing.assert_array_equal(tifffile.imread(path), blob((5, 9, 12)))


def test_maps_keep_a_sheared_affine_and_put_classes_last(tmp_path):
    affine = np.array([[0, -2, 0.3, 4], [1, 0, 0, -7], [0, 0, 2, 9], [0, 0, 0, 1.0]])
    stored = noise((5, 6, 7))
    case = read_input(save_nifti(tmp_path / "in.nii", stored, affine))

    path = write_map(tmp_path / "map", case.image * np.reshape([1, 2], (2, 1, 1, 1)), case.geometry)

    written = nib.load(path)
    np.testing.assert_array_equal(written.affine, nib.load(tmp_path / "in.nii").affine)
    np.testing.assert_array_equal(written.get_fdata(), stored[..., None] * [1, 2])
    assert written.get_data_dtype() == np.float32


@pytest.mark.parametrize(
    ("spacing", "shape"),
    [((1, 1.1, 1), (4, 5, 6)), ((1, 4, 1), (5, 4, 6)), ((4, 1, 1), (6, 4, 5))],
)
def test_the_slice_axis_is_the_clearly_coarsest_or_else_head_to_foot(tmp_path, spacing, shape):
    case = read_input(save(tmp_path / "in.mha", itk_image(noise((4, 5, 6)), spacing)))
    assert case.image.shape[1:] == shape
    assert case.geometry.spacing[0] == (4 if 4 in spacing else 1)


@pytest.mark.parametrize("shape", [(1, 5, 6), (5, 1, 6), (5, 6, 1)])
def test_a_volume_of_one_slice_is_a_plane(tmp_path, shape):
    image = itk_image(noise(shape))
    case = read_input(save(tmp_path / "in.nii.gz", image))
    written = sitk.ReadImage(write_mask(tmp_path / "out", case.image[0], case.geometry))
    assert case.image.shape == (1, 5, 6)
    assert_same_grid(written, image)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), noise(shape))


def test_a_physical_point_finds_its_voxel(tmp_path):
    image = sitk.DICOMOrient(itk_image(np.arange(120, dtype="i2").reshape(4, 5, 6)), "AIR")
    case = read_input(save(tmp_path / "in.nii.gz", image))
    index = case.geometry.index_at(image.TransformIndexToPhysicalPoint((1, 2, 4)))
    assert case.image[0][tuple(np.rint(index).astype(int))] == image[1, 2, 4]
