import csv
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import surface_distance
from scipy import ndimage
from scipy.spatial.distance import cdist

import diffoseg
from diffoseg.agreement.report import summary
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import load_one, save
from tests.data.structure_builders import (
    SHAPE,
    Scan,
    box,
    masks_of,
    save_structures,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

same = np.testing.assert_equal
SPACING = np.array([2.5, 0.8, 0.7])
PTV = ((0, 6), (1, 19), (2, 22))


def ragged(seed, shape=SHAPE):
    """With holes, islands, lone voxels and corners that touch."""
    return np.random.default_rng(seed).random(shape) < 0.5


def brute_force(first, second, tolerance):
    points = [np.argwhere(m & ~ndimage.binary_erosion(m)) * SPACING for m in (first, second)]
    directed = [cdist(*points).min(axis) for axis in (0, 1)]
    own, wanted = (
        np.argwhere([plane & ~ndimage.binary_erosion(plane) for plane in mask])
        * [1000, *SPACING[1:]]
        for mask in (first, second)
    )
    surfaces = surface_distance.compute_surface_distances(first, second, SPACING)
    return {
        "dice": 2 * (first & second).sum() / (first.sum() + second.sum()),
        "surface_dice": surface_distance.compute_surface_dice_at_tolerance(surfaces, tolerance),
        "hd95": max(np.percentile(each, 95) for each in directed),
        "hausdorff": max(each.max() for each in directed),
        "added_path_length": 0.75 * (cdist(wanted, own).min(1) > tolerance).sum(),
        "conformity_index": (first & second).sum() / (first | second).sum(),
        "volume_bias": first.sum() / second.sum() - 1,
        "volume": first.sum() * SPACING.prod(),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_studys_measures_equal_brute_force(tmp_path):
    drawn = {
        rater: {"GTV": ndimage.gaussian_filter(ragged(seed) * 1.0, 2) > 0.51, "PTV": box(*PTV)}
        for seed, rater in enumerate("abc")
    }
    del drawn["c"]["PTV"]
    save_structures(tmp_path / "data" / "case", drawn)
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "out", tolerance=1.5)
    gtv, ptv = found["structures"].values()
    masks = [own["GTV"] for own in drawn.values()]
    with (tmp_path / "out" / "pairs.csv").open(encoding="utf-8-sig") as file:
        row = next(r for r in csv.DictReader(file) if (r["rater"], r["other"]) == ("a", "c"))
    for name, value in brute_force(masks[0], masks[2], 1.5).items():
        assert (
            gtv["pairs"]["a"]["c"][name]["mean"]
            == pytest.approx(value, rel=1e-5)
            == float(row[name])
        )
    pairs = [(masks[i], masks[j]) for i, j in ((0, 1), (0, 2), (1, 2))]
    index = sum((a & b).sum() for a, b in pairs) / sum((a | b).sum() for a, b in pairs)
    assert gtv["metrics"]["conformity_index"]["mean"] == pytest.approx(index)
    assert ptv["metrics"]["dice"]["mean"] == 1 and "c" not in ptv["by_rater"]
    assert found["outlier"]["verdict"] == "cannot tell" and "cannot tell" in summary(found)


def test_masks_without_a_scan_give_the_same_study_but_no_dicom(tmp_path):
    drawn = {
        rater: {"GTV": ragged(seed) & box(*PTV), "PTV": box(*PTV)}
        for seed, rater in enumerate("ab")
    }
    case = save_structures(tmp_path / "data" / "case", drawn)
    with_scan = diffoseg.raters(tmp_path / "data", out=tmp_path / "scan")
    (case / "image.nii.gz").unlink()
    out = tmp_path / "out"
    found = diffoseg.raters(tmp_path / "data", out=out, write="staple", format="slicer")
    assert found["structures"] == with_scan["structures"]
    assert (out / "report.html").read_text().count(
        "data:image/png"
    ) == 2 * 2  # A slice and a surface.
    with pytest.raises(DiffosegError, match=r"(?s)no scan.*--format nifti"):
        diffoseg.raters(tmp_path / "data", out=out, write="staple", format="seg", force=True)
    assert (out / "staple" / "case.seg.nrrd").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_organs_have_the_surface_dice_of_its_authors_package(tmp_path, real_data):
    case, organs = real_data / "head-neck-oars" / "0522c0251", ("Brainstem",)
    settings = {"data.structures": organs}
    found = diffoseg.raters(case, out=tmp_path, tolerance=1, overrides=settings)
    for organ in organs:
        images = [sitk.ReadImage(file) for file in case.glob(f"*/{organ}.nrrd")]
        masks = (sitk.GetArrayFromImage(image).T > 0 for image in images)
        surfaces = surface_distance.compute_surface_distances(*masks, images[0].GetSpacing())
        expected = surface_distance.compute_surface_dice_at_tolerance(surfaces, 1)
        own = found["structures"][organ]["metrics"]["surface_dice"]
        assert own["mean"] == pytest.approx(expected)


def test_a_large_class_does_not_hide_a_small_ones_bias(tmp_path):
    for rater, right in {"a": 10, "b": 10, "c": 14}.items():
        labels = box(*PTV).astype(np.uint8) + box((2, 4), (5, 9), (6, right))
        save(tmp_path / "data" / "case" / f"{rater}.nii.gz", labels)
    save(tmp_path / "data" / "case" / "image.nii.gz", labels)
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "out")
    assert found["by_rater"]["c"]["volume_bias"]["mean"] == pytest.approx(1)
    assert "+1.00 in label_2" in summary(found)


def test_candidates_and_fused_sets(tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "data"
    for seed in range(10):
        scan = Scan(data / f"p{seed}", seed)
        for rater in ("a", "b", "c", "<tool>"):
            sides = [(1, 5), *(np.add((4, 15), random.integers(-1, 2, 2)) for _ in "rc")]
            small = [(2, 4), (6, 8), (6, 8)] if rater == "<tool>" else sides
            scan.rtstruct(f"{rater}.dcm", {"Good": scan.box(*sides), "=Bad": scan.box(*small)})
    out = tmp_path / "out"
    found = diffoseg.raters(data, out=out, candidate="<tool>", write="majority", format="rtstruct")
    verdicts = {name: part["candidate"]["verdict"] for name, part in found["structures"].items()}
    assert verdicts == {"=Bad": "outside", "Good": "within"}
    assert "<tool>" not in (out / "report.html").read_text()
    assert ",=Bad" not in (out / "pairs.csv").read_text()
    three = {"data.raters": "a,b,c"}
    fused = diffoseg.raters(
        data, out=tmp_path / "again", candidate=out / "majority", overrides=three
    )
    assert fused["structures"]["=Bad"]["metrics"] == found["structures"]["=Bad"]["metrics"]
    assert fused["structures"]["=Bad"]["candidate"]["disagreement_ratio"] < 1
    shutil.copy(out / "majority" / "p0.dcm", data / "p0" / "fused.dcm")
    drawn = masks_of(load_one(data / "p0", raters=("a", "b", "c", "fused")))
    same(drawn["fused"]["=Bad"], sum(drawn[r]["=Bad"].astype(int) for r in "abc") >= 2)
