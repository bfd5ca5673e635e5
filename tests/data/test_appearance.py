"""A mask means what its author saw, and no file is dropped in silence."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.validation.survey import Survey
from tests.data.builders import blob, itk_image, load_one, noise, save, save_case, save_cases

PLANE = (24, 30)
MASK = blob(PLANE)


@pytest.fixture
def case(tmp_path):
    save(tmp_path / "image.png", noise(PLANE))
    return tmp_path


def as_picture(case, rater="bob", **options):
    return load_one(case, **options).masks[rater]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".gif", ".bmp"])
def test_imagejs_inverting_palette_keeps_the_lesion(case, suffix):
    picture = Image.fromarray(MASK * 255)
    picture.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    picture.save(case / f"bob{suffix}")
    assert np.array_equal(as_picture(case), MASK)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits", "tiff_adobe_deflate"])
@pytest.mark.parametrize("mode", ["L", "1"])
@pytest.mark.parametrize("black_lesion", [True, False])
def test_white_is_zero_tiff_keeps_the_lesion(case, compression, mode, black_lesion):
    shown = Image.fromarray((MASK ^ black_lesion) * np.uint8(255)).convert(mode)
    shown.save(case / "bob.tif", compression=compression, tiffinfo={262: 0})
    with tifffile.TiffFile(case / "bob.tif") as file:
        assert file.pages[0].photometric == 0
    assert np.array_equal(as_picture(case), MASK)


def test_a_white_background_is_refused_until_a_setting_decides(case):
    refuge = np.full(PLANE, 255, np.uint8)
    refuge[4:16, 4:16], refuge[8:12, 8:12] = 128, 0
    save(case / "bob.png", refuge)
    with pytest.raises(DiffosegError, match=r"data\.background=255"):
        load_one(case)
    for setting in (255, "border"):
        mask = as_picture(case, background=setting)
        assert np.array_equal(mask == 0, refuge == 255)
        assert len(np.unique(mask)) == 3


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_photo_is_turned_as_viewers_turn_it(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(MASK * 200).save(tmp_path / "shown.png", exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "shown.png")))
    save(tmp_path / "c/bob.png", (shown > 0).astype(np.uint8))
    Image.fromarray(MASK * 200).save(tmp_path / f"c/image{suffix}", exif=exif)
    read = load_one(tmp_path / "c")
    assert np.array_equal(read.image[0] > 0, read.masks["bob"] > 0)
    assert "data.exif" in str(read.warnings[0])


def test_a_mask_drawn_on_the_stored_photo_needs_no_turning(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    Image.fromarray(MASK * 200).save(tmp_path / "image.png", exif=exif)
    save(tmp_path / "bob.png", MASK)
    read = load_one(tmp_path, exif=False)
    assert np.array_equal(read.image[0] > 0, read.masks["bob"] > 0)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_a_mask_that_itk_saved_on_the_very_image_fits_it(tmp_path, suffix):
    values, affine = blob((14, 12, 6)), np.diag([0.7, 0.8, 2.5, 1])
    image = nib.Nifti1Image(values * 200, affine)
    shifted = affine.copy()
    shifted[:3, 3] = 40
    image.set_qform(shifted, 1)
    image.set_sform(affine, 2)
    nib.save(image, tmp_path / "image.nii.gz")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "image.nii.gz") > 0, tmp_path / f"bob{suffix}")
    read = load_one(tmp_path)
    assert np.array_equal(read.image[0] > 0, read.masks["bob"] > 0)


@pytest.mark.parametrize("suffix", [".hdr", ".img.gz"])
def test_header_and_image_pairs_are_one_mask(tmp_path, suffix):
    save_case(tmp_path, (6, 12, 14), raters=["alice"])
    sitk.WriteImage(itk_image(blob((6, 12, 14))), tmp_path / f"bob{suffix}")
    masks = load_one(tmp_path).masks
    assert list(masks) == ["alice", "bob"]
    assert np.array_equal(masks["alice"], masks["bob"])


@pytest.mark.parametrize("name", ["case01/cy.webp", "case01/cy.npy", "case00/RoiSet.zip"])
def test_check_names_each_mask_that_no_case_reads(tmp_path, name):
    save_cases(tmp_path, 2)
    (tmp_path / "case00/notes.txt").write_text("no mask")
    (tmp_path / name).write_bytes(b"unread")
    assert list(Survey(open_data(tmp_path)).unused) == [tmp_path / name]
    assert name.partition("/")[2] in str(diffoseg.check(tmp_path))


@pytest.mark.parametrize("command", ["prepare", "train", "raters"])
def test_other_commands_refuse_what_check_refuses_across_cases(tmp_path, command):
    data = save_cases(tmp_path / "data", 2)
    save_case(data / "copy", seed=0)
    with pytest.raises(DiffosegError, match="duplicate"):
        getattr(diffoseg, command)(data, out=tmp_path / "out")
