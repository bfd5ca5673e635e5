import gzip
import struct
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from diffoseg import DiffosegError
from diffoseg.data.opening import open_inputs
from diffoseg.data.options import DataOptions
from diffoseg.io import read_raster
from tests.data.builders import itk_image, noise, save, save_dicom, save_nifti

VOLUME = (6, 40, 50)


def read_image(path, **options):
    (entry,) = open_inputs(path, DataOptions(**options))
    return entry.load().image


@pytest.mark.parametrize("kept", [0, 0.01, 0.6, 0.98])
@pytest.mark.parametrize(
    "name", ["a.nii.gz", "a.nii", "a.nrrd", "a.mha", "z.mha", "z.nrrd", "a.png", "a.tif", "a.dcm"]
)
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    if name == "a.dcm":
        save_dicom(tmp_path, itk_image(noise((1, 90, 90))))[0].rename(path)
    elif name == "a.png":
        save(path, noise((90, 90)))
    elif name == "a.tif":
        tifffile.imwrite(path, noise((90, 90)))
    else:
        sitk.WriteImage(itk_image(noise(VOLUME)), path, useCompression=name[0] == "z")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(DiffosegError, match=rf"{name}: is truncated"):
        read_raster(path)


def test_a_flipped_bit_in_a_compressed_nifti_is_noticed(tmp_path):
    path = save(tmp_path / "a.nii.gz", noise(VOLUME))
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with pytest.raises(DiffosegError, match="damaged"):
        read_raster(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_nan_is_refused(tmp_path, suffix):
    image = noise(VOLUME).astype(np.float32)
    image[2, 3, 4:6] = np.nan
    with pytest.raises(DiffosegError, match="holds 2 NaN"):
        read_image(save(tmp_path / f"a{suffix}", image))


@pytest.mark.parametrize("name", ["É b.NII.GZ", "É b.Nii.Gz", "É b.NRRD", "É b.MHA"])
def test_upper_case_suffixes_spaces_and_accents(tmp_path, name):
    path = save(tmp_path / f"a{name[3:].lower()}", noise(VOLUME)).rename(tmp_path / name)
    np.testing.assert_array_equal(read_image(path)[0], noise(VOLUME))


def test_nifti_variants_read_as_nibabel_reads_them(tmp_path):
    values = noise((5, 6, 7)).astype(np.float32) / 3 - 20
    scaled = nib.Nifti1Image(values, np.eye(4), dtype=np.int16)
    big_endian = nib.Nifti1Image(values, np.eye(4), nib.Nifti1Header(endianness=">"))
    extended = nib.Nifti1Image(values, np.eye(4))
    extended.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a remark"))
    expected = read_image(save_nifti(tmp_path / "plain.nii", values))
    for image in (scaled, big_endian, extended, nib.Nifti2Image(values, np.eye(4))):
        (tmp_path / "unpacked.nii.gz").write_bytes(image.to_bytes())
        read = read_image(tmp_path / "unpacked.nii.gz")
        np.testing.assert_allclose(read, expected, atol=0.01)
        assert read.dtype.isnative


def test_channels_in_one_file(tmp_path):
    channels = noise((2, *VOLUME))
    vector = sitk.Compose([itk_image(channel) for channel in channels])
    series = sitk.JoinSeries([itk_image(channel) for channel in channels])
    tifffile.imwrite(tmp_path / "c.tif", channels.swapaxes(0, 1), imagej=True)
    paths = [save(tmp_path / name, vector) for name in ("v.nii.gz", "v.nrrd", "v.mha")]
    for path in [*paths, save(tmp_path / "s.nii.gz", series), tmp_path / "c.tif"]:
        np.testing.assert_array_equal(read_image(path), channels)


def test_grey_saved_as_colour_has_one_channel(tmp_path):
    grey = save(tmp_path / "grey.png", np.repeat(noise((8, 9, 1)), 3, axis=2))
    colour = save(tmp_path / "colour.png", noise((8, 9, 4)))
    assert read_image(grey).shape == (1, 8, 9)
    assert read_image(grey, channels=3).shape == (3, 8, 9)
    np.testing.assert_array_equal(read_image(colour), noise((8, 9, 4)).transpose(2, 0, 1)[:3])


def test_oversized_images_are_refused_from_their_headers(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 30000 30000 30000\nencoding: raw\n\n"
    )
    (tmp_path / "a.mha").write_text(
        "ObjectType = Image\nNDims = 3\nDimSize = 30000 30000 30000\n"
        "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    )
    png = bytearray(save(tmp_path / "a.png", noise((4, 4))).read_bytes())
    png[16:24] = struct.pack(">II", 60000, 60000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    for path in tmp_path.iterdir():
        with pytest.raises(DiffosegError, match=r"too large.*limit"):
            read_raster(path)


def test_dicom_without_suffixes_and_with_a_second_copy_of_a_slice(tmp_path):
    files = save_dicom(tmp_path, itk_image(noise(VOLUME)), suffix="")
    (tmp_path / "copy").write_bytes(files[2].read_bytes())
    (tmp_path / "LICENSE").write_text("CC BY")
    np.testing.assert_array_equal(read_image(tmp_path)[0], noise(VOLUME))


def test_a_missing_dicom_slice_is_located(tmp_path):
    files = save_dicom(tmp_path, itk_image(noise(VOLUME)))
    files[2].unlink()
    with pytest.raises(
        DiffosegError, match=f"missing.*5 mm from {files[1].name} to {files[3].name}"
    ):
        read_image(tmp_path)


def test_two_series_in_a_folder_need_a_choice(tmp_path):
    for number in (4, 5):
        save_dicom(tmp_path, itk_image(noise(VOLUME, number)), series=f"1.2.{number}")
    with pytest.raises(DiffosegError, match=r"(?s)2 DICOM series.*data\.series"):
        read_image(tmp_path)
    np.testing.assert_array_equal(read_image(tmp_path, series="5")[0], noise(VOLUME, 5))
