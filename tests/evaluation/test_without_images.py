"""`score` on cases that have masks and no image."""

import shutil

import numpy as np
import pytest

import diffoseg
from tests.data.builders import itk_image, noise, save
from tests.data.structure_builders import SHAPE, Scan, box

LESION = box((1, 4), (4, 10), (5, 12)).astype(np.uint8)
ISLAND = box((4, 6), (15, 19), (18, 23)).astype(np.uint8)


def save_segment(path, mask, crop=(slice(None),) * 3):
    image = itk_image(mask)[crop]
    for key, value in {"Name": "GTV", "Layer": 0, "LabelValue": 1}.items():
        image.SetMetaData(f"Segment0_{key}", str(value))
    save(path, image)


def test_masks_alone_give_the_scores_and_the_report_that_images_give(tmp_path):
    for data in ("bare", "whole"):
        for rater, shift in (("ana", 0), ("bo", 1)):
            save(tmp_path / data / f"c0/{rater}.nii.gz", np.roll(LESION, shift, 1))
    save(tmp_path / "whole/c0/image.nii.gz", noise(SHAPE))
    save(tmp_path / "tool/c0.nii.gz", LESION | ISLAND)
    bare, whole = (
        diffoseg.score(tmp_path / "tool", tmp_path / data, out=tmp_path / f"{data}-scores")
        for data in ("bare", "whole")
    )
    assert (bare["metrics"], bare["per_case"]) == (whole["metrics"], whole["per_case"])
    assert "c0, GED" in (tmp_path / "bare-scores/report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("overrides", [{}, {"data.structures": "GTV"}])
def test_a_prediction_is_not_cut_to_the_raters_cropped_masks(tmp_path, overrides):
    for rater in ("ana", "bo"):
        save_segment(tmp_path / f"data/c0/{rater}.seg.nrrd", LESION, np.s_[5:12, 4:10, 1:4])
    save(tmp_path / "nifti/c0.nii.gz", LESION | ISLAND)
    save_segment(tmp_path / "slicer/c0.seg.nrrd", LESION | ISLAND, np.s_[5:23, 4:19, 1:6])
    runs = [tmp_path / f"{tool}-scores" for tool in ("nifti", "slicer")]
    for tool, out in zip(("nifti", "slicer"), runs, strict=True):
        scores = diffoseg.score(tmp_path / tool, tmp_path / "data", out=out, overrides=overrides)
        lesion, island = LESION.sum(), ISLAND.sum()
        found = [scores["metrics"][name]["mean"] for name in ("dice", "brier")]
        assert found == pytest.approx([2 * lesion / (2 * lesion + island), island / lesion])
    assert diffoseg.compare(*runs)["cases"] == 1


@pytest.mark.usefixtures("no_report")
def test_structure_sets_without_their_scan_keep_a_distant_island(tmp_path):
    scan = Scan(tmp_path / "data/p0")
    lesion, island = scan.box((1, 4), (4, 10), (5, 12)), scan.box((1, 4), (4, 10), (205, 212))
    for rater in ("ana", "bo"):
        scan.rtstruct(f"{rater}.dcm", {"GTV": lesion})
    scan.rtstruct("../../tool/p0.dcm", {"GTV": lesion + island})
    shutil.rmtree(scan.folder / "dicom")
    scores = diffoseg.score(tmp_path / "tool", tmp_path / "data", out=tmp_path / "out")["metrics"]
    assert [scores[name]["mean"] for name in ("dice", "hausdorff")] == pytest.approx([2 / 3, 140])
