import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageFilter

from diffoseg import DiffosegError
from diffoseg.data.reading.masks import read_mask
from tests.data.builders import blob, itk_image, load_one, noise, problems_of, save

PLANE, VOLUME = (24, 30), (6, 12, 14)
MASK = blob(PLANE)


def palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def coloured(colour, background=None):
    background = background or [0] * len(colour)
    return Image.fromarray(np.where(MASK[..., None], colour, background).astype(np.uint8))


@pytest.fixture
def picture_case(tmp_path):
    save(tmp_path / "image.png", noise(PLANE))
    return tmp_path


@pytest.fixture
def volume_case(tmp_path):
    save(tmp_path / "image.nii.gz", noise(VOLUME))
    return tmp_path


SAVED = {
    "0/255": Image.fromarray(MASK * 255),
    "one bit": Image.fromarray(MASK > 0),
    "16 bits": Image.fromarray(MASK.astype(np.uint16) * 65535),
    "white": coloured([255, 255, 255]),
    "red": coloured([255, 0, 0]),
    "opaque RGBA": coloured([255, 255, 255, 255], [0, 0, 0, 255]),
    "overlay": coloured([0, 255, 0, 128], [255, 255, 255, 0]),
    "alpha only": coloured([0, 0, 0, 255]),
    "grey and alpha": coloured([255, 255], [0, 255]),
    "palette": palette(MASK, [[0, 0, 0], [128, 0, 0]]),
    "palette, white first": palette(1 - MASK, [[255, 255, 255], [0, 0, 0]]),
    "web palette": coloured([255, 255, 255]).convert("P"),
    "grey palette": Image.fromarray(MASK * 255).convert("P"),
}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("kind", SAVED)
def test_every_way_of_saving_a_binary_picture_reads_alike(picture_case, kind, suffix):
    SAVED[kind].save(picture_case / f"a{suffix}")
    np.testing.assert_array_equal(load_one(picture_case).masks["a"], MASK)


def test_palette_positions_and_sparse_labels_are_kept(picture_case):
    labels = MASK * 2 + np.roll(MASK, 12, 1) * (1 - MASK) * 7
    palette(labels, [[30 * n, 9 * n, 0] for n in range(8)]).save(picture_case / "a.png")
    save(picture_case / "b.png", labels)
    Image.fromarray(labels).convert("RGB").quantize(3).save(picture_case / "c.png")
    case = load_one(picture_case)
    for mask in case.masks.values():
        np.testing.assert_array_equal(mask, labels)
    np.testing.assert_array_equal(np.array([0, 2, 7])[case.stack(["a"], [0, 2, 7])[0]], labels)


def test_several_colours_need_a_legend(picture_case):
    pixels = np.array(coloured([255, 0, 0]))
    pixels[-3:] = [0, 0, 255]
    save(picture_case / "a.png", pixels)
    with pytest.raises(DiffosegError, match=r"(?s)#0000ff, #ff0000.*data\.legend"):
        load_one(picture_case)
    mask = load_one(picture_case, legend={"#FF0000": 1, "#0000ff": 5}).masks["a"]
    np.testing.assert_array_equal(mask, MASK + 5 * (pixels[..., 2] > 0))


@pytest.mark.parametrize("kind", ["jpeg", "colour jpeg", "blur", "resized"])
def test_grey_masks_are_refused_until_a_threshold_is_given(picture_case, kind):
    clean = Image.fromarray(MASK * 255)
    if kind.endswith("jpeg"):
        (clean if kind == "jpeg" else coloured([255, 0, 0])).save(
            picture_case / "a.jpg", quality=90, subsampling=0
        )
    elif kind == "blur":
        clean.filter(ImageFilter.GaussianBlur(0.5)).save(picture_case / "a.png")
    else:
        clean.resize((60, 48), Image.BILINEAR).resize((30, 24), Image.BOX).save(
            picture_case / "a.png"
        )
    with pytest.raises(DiffosegError, match=r"(?s)a\.(png|jpg).*blurred.*data\.threshold"):
        load_one(picture_case)
    np.testing.assert_array_equal(load_one(picture_case, threshold=128).masks["a"], MASK)


def test_solid_grey_classes_are_not_a_blur(picture_case):
    labels = np.repeat(np.array([0, 60, 120, 180, 240], np.uint8), 6) * np.ones(PLANE, np.uint8)
    save(picture_case / "a.png", labels)
    np.testing.assert_array_equal(load_one(picture_case).masks["a"], labels)


def test_floats_near_integers_are_labels(volume_case):
    save(volume_case / "a.nii.gz", blob(VOLUME, 3) * np.float32(0.99999) - 1e-6)
    np.testing.assert_array_equal(load_one(volume_case).masks["a"], blob(VOLUME, 3), strict=True)


@pytest.mark.parametrize(
    ("value", "cause"), [(0.4, "probabilities"), (np.nan, "NaN"), (-1, "from -1")]
)
def test_values_that_are_no_labels_are_refused(volume_case, value, cause):
    save(volume_case / "a.nii.gz", np.where(blob(VOLUME), value, 0.0))
    with pytest.raises(DiffosegError, match=rf"a\.nii\.gz.*{cause}"):
        load_one(volume_case)


def test_a_cropped_and_turned_mask_is_put_back(volume_case):
    save(volume_case / "a.mha", sitk.DICOMOrient(itk_image(blob(VOLUME))[1:10, 1:9, 1:5], "SAR"))
    np.testing.assert_array_equal(load_one(volume_case).masks["a"], blob(VOLUME))


def test_a_mask_of_one_slice_lands_on_that_slice(volume_case):
    save(volume_case / "a.nrrd", itk_image(blob(VOLUME))[:, :, 2:3])
    expected = blob(VOLUME) * (np.arange(6) == 2)[:, None, None]
    np.testing.assert_array_equal(load_one(volume_case).masks["a"], expected)


@pytest.mark.parametrize(
    ("mask", "message", "remedy"),
    [
        (itk_image(blob(VOLUME)[:-1]), "is 14 x 12 x 5 but the image is 14 x 12 x 6", "pad"),
        (itk_image(blob(VOLUME), spacing=(1, 1, 1)), r"spacing \(1, 1, 1\)", "index"),
        (itk_image(blob(VOLUME), origin=(-11, 23, 7.5)), r"origin \(-11, 23, 7.5\)", "index"),
        (itk_image(blob(VOLUME), origin=(-11.3, 23, 5)), "origin", "index"),
        (itk_image(blob(VOLUME), direction=np.diag([-1.0, 1, 1])), "directions", "index"),
    ],
)
def test_a_mask_off_the_grid_is_refused_with_its_remedy(volume_case, mask, message, remedy):
    save(volume_case / "a.nii.gz", mask)
    with pytest.raises(DiffosegError, match=rf"(?s){message}.*data\.align={remedy}"):
        load_one(volume_case)
    np.testing.assert_array_equal(load_one(volume_case, align=remedy).masks["a"], blob(VOLUME))


def test_a_sample_with_swapped_axes_is_named_as_such(volume_case, tmp_path_factory):
    save(volume_case / "a.nii.gz", blob(VOLUME))
    sample = save(tmp_path_factory.mktemp("samples") / "sample_00.nii.gz", blob(VOLUME).T.copy())
    with pytest.raises(DiffosegError, match="swapped"):
        read_mask(sample, load_one(volume_case))


def save_segmentation(path, layers, segments):
    """As Slicer does: cropped to the segments, with a component per layer."""
    image = (
        sitk.Compose([itk_image(layer) for layer in layers]) if layers[1:] else itk_image(layers[0])
    )
    image = image[1:, 1:, 1:]
    for index, (name, layer, value) in enumerate(segments):
        for key, text in {
            "ID": f"S{index}",
            "Name": name,
            "Layer": layer,
            "LabelValue": value,
        }.items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    save(path, image)


def test_overlapping_slicer_layers_are_structures_unless_one_is_to_win(volume_case):
    organ, tumour = blob(VOLUME), np.roll(blob(VOLUME), 3, 2)
    save_segmentation(
        volume_case / "a.seg.nrrd", [organ, tumour], [("organ", 0, 1), ("tumour", 1, 1)]
    )
    with pytest.raises(DiffosegError, match=r"(?s)'organ' and 'tumour' overlap.*data\.overlap"):
        load_one(volume_case, legend={"organ": 1, "tumour": 2})
    for name, mask in {"organ": organ, "tumour": tumour}.items():
        np.testing.assert_array_equal(
            load_one(volume_case).structures["a"][name].whole(VOLUME), mask
        )
    last, first = (load_one(volume_case, overlap=way).masks["a"] for way in ("last", "first"))
    np.testing.assert_array_equal(last, np.where(tumour, 2, organ))
    np.testing.assert_array_equal(first, np.where(organ, 1, 2 * tumour))


def test_a_segment_that_another_erases_is_named(volume_case):
    save_segmentation(
        volume_case / "a.seg.nrrd", [blob(VOLUME)] * 2, [("PTV", 0, 1), ("GTV", 1, 1)]
    )
    (warning,) = load_one(volume_case, overlap="first").warnings
    assert "erases 'GTV'" in str(warning)


def test_segments_numbered_differently_by_raters_are_matched_by_name(volume_case):
    labels = blob(VOLUME)
    labels[-1, 1:, 1:] = 2
    swapped = np.array([0, 2, 1], np.uint8)[labels]
    save_segmentation(volume_case / "a.seg.nrrd", [labels], [("Organ", 0, 1), ("tumour", 0, 2)])
    save_segmentation(volume_case / "b.seg.nrrd", [swapped], [("tumour", 0, 1), ("organ", 0, 2)])
    for mask in load_one(volume_case).masks.values():
        np.testing.assert_array_equal(mask, labels)
    # Nothing says which of the two a numbered mask follows.
    save(volume_case / "c.nii.gz", labels)
    assert ["data.legend" in problem for problem in problems_of(volume_case)] == [True, True]
    for mask in load_one(volume_case, legend={"organ": 1, "tumour": 2}).masks.values():
        np.testing.assert_array_equal(mask, labels)


def test_slicers_empty_segmentation_is_an_empty_mask(volume_case):
    image = sitk.Image(1, 1, 1, sitk.sitkUInt8)
    image.SetMetaData("Segmentation_MasterRepresentation", "Binary labelmap")
    save(volume_case / "a.seg.nrrd", image)
    case = load_one(volume_case)
    assert np.array_equal(case.masks["a"], np.zeros(case.image.shape[1:]))


def test_a_label_that_fills_the_border_is_refused_until_a_setting_decides(volume_case):
    save(volume_case / "a.nii.gz", 1 - blob(VOLUME))
    assert "data.background=1" in problems_of(volume_case)[0]
    np.testing.assert_array_equal(load_one(volume_case, background=1).masks["a"], blob(VOLUME))


def test_an_analyze_mask_is_refused_until_a_setting_decides(volume_case):
    nib.save(nib.AnalyzeImage(blob(VOLUME).T, np.eye(4)), volume_case / "a.hdr")
    assert "data.align=index" in problems_of(volume_case)[0]
    np.testing.assert_array_equal(load_one(volume_case, align="index").masks["a"], blob(VOLUME))


def test_a_mask_that_only_straddles_the_image_is_refused_until_a_setting_decides(volume_case):
    image = sitk.ReadImage(volume_case / "image.nii.gz")
    mask = sitk.Image([4, 4, 2], sitk.sitkUInt8) + 1
    mask.SetSpacing(image.GetSpacing())
    mask.SetDirection(image.GetDirection())
    mask.SetOrigin(image.TransformIndexToPhysicalPoint((-2, 0, 0)))
    save(volume_case / "a.nii.gz", mask)
    assert "data.align=pad" in problems_of(volume_case)[0]
    assert load_one(volume_case, align="pad").masks["a"].sum() == 2 * 4 * 2
