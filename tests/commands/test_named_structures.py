"""Named structures, through a model and its commands."""

import json

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import diffoseg
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import load_one
from tests.data.structure_builders import (
    SHAPE,
    Scan,
    box,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

SPACING = np.array([2.5, 0.8, 0.7])


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """Scans with a bright core in a dim shell, and a model of both."""
    root, random = tmp_path_factory.mktemp("nested"), np.random.default_rng(0)
    for seed in range(8):
        top, left = random.integers(1, 7, 2)
        outer, inner = (
            [(0, 6), (top + n, top + 12 - n), (left + n, left + 14 - n)] for n in (0, 3)
        )
        pixels = 80 * (box(*outer).astype(int) + box(*inner)) + random.integers(0, 20, SHAPE)
        scan = Scan(root / "data" / f"p{seed}", seed, pixels=pixels.astype(np.int16))
        for rater in ("ana", "bo"):
            drawn = {"PTV": scan.box(*outer), "GTV": scan.box(*inner)}
            scan.rtstruct(
                f"{rater}.dcm", drawn if seed or rater == "ana" else {"PTV": drawn["PTV"]}
            )
    settings = {"train.batch_size": 8}
    return root / "data", diffoseg.train(
        root / "data", root / "run", iterations=120, overrides=settings
    )


def test_a_model_gives_nested_structures_back_by_name(tmp_path, nested):
    data, model = nested
    assert diffoseg.load(model.path).structures == ("GTV", "PTV")
    scores = diffoseg.evaluate(model, data, out=tmp_path / "scores", split="all", num_samples=3)
    assert [part["metrics"]["dice"]["mean"] > 0.8 for part in scores["structures"].values()] == [
        True
    ] * 2
    inside = model.unpack(model.segment(load_one(data / "p1").image[None]))
    assert 0 < inside["GTV"].sum() == (inside["GTV"] & inside["PTV"]).sum() < inside["PTV"].sum()
    for format in ("nifti", "seg", "rtstruct", "slicer"):
        out = tmp_path / format
        diffoseg.predict(model, data / "p0", out, num_samples=3, rater="all", format=format)
        saved = diffoseg.score(out, data, out=tmp_path / f"{format}-scores")
        for measure in ("ged", "rater_dice"):
            assert saved["per_case"]["total"][measure] == scores["per_case"]["total"][measure][:1]
    sizes = json.loads((out / "p0" / "summary.json").read_text())["classes"]
    gtv = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "nifti/p0/consensus/GTV.nii.gz"))
    assert sizes["GTV"]["consensus"] == pytest.approx(gtv.sum() * SPACING.prod())
    assert [
        s.SegmentLabel for s in pydicom.dcmread(tmp_path / "seg/p0/consensus.dcm").SegmentSequence
    ] == ["GTV", "PTV"]


def test_fill_and_adapt_keep_the_names(tmp_path, nested):
    data, model = nested
    diffoseg.fill(model, data, tmp_path / "filled", rater="bo", overrides={"data.raters": "ana"})
    case = load_one(tmp_path / "filled" / "p1")
    assert case.model_made == {"bo"} and list(case.structures["bo"]) == ["GTV", "PTV"]
    with pytest.raises(DiffosegError, match="the model has"):
        diffoseg.adapt(
            model, data, rater="cy", out=tmp_path / "new", overrides={"data.structures": "PTV"}
        )


def test_dicom_formats_need_a_dicom_source(tmp_path, trained, phantoms):
    case = next(phantoms.glob("*/"))
    with pytest.raises(DiffosegError, match=r"(?s)not a DICOM series.*nifti.*slicer"):
        diffoseg.predict(trained, case, tmp_path / "seg", format="seg")
    scores = []
    for format in ("nifti", "slicer"):
        diffoseg.predict(trained, case, tmp_path / format, format=format, rater="all")
        scores.append(
            diffoseg.score(tmp_path / format, case, out=tmp_path / f"{format}-scores")["metrics"]
        )
    assert scores[0] == scores[1]
