"""A tool that gives nothing where the raters drew has failed, and that stays in its scores."""

import json
import math
import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from tests.data.builders import noise, save
from tests.data.structure_builders import SHAPE, Scan, box

pytestmark = pytest.mark.usefixtures("no_report")

LESION = box((1, 4), (4, 10), (5, 12)).astype(np.uint8)
DIAGONAL = math.hypot(*np.multiply(SHAPE, (2.5, 0.8, 0.7)))


def means(scores, *names):
    return [scores["metrics"][name]["mean"] for name in names]


@pytest.fixture
def data(tmp_path):
    for case in range(6):
        save(tmp_path / f"data/c{case}/image.nii.gz", noise(SHAPE, case))
        for rater in ("ana", "bo"):
            save(tmp_path / f"data/c{case}/{rater}.nii.gz", LESION)
    return tmp_path / "data"


def save_tool(folder, cases, mask=LESION):
    for case in cases:
        for name in ("sample_00", "sample_01", "rater_Ana"):
            save(folder / f"c{case}/{name}.nii.gz", mask)
    return folder


@pytest.mark.parametrize("how", ["no folder", "empty folder", "empty masks"])
@pytest.mark.parametrize("missed", [(0, 1), (2, 3), (4, 5)])
def test_every_way_of_giving_nothing_scores_as_a_miss(data, tmp_path, how, missed):
    """Whichever cases are missed: the split that diffoseg draws hides none."""
    tool = save_tool(tmp_path / "tool", set(range(6)) - set(missed))
    if how == "empty masks":
        save_tool(tool, missed, 0 * LESION)
    for case in missed if how == "empty folder" else ():
        (tool / f"c{case}").mkdir()
    scores = diffoseg.score(tool, data, out=tmp_path / "out")
    assert (scores["cases"], scores["samples"]) == (6, 2)
    shares = means(scores, "dice", "rater_dice", "surface_dice", "missed", "ged")
    assert shares == pytest.approx([2 / 3, 2 / 3, 2 / 3, 1 / 3, 2 / 3])
    distances = means(scores, "hd95", "hausdorff", "rater_hd95", "hd95_detected")
    assert distances == pytest.approx([DIAGONAL / 3] * 3 + [0])
    absent = [] if how == "empty masks" else [f"c{case}" for case in missed]
    assert scores["source"]["absent"] == absent


def test_giving_up_never_wins_on_distance(data, tmp_path):
    rough = save_tool(tmp_path / "rough", range(6), np.roll(LESION, 2, 2))
    shy = save_tool(tmp_path / "shy", range(1))
    runs = [tmp_path / name for name in ("rough-scores", "shy-scores")]
    for tool, out in zip((rough, shy), runs, strict=True):
        diffoseg.score(tool, data, out=out)
    assert diffoseg.compare(*runs, measures=["hd95"])["runs"][1]["differences"]["hd95"]["mean"] > 0
    with pytest.raises(DiffosegError, match="no better direction"):
        diffoseg.compare(*runs, measures=["hd95_detected"])


def test_a_tool_answers_for_the_splits_or_the_list_that_it_was_given(data, tmp_path):
    tool = save_tool(tmp_path / "tool", [3, 4])
    (tool / "c4").rename(tool / "C04")
    splits = [f"c{case},{'train' if case < 3 else 'test'}" for case in range(6)]
    (data / "splits.csv").write_text("\n".join(["patient,split", *splits]))
    scores = diffoseg.score(tool, data, out=tmp_path / "a")
    assert (scores["source"]["split"], scores["source"]["absent"]) == ("test", ["c5"])
    (tmp_path / "cases.csv").write_text("case\nc3\nc4\n")
    listed = {"data.cases": tmp_path / "cases.csv"}
    scores = diffoseg.score(tool, data, out=tmp_path / "b", overrides=listed)
    assert (scores["cases"], means(scores, "dice")) == (2, [1])


def test_a_case_that_predict_was_never_given_is_missing_and_not_failed(data, tmp_path):
    tool = save_tool(tmp_path / "tool", [0])
    settings = {"diffoseg": "0.1.0", "model": str(tmp_path / "run")}
    (tool / "c0/summary.json").write_text(json.dumps({"settings": settings}))
    (data / "splits.csv").write_text("patient,split\n" + "".join(f"c{n},test\n" for n in range(6)))
    scores = diffoseg.score(tool, data, out=tmp_path / "out")
    assert (scores["cases"], scores["source"]["split"]) == (1, "part of all")
    assert any("not run on 5 of the 6" in warning for warning in scores["warnings"])


def test_a_set_without_a_structure_and_an_empty_sample_count(tmp_path):
    gtv, cord = ((1, 4), (4, 9), (6, 12)), ((1, 5), (12, 15), (6, 9))
    for case in range(3):
        scan = Scan(tmp_path / f"data/p{case}", case)
        for rater in ("ana", "bo"):
            scan.rtstruct(f"{rater}.dcm", {"GTV": scan.box(*gtv)})
        one = [{"GTV": scan.box(*gtv)}, {"Cord": scan.box(*cord)}, {"GTV": []}][case]
        scan.rtstruct(f"../../one/p{case}.dcm", one)
        samples = {f"GTV_sample_0{n}": scan.box(*gtv) if n == case else [] for n in range(3)}
        scan.rtstruct(f"../../several/p{case}/samples.dcm", samples)
    scores = diffoseg.score(tmp_path / "one", tmp_path / "data", out=tmp_path / "a")
    assert means(scores, "dice", "missed") == pytest.approx([1 / 3, 2 / 3])
    scores = diffoseg.score(tmp_path / "several", tmp_path / "data", out=tmp_path / "b")
    assert (scores["samples"], means(scores, "dice")) == (3, [0])


def test_samples_without_doubt_do_not_drop_out_of_the_correlation(data, tmp_path):
    for case in data.iterdir():
        save(case / "bo.nii.gz", np.roll(LESION, 2, 2))
    tool = save_tool(tmp_path / "tool", range(6))
    for case in range(3):
        shutil.copy(data / "c0/bo.nii.gz", tool / f"c{case}/sample_01.nii.gz")
    scores = diffoseg.score(tool, data, out=tmp_path / "out")
    assert means(scores, "uncertainty_correlation") == pytest.approx([0.5])


@pytest.mark.parametrize(("name", "overrides"), [("", {}), ("/GTV", {"data.structures": "GTV"})])
def test_slices_that_a_model_missed_are_not_filled_for_it(tmp_path, name, overrides):
    """The masks of earlier releases have no mark of their own, only a summary.json."""
    whole = box((0, 5), (4, 10), (5, 12)).astype(np.uint8)
    save(tmp_path / "data/c0/image.nii.gz", noise(SHAPE))
    for rater in ("ana", "bo"):
        save(tmp_path / f"data/c0/{rater}{name}.nii.gz", whole)
    whole[1::2] = 0
    save(tmp_path / f"tool/c0/sample_00{name}.nii.gz", whole)
    (tmp_path / "tool/c0/summary.json").write_text("{}")
    scores = diffoseg.score(tmp_path / "tool", tmp_path / "data", out=tmp_path, overrides=overrides)
    assert means(scores, "dice") == pytest.approx([0.75])
