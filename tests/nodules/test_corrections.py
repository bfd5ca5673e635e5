"""Clicks, bands and the review of the lesion at a point, with the shipped model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.record import Calibration
from diffoseg.nodules.calibrating import VolumeErrors, fitted_ranges
from diffoseg.nodules.measuring import Volume
from tests.nodules.test_points import AT, CLEAR, NODULE, changed, read, synthetic_ct

IMAGE, TRUTH = synthetic_ct()


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("ct") / "scan.nii.gz"
    sitk.WriteImage(IMAGE, path)
    return path


def voxel(point):
    return IMAGE.TransformPhysicalPointToIndex(np.array(point, float).tolist())[::-1]


def test_every_mask_obeys_the_points_and_states_no_level(lidc, scan, tmp_path):
    inside, outside = np.add(NODULE, [[9.5, 0, 0], [0, 0, 10]]), np.add(NODULE, [-5.5, 0, 0])
    options = {"inside": inside, "outside": outside, "rater": "rank1", "num_samples": 4}
    (case,) = diffoseg.predict(lidc, scan, tmp_path, at=AT, **options)
    names = ("sample_*", "consensus.*", "outline.*", "rater_*")
    for mask in (read(file) > 0 for name in names for file in case.glob(name)):
        assert [mask[voxel(point)] for point in (*inside, outside)] == [True, True, False]
        assert mask[voxel(np.add(NODULE, [8.5, 0, 0]))]
    lesion = json.loads((case / "summary.json").read_text())["lesion"]
    assert (lesion["calibrated"], lesion["level"]) == (False, None)


@pytest.mark.parametrize(("offset", "is_apart"), [(7, False), (22, True)])
def test_a_point_inside_that_makes_an_island_is_pointed_out(lidc, scan, tmp_path, offset, is_apart):
    inside = np.add(NODULE, [offset, 0, 0])
    (case,) = diffoseg.predict(lidc, scan, tmp_path, at=AT, inside=inside, num_samples=1)
    assert ndimage.label(read(case / "outline.nii.gz"))[1] == 1 + is_apart
    assert ("lies apart" in (case / "summary.json").read_text()) == is_apart


def test_a_point_inside_is_outlined_where_the_model_finds_nothing(lidc, scan, tmp_path):
    (case,) = diffoseg.predict(lidc, scan, tmp_path, at=CLEAR, inside=CLEAR, num_samples=2)
    assert read(case / "outline.nii.gz")[voxel(CLEAR.split(","))]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": AT, "inside": "900,0,0"}, "lies outside the scan"),
        ({"at": AT, "inside": AT, "outside": AT}, "both inside and outside"),
        ({"at": AT, "inside": "18,31,-120"}, "too far"),
        ({"at": AT, "inside": AT, "coverage": 0.9}, "not calibrated for outlines that clicks"),
        ({"inside": AT}, "Give --at once"),
    ],
)
def test_points_that_cannot_be_obeyed_write_nothing(lidc, scan, tmp_path, options, cause):
    with pytest.raises(DiffosegError, match=cause):
        diffoseg.predict(lidc, scan, tmp_path / "out", **options)
    assert not list(tmp_path.rglob("*.nii.gz"))


def test_the_band_at_a_point_holds_the_nodule(lidc, scan, tmp_path):
    (case,) = diffoseg.predict(lidc, scan, tmp_path, at=AT, coverage=0.9, num_samples=1)
    inner, outer = (read(case / f"{edge}.nii.gz") > 0 for edge in ("inner", "outer"))
    assert outer[TRUTH].mean() >= 0.95 and TRUTH[inner].mean() >= 0.95
    assert outer.sum() < 3 * TRUTH.sum()


def test_each_structure_of_a_whole_scan_is_reviewed_where_it_lies(lidc, tmp_path, caplog):
    far = np.zeros_like(TRUTH)
    far[tuple(slice(at - 1, at + 2) for at in voxel(CLEAR.split(",")))] = True
    leak, (z, y, x) = np.zeros_like(TRUTH), voxel(NODULE)
    leak[z - 1 : z + 2, y - 3 : y + 4, x : x + 72] = True
    masks = {
        "right": TRUTH,
        "wide": ndimage.distance_transform_edt(~TRUTH, (2, 0.7, 0.7)) <= 5,
        "with a stray": TRUTH | far,
        "leaking": TRUTH | leak,
        "lung": np.ones_like(TRUTH),
    }
    (tmp_path / "data/p1/tool").mkdir(parents=True)
    sitk.WriteImage(IMAGE, tmp_path / "data/p1/image.nii.gz")
    for name, mask in masks.items():
        sitk.WriteImage(
            changed(IMAGE, mask.astype(np.uint8)), tmp_path / f"data/p1/tool/{name}.nii.gz"
        )
    rows = diffoseg.review(lidc, tmp_path / "data", rater="tool", out=tmp_path / "out")
    rows = {row["structure"]: row for row in rows}
    assert {name: row["flagged"] for name, row in rows.items()} == {
        "right": "no",
        "wide": "yes",
        "with a stray": "yes",
        "leaking": "yes",
    }
    assert "is too large" in rows["wide"]["finding"]
    assert [rows["with a stray"][axis] for axis in "xyz"] == pytest.approx([-22, 16, -120], abs=1.1)
    assert rows["leaking"]["x"] == pytest.approx(-42 + 71 * 0.7, abs=1)
    assert "lung in p1" in caplog.text


def test_an_outline_in_clear_lung_is_not_judged_against_a_speck_at_its_edge(lidc, tmp_path):
    pixels, (z, y, x) = sitk.GetArrayFromImage(IMAGE), voxel(CLEAR.split(","))
    pixels[z, y - 2 : y + 2, x + 12 : x + 16] = -450
    moved = np.zeros(TRUTH.shape, np.uint8)
    moved[z - 2 : z + 3, y - 2 : y + 2, x - 15 : x + 16] = 1
    (tmp_path / "data/p1").mkdir(parents=True)
    sitk.WriteImage(changed(IMAGE, pixels), tmp_path / "data/p1/image.nii.gz")
    sitk.WriteImage(changed(IMAGE, moved), tmp_path / "data/p1/tool.nii.gz")
    at = IMAGE.TransformIndexToPhysicalPoint((x + 14, y, z))
    (case,) = diffoseg.predict(lidc, tmp_path / "data/p1/image.nii.gz", tmp_path / "speck", at=at)
    assert 0 < json.loads((case / "summary.json").read_text())["lesion"]["probability"] < 0.7
    (row,) = diffoseg.review(lidc, tmp_path / "data", rater="tool", out=tmp_path / "out")
    assert "lies where the panel outlines nothing" in row["finding"]


def test_ranges_are_fitted_to_the_readers_errors_and_need_the_lesions_to_be_found():
    random = np.random.default_rng(0)

    def lesions(count):
        for number in range(count):
            features = np.array([1, random.uniform(0.1, 0.6), random.random()])
            logs = 0.3 * features[2] + features[1] * random.normal(size=4)
            yield VolumeErrors(str(number), features, logs)

    volume = Volume.of(
        np.arange(90.0, 110), 1, 0, Calibration(shift=(0,) * 3, width=(0,) * 3, rescan=1)
    )
    training, held_out, rescans = list(lesions(2000)), list(lesions(200)), [[volume, volume]]
    fitted = fitted_ranges(training, held_out, rescans)
    assert fitted.shift == pytest.approx((0, 0, 0.3), abs=0.08)
    assert fitted.width == pytest.approx((0, 1.645, 0), abs=0.2)
    missed = [replace(each, logs=each.logs + np.inf) for each in held_out[:30]]
    assert fitted_ranges(training, missed + held_out[30:], rescans) is None
