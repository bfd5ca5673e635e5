import json
import math

import nibabel
import numpy as np
import pytest
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bands import Bands, conformal_limit, patients_needed
from diffoseg.data.phantoms import make_phantom
from diffoseg.io.regions import Region
from diffoseg.panel import panels_in

BINARY = {"lesion": np.array([False, True])}


def disc(radius, centre=(24, 24), shape=(48, 48)):
    return np.hypot(*(np.indices(shape).T - centre).T) <= radius


def panel_of(masks, image=None):
    image = masks[len(masks) // 2][None] * 1.0 if image is None else image
    return panels_in(np.uint8(masks), BINARY, image, (1, 1))["lesion"]


def holds(inner, outer, mask):
    return (
        20 * (mask & outer).sum() >= 19 * mask.sum()
        and 20 * (mask & inner).sum() >= 19 * inner.sum()
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_masks_width_is_the_least_from_which_every_band_holds_it(seed):
    random = np.random.default_rng(seed)

    def ragged():
        noise = ndimage.gaussian_filter(random.normal(size=(48, 48)), 3) * 15
        return np.hypot(*(np.indices((48, 48)) - 24)) + noise <= 9

    bands, mask = Bands(panel_of([ragged() for _ in range(12)])), ragged()
    width, tried = bands.width_for(Region.of(mask)), np.abs(bands.depth[np.isfinite(bands.depth)])

    def held(width):
        return holds(*(edge.whole(mask.shape) for edge in bands.at(width)), mask)

    assert 0 < width < math.inf
    assert all(map(held, [width, *np.sort(tried[tried > width])[::10]]))
    assert not held(tried[tried < width].max())


def test_no_band_holds_a_mask_that_lies_far_away_or_where_nothing_is_drawn():
    far = Region.of(disc(3, (4, 4)))
    assert Bands(panel_of([disc(5)])).width_for(far) == math.inf
    nothing = Bands(panel_of([disc(-1)]))
    assert (nothing.width_for(far), nothing.at(9)[1].size) == (math.inf, 0)


def test_a_band_is_wide_on_the_side_where_the_samples_differ_and_where_contrast_is_low():
    masks = [disc(8) | disc(8, (24, 24 + step)) for step in range(13)]
    inner, outer = (edge.whole((48, 48)) for edge in Bands(panel_of(masks)).at(2))
    band = outer & ~inner
    assert band[24, 24:].sum() >= 3 * band[24, :24].sum()
    faint = masks[4][None] * 0.1
    faint[:, :4] = 1
    assert Bands(panel_of(masks, faint)).at(2)[1].size > outer.sum()


def test_the_limit_covers_a_new_patient_however_many_masks_each_has():
    random, covered = np.random.default_rng(0), []
    for _ in range(3000):
        # Easy patients have many masks, so pooling the masks would cover too few patients.
        levels = random.random(13)
        counts = np.where(levels < 0.5, 20, 1)[:-1]
        patients = np.repeat(np.arange(12), counts)
        covered.append(levels[-1] <= conformal_limit(levels[patients], patients.tolist(), 0.8))
    assert np.mean(covered) == pytest.approx(11 / 13, abs=0.02)


@pytest.mark.parametrize(
    ("level", "needed"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)]
)
def test_the_patients_needed_are_the_fewest_that_give_a_limit(level, needed):
    limits = [conformal_limit([1.0] * n, range(n), level) for n in (needed - 1, needed) if n]
    assert (patients_needed(level), limits) == (needed, [math.inf, 1][-len(limits) :])


def test_bands_hold_new_patients_masks_and_are_nested(calibrated):
    cases = [make_phantom(index, seed=11, shape=(32, 32)) for index in range(60)]
    images = np.stack([case.image for case in cases])
    shares, edges = {}, {}
    for level in (0.6, 0.9):
        edges[level] = inner, outer = [edge.numpy() > 0 for edge in calibrated.bands(images, level)]
        shares[level] = np.mean(
            [
                np.mean(
                    [
                        holds(inner[n], outer[n], mask > 0)
                        for mask in case.masks.values()
                        if mask.any()
                    ]
                )
                for n, case in enumerate(cases)
            ]
        )
    assert 0.5 <= shares[0.6] <= 0.75
    assert 0.85 <= shares[0.9] <= 0.98
    assert (edges[0.9][0] <= edges[0.6][0]).all()
    assert (edges[0.6][1] <= edges[0.9][1]).all()


@pytest.mark.parametrize("format", ["nifti", "slicer"])
def test_predict_writes_the_band_and_score_is_not_misled_by_it(
    calibrated, phantoms, tmp_path, format
):
    options = {"split": "val", "num_samples": 3, "format": format}
    folder, *_ = diffoseg.predict(calibrated, phantoms, tmp_path / "with", coverage=0.9, **options)
    diffoseg.predict(calibrated, phantoms, tmp_path / "without", **options)
    (case,) = (
        c for c in diffoseg.data.MultiRaterDataset(phantoms, "val") if c["id"] == folder.name
    )
    inner, outer = calibrated.bands(case["image"][None])
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["classes"]["1"]["band"] == {"inner": inner.sum(), "outer": outer.sum()}
    assert summary["settings"]["coverage"] == 0.9
    if format == "nifti":
        assert nibabel.load(folder / "outer.nii.gz").get_fdata().sum() == outer.sum()
    else:
        assert b"label_1_outer" in (folder / "masks.seg.nrrd").read_bytes()
    with_band, without = (
        diffoseg.score(tmp_path / name, phantoms, out=tmp_path / f"{name}-scores", split="val")
        for name in ("with", "without")
    )
    assert with_band["metrics"] == without["metrics"]


def test_a_level_that_is_not_known_is_refused_and_nothing_is_written(
    trained, calibrated, phantoms, tmp_path
):
    image = make_phantom(0, shape=(32, 32)).image[None]
    with pytest.raises(DiffosegError, match="is not calibrated"):
        diffoseg.predict(trained, phantoms, tmp_path / "out", coverage=0.9)
    with pytest.raises(DiffosegError, match="calibrate it on 99"):
        diffoseg.predict(calibrated, phantoms / "phantom0000", tmp_path / "out", coverage=0.99)
    assert not list(tmp_path.rglob("*.*"))
    with pytest.raises(DiffosegError, match="not for 3-D images"):
        calibrated.bands(image[:, :, None])
    with pytest.raises(DiffosegError, match="coverage is 90"):
        calibrated.bands(image, 90)
    with pytest.raises(DiffosegError, match="no structure 'GTV'"):
        calibrated.bands(image, structure="GTV")
