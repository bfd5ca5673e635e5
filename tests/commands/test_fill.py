import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.io.model_made import has_header_mark
from diffoseg.io.writing import write_mask
from diffoseg.report import pages as report

RELEASED = Path(__file__).parents[1] / "stored/format1"


def cases(path):
    return [entry.load() for entry in open_data(path).select("all")]


def keep(data, *raters):
    for path in data.glob("*/*"):
        if path.name.split(".")[0] not in ("image", *raters):
            path.unlink()
    return data


def drawn(summary):
    return {tuple(n.split(".")[0] for n in c["model_made"]) for c in summary["cases"].values()}


def test_missing_raters_are_drawn_from_the_real_mask_which_is_kept(trained, unseen, tmp_path, run):
    result = run("fill", trained.path, keep(unseen, "halo"), "--out", tmp_path / "out")
    assert "18 model-made masks in 6 cases" in result.stdout
    summary = json.loads((tmp_path / "out/summary.json").read_bytes())
    assert summary["format"] == 1
    for before, after in zip(cases(unseen), cases(tmp_path / "out"), strict=True):
        assert list(after.masks) == trained.raters
        assert after.model_made == set(trained.raters) - {"halo"}
        np.testing.assert_array_equal(after.image, before.image)
        np.testing.assert_array_equal(after.masks["halo"], before.masks["halo"])
        given = {"given": before.masks["halo"][None], "given_by": "halo"}
        expected = trained.segment(before.image[None], "tight", **given)[0]
        np.testing.assert_array_equal(after.masks["tight"], expected)
        files = sorted(path.name for path in (tmp_path / "out" / after.id).glob("*.model-made.*"))
        assert sorted(summary["cases"][after.id]["model_made"]) == files
    splits = [[e.split for e in open_data(path).entries] for path in (unseen, tmp_path / "out")]
    assert splits[0] == splits[1]


def test_the_result_trains_but_only_its_real_masks_are_scored(
    trained, unseen, tmp_path, run, monkeypatch
):
    monkeypatch.setattr(report, "render", lambda rows, raters: b"")
    diffoseg.fill(trained, keep(unseen, "halo"), tmp_path / "filled")
    plain, filled = (
        diffoseg.evaluate(
            trained, data, out=tmp_path / f"s-{data.name}", split="all", num_samples=2
        )
        for data in (unseen, tmp_path / "filled")
    )
    assert (filled["raters"], filled["metrics"]) == (["halo"], plain["metrics"])
    assert "18 model-made masks" in filled["warnings"][0]
    tiny = ("--iterations", 2, "--set", "network.width=4", "--set", "train.batch_size=2")
    result = run("train", tmp_path / "filled", "--out", tmp_path / "run", *tiny)
    assert "18 model-made masks" in result.stderr
    assert diffoseg.load(tmp_path / "run").raters == trained.raters


def test_an_unknown_reader_gives_panel_samples_with_a_message(trained, unseen, tmp_path, run):
    for path in keep(unseen, "halo").glob("*/halo.nii.gz"):
        path.rename(path.with_name("zoe.nii.gz"))
    result = run("fill", trained.path, unseen, "--out", tmp_path / "out", "--samples", 2)
    assert "does not know zoe" in result.stderr
    case = cases(tmp_path / "out")[0]
    assert (set(case.masks), case.model_made) == (
        {"zoe", "panel00", "panel01"},
        {"panel00", "panel01"},
    )
    expected = trained.sample(case.image[None], 2, given=case.masks["zoe"][None])[0]
    np.testing.assert_array_equal([case.masks["panel00"], case.masks["panel01"]], expected)


def test_masks_carry_the_users_label_values(trained, unseen, tmp_path):
    sevens, fingerprint = copy.copy(trained), trained.spec.fingerprint
    sevens.spec = replace(trained.spec, fingerprint=fingerprint.updated({"labels": (0, 7)}))
    for case in cases(keep(unseen, "halo")):
        write_mask(unseen / case.id / "halo", 7 * case.masks["halo"], case.geometry)
    diffoseg.fill(sevens, unseen, tmp_path / "out", rater="generous")
    assert np.unique([case.masks["generous"] for case in cases(tmp_path / "out")]).tolist() == [
        0,
        7,
    ]


def test_given_chooses_the_start_and_a_real_mask_is_never_replaced(
    trained, unseen, tmp_path, caplog
):
    first, *_ = sorted(keep(unseen, "tight", "halo", "generous").iterdir())
    (first / "tight.nii.gz").unlink()
    summary = diffoseg.fill(trained, unseen, tmp_path / "out", rater="generous", given="tight")
    assert [case["given"] for case in summary["cases"].values()] == ["halo", *["tight"] * 5]
    assert "started from halo in 1 case" in caplog.text
    assert drawn(summary) == {("generous",)}
    for before, after in zip(cases(unseen), cases(tmp_path / "out"), strict=True):
        np.testing.assert_array_equal(after.masks["generous"], before.masks["generous"])


def test_filling_again_starts_from_real_masks_only(trained, unseen, tmp_path):
    diffoseg.fill(trained, keep(unseen, "tight"), tmp_path / "a", rater="halo")
    summary = diffoseg.fill(trained, tmp_path / "a", tmp_path / "b", rater="all")
    assert drawn(summary) == {("forgetful", "generous", "halo")}
    with pytest.raises(DiffosegError, match="no real mask by 'halo'"):
        diffoseg.fill(trained, tmp_path / "a", tmp_path / "c", given="halo")


def test_a_repaired_case_is_added_but_finished_work_is_not_overwritten(trained, unseen, tmp_path):
    mask = next(keep(unseen, "halo").glob("*/halo.nii.gz"))
    intact = shutil.copy(mask, tmp_path)
    mask.write_bytes(b"broken")
    with pytest.raises(DiffosegError, match=mask.parent.name):
        diffoseg.fill(trained, unseen, tmp_path / "out", rater="tight")
    assert len(cases(tmp_path / "out")) == 5
    shutil.copy(intact, mask)
    assert diffoseg.fill(trained, unseen, tmp_path / "out", rater="tight")["model_made"] == 6
    for rater in ("tight", "generous"):
        with pytest.raises(DiffosegError, match="--force"):
            diffoseg.fill(trained, unseen, tmp_path / "out", rater=rater)
    diffoseg.fill(trained, unseen, tmp_path / "out", rater="generous", force=True)
    assert {case.model_made for case in cases(tmp_path / "out")} == {frozenset({"generous"})}


def test_a_model_that_never_learnt_given_masks_is_refused(tmp_path):
    with pytest.raises(DiffosegError, match="has not learnt"):
        diffoseg.fill(RELEASED / "run", RELEASED / "prepared", tmp_path / "out", num_samples=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to draw"),
        ({"rater": "hallo"}, "Did you mean 'halo'"),
        ({"rater": "halo", "given": "tigt"}, "Did you mean 'tight'"),
        ({"num_samples": -1}, "num_samples is -1"),
    ],
)
def test_bad_requests_write_nothing(trained, unseen, tmp_path, options, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.fill(trained, unseen, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_resume_never_keeps_masks_drawn_from_another_outline(trained, unseen, tmp_path):
    first, *_, last = sorted(keep(unseen, "halo").iterdir())
    shutil.move(last, tmp_path)
    diffoseg.fill(trained, unseen, tmp_path / "out", rater="tight")
    shutil.move(tmp_path / last.name, unseen)
    shutil.copy(last / "halo.nii.gz", first)
    with pytest.raises(DiffosegError, match=f"{first.name}.*changed since"):
        diffoseg.fill(trained, unseen, tmp_path / "out", rater="tight")


def test_a_drawn_mask_stays_model_made_when_renamed_or_prepared(trained, unseen, tmp_path):
    diffoseg.fill(trained, keep(unseen, "halo"), tmp_path / "out", rater="tight")
    copy = diffoseg.prepare(tmp_path / "out", out=tmp_path / "copy")
    assert {case.model_made for case in cases(copy)} == {frozenset({"tight"})}
    for path in copy.glob("*/tight.model-made.nii.gz"):
        assert has_header_mark(path.rename(path.with_name("tight.nii.gz")))
        assert not has_header_mark(path.with_name("halo.nii.gz"))
