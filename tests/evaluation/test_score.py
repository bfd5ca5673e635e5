import json
import shutil

import numpy as np
import pytest
from PIL import Image

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.data.opening import open_data
from diffoseg.io.geometry import Geometry
from diffoseg.io.writing import write_map, write_mask, write_volume
from diffoseg.report.headline import prompt_verdict
from tests.data.builders import blob, itk_image, noise, save, save_dicom

SET_METRICS = {"ged": metrics.ged, "soft_dice": metrics.soft_dice, "hm_iou": metrics.hm_iou}


def the_raters_own(case):
    return {f"sample_{i:02d}": mask for i, mask in enumerate(case.masks.values())}


def mean(scores, name):
    return scores["metrics"][name]["mean"]


@pytest.mark.parametrize("name", SET_METRICS)
def test_scores_equal_the_public_metrics_overall_and_by_class(study, name):
    metric, estimate = SET_METRICS[name], study.scores["metrics"][name]
    assert estimate["mean"] == pytest.approx(metric(study.samples, study.raters, 3).mean().item())
    assert estimate["low"] < estimate["mean"] < estimate["high"]
    inner = np.where(study.raters < 0, -1, study.raters == 2)
    expected = metric(study.samples == 2, inner).mean().item()
    assert mean(study.scores["classes"]["10"], name) == pytest.approx(expected)


def test_the_files_hold_what_the_call_returns(study, read_csv):
    scores = study.scores
    assert json.loads((study.root / "out/scores.json").read_bytes()) == scores
    assert (scores["format"], scores["cases"], scores["samples"]) == (2, 12, 10)
    assert (scores["convention"], scores["labels"], scores["unit"]) == (
        "standard",
        [0, 5, 10],
        "px",
    )
    rows = read_csv(study.root / "out/cases.csv")
    expected = metrics.ged(study.samples, study.raters, 3).tolist()
    assert [float(row["ged"]) for row in rows] == pytest.approx(expected)
    assert {(row["convention"], row["samples"]) for row in rows} == {("standard", "10")}


def test_ged_is_its_three_terms_and_is_given_only_for_counts_that_were_drawn(study):
    cross, samples, raters = (
        mean(study.scores, f"ged_{n}") for n in ("cross", "samples", "raters")
    )
    assert mean(study.scores, "ged_10") == pytest.approx(2 * cross - samples - raters)
    assert mean(study.scores, "ged_unbiased") == pytest.approx(2 * cross - samples / 0.9 - raters)
    assert "ged_16" not in study.scores["metrics"]


def test_the_matrix_is_by_identity_and_skips_a_missing_rater(study):
    first, second, forgetful, _ = study.names
    dice, nonempty = (study.scores["cross_rater"][name] for name in ("dice", "dice_nonempty"))
    expected = metrics.dice_matrix(study.raters[:, :1], study.raters, 3)[:, 0, 1].nanmean().item()
    assert dice["prompts"][first][second]["mean"] == pytest.approx(expected)
    assert mean(study.scores, "rater_dice") == mean(study.scores, "rater_surface_dice") == 1
    missed = np.mean([not mask.any() for mask in study.raters[:, 2]])
    assert dice["nothing"][forgetful]["mean"] == pytest.approx(missed)
    assert nonempty["nothing"][forgetful]["mean"] == 0 < missed


def test_reference_rows_are_the_majority_and_each_rater_against_the_rest(study):
    raters, references = study.raters, study.scores["references"]
    expected = metrics.ged(raters[:, :1], raters[:, 1:], 3).mean().item()
    assert references["raters"][study.names[0]]["ged"]["mean"] == pytest.approx(expected)
    won = [2 * (raters == k).sum(1) >= (raters >= 0).sum(1) for k in (2, 1)]
    expected = metrics.ged(np.select(won, [2, 1])[:, None], raters, 3).mean().item()
    assert references["majority"]["ged"]["mean"] == pytest.approx(expected)


def test_scores_are_split_by_marks_and_by_the_tables_columns(study):
    groups, ged = study.scores["groups"], metrics.ged(study.samples, study.raters, 3)
    marks = (study.raters > 0).any((2, 3)).sum(1)
    counts = {value: group["cases"] for value, group in groups["marked_by"]["values"].items()}
    assert counts == {str(value): (marks == value).sum() for value in marks}
    gap = groups["site"]["gap"]["ged"]
    assert gap["mean"] == pytest.approx((ged[6:].mean() - ged[:6].mean()).item())
    assert (gap["highest"], gap["detectable"]) == ("<b>south</b>", True)


def test_each_count_of_a_large_panels_marks_is_its_own_group(tmp_path):
    counts, mask = (1, 4, 9, 15, 21, 22), np.eye(8, dtype=np.uint8)
    for count in counts:
        save(tmp_path / f"data/c{count}/image.png", noise((8, 8), count))
        save(tmp_path / f"masks/c{count}.png", mask)
        for rater in range(22):
            save(tmp_path / f"data/c{count}/rater{rater}.png", mask * (rater < count))
    scores = diffoseg.score(tmp_path / "masks", tmp_path / "data", out=tmp_path / "out")
    assert list(scores["groups"]["marked_by"]["values"]) == [*map(str, counts)]


def test_no_name_in_the_csv_can_run_as_a_formula(study, read_csv):
    rows = read_csv(study.root / "out/cases.csv")
    assert [rows[0][key] for key in ("case", "patient", "site")] == ["'-case0", "'+p0", "'@north"]
    assert not [name for name in rows[0] if name[0] in "=+-@"]


def test_distances_and_volumes_are_in_millimetres(tmp_path):
    geometry, cube = Geometry((2.5, 1.0, 0.5), physical=True), np.zeros((12, 9, 10), np.uint8)
    cube[2:5, 2:6, 3:8] = 1
    longer = cube | np.roll(cube, 2, 0)
    write_volume(tmp_path / "data/a/image", cube[None] + 1.0, geometry, np.float32)
    for path, mask in (("data/a/ann", cube), ("data/a/bob", cube), ("masks/a", longer)):
        write_mask(tmp_path / path, mask, geometry)
    scores = diffoseg.score(
        tmp_path / "masks", tmp_path / "data", out=tmp_path / "out", tolerance=5
    )
    assert (scores["unit"], scores["spatial_dims"], scores["samples"]) == ("mm", 3, 1)
    assert (mean(scores, "hd95"), mean(scores, "surface_dice")) == (5, 1)
    assert mean(scores, "volume_crps") == pytest.approx(40 * 1.25)
    assert scores["metrics"]["ged"]["low"] is None
    assert {"ged_unbiased", "dice_match"}.isdisjoint(scores["metrics"])
    assert "a, GED 0.800, slice 2" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.fixture
def masks(phantoms, predict, tmp_path):
    return predict(phantoms, tmp_path / "masks", the_raters_own, "test")


def test_the_command_names_missing_and_extra_cases_and_keeps_results(masks, phantoms, run):
    (masks / "phantom0013").rename(masks / "stranger")
    command = ("score", masks, phantoms, "--out", masks / "out", "--convention", "diffoseg")
    refused = run(*command, "--split", "test")
    assert refused.exit_code == 2
    assert not (masks / "out").exists()
    done = run(*command)
    assert "4 samples per case, diffoseg convention" in done.stdout
    page = (masks / "out/report.html").read_text(encoding="utf-8")
    assert "2 cases" in done.stdout
    for text in (refused.stderr, done.stderr, page):
        assert "phantom0013" in text
        assert "stranger" in text
    assert "--force" in run(*command).stderr
    assert run(*command, "--force").exit_code == 0


def spoil_with(change):
    def spoil(folder, case):
        change(folder / "sample_01", case.masks["tight"], case.geometry)

    return spoil


def keep_only(*names):
    def spoil(folder, _):
        for file, name in zip(sorted(folder.iterdir()), (*names, "", "", "", ""), strict=False):
            file.rename(folder / name) if name else file.unlink()

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_with(lambda stem, m, g: write_map(stem, 0.7 * m, g)), "probabilities"),
        (spoil_with(lambda stem, m, g: write_mask(stem, 3 * m, g)), "label 3.*out of range"),
        (spoil_with(lambda stem, m, g: write_mask(stem, m[:20], Geometry((1, 1)))), "32 x 20"),
        (lambda folder, _: (folder / "sample_01.nii.gz").write_text("x"), "sample_01"),
        (lambda folder, _: (folder / "sample_01.png").touch(), "same name"),
        (keep_only("masks.npy"), "zero samples"),
        (keep_only("probability.nii.gz"), "only probabilities"),
        (keep_only("a.nii.gz", "b.nii.gz"), "no sample_"),
        (keep_only("mask.nii.gz"), "same number of samples"),
        (lambda f, _: shutil.copy(f / "sample_00.nii.gz", f / "rater_halo.nii.gz"), "rater_halo"),
    ],
)
def test_bad_predictions_get_an_error_and_no_results(masks, phantoms, tmp_path, spoil, message):
    spoil(masks / "phantom0013", open_data(phantoms).entries[13].load())
    with pytest.raises(DiffosegError, match=message):
        diffoseg.score(masks, phantoms, out=tmp_path / "out", overrides={"data.threshold": 0.5})
    assert not (tmp_path / "out").exists()


def test_swapped_axes_are_named(study, tmp_path):
    Image.fromarray(np.zeros((30, 24), np.uint8)).save(tmp_path / "-case0.png")
    with pytest.raises(DiffosegError, match="swapped"):
        diffoseg.score(tmp_path, study.root / "table.csv", out=tmp_path / "out")


def test_bad_arguments_exit_with_status_2(masks, phantoms, run, tmp_path):
    (tmp_path / "empty").mkdir()
    for words, message in [
        ((tmp_path / "absent", phantoms), "no such file"),
        ((tmp_path / "empty", phantoms), "holds no predictions"),
        ((tmp_path, phantoms), "none of its cases"),
        ((masks, phantoms, "--tolerance", "nan"), "tolerance"),
        ((masks, phantoms, "--set", "data.tsak=1"), "data.task"),
    ]:
        result = run("score", *words, "--out", tmp_path / "out")
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_real_raters_score_perfectly_against_themselves(real_data, predict, tmp_path):
    data = real_data / "qubiq-kidney"
    scores = diffoseg.score(
        predict(data, tmp_path / "p", the_raters_own, "val"), data, out=tmp_path
    )
    found = [mean(scores, name) for name in ("ged", "brier", "hm_iou", "soft_dice_qubiq")]
    assert found == pytest.approx([0, 0, 1, 1])
    assert mean(scores, "uncertainty_correlation") == pytest.approx(1)


def test_millimetres_are_never_averaged_with_pixels(tmp_path):
    mask = np.eye(8, dtype=np.uint8)
    for case, geometry in (("a", Geometry((0.5, 0.5), physical=True)), ("b", Geometry((1, 1)))):
        write_volume(tmp_path / "data" / case / "image", mask[None] + ord(case), geometry, np.uint8)
        for path in (f"data/{case}/ann", f"data/{case}/bob", f"masks/{case}"):
            write_mask(tmp_path / path, mask, geometry)
    for file in (tmp_path / "data/b").iterdir():
        file.unlink()
        Image.fromarray(mask).save(file.with_name(file.name.replace(".nii.gz", ".png")))
    scores = diffoseg.score(tmp_path / "masks", tmp_path / "data", out=tmp_path / "out")
    assert {"hd95", "surface_dice", "volume_crps"}.isdisjoint(scores["metrics"])
    assert (scores["unit"], mean(scores, "dice")) == (None, 1)
    assert any("mix millimetres with pixels" in warning for warning in scores["warnings"])
    with pytest.raises(DiffosegError, match="no tolerance fits all"):
        diffoseg.score(tmp_path / "masks", tmp_path / "data", out=tmp_path / "other", tolerance=1)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("has_style", [False, True])
def test_only_prompts_that_differ_show_a_personal_style(phantoms, predict, tmp_path, has_style):
    def masks(case):
        prompts = {r: case.masks[r if has_style else "generous"] for r in case.masks}
        return {"sample_00": 0 * case.masks["tight"]} | {f"rater_{r}": prompts[r] for r in prompts}

    tool = predict(phantoms, tmp_path / "tool", masks, "all")
    scores = diffoseg.score(tool, phantoms, out=tmp_path / "out")
    assert scores["metrics"]["prompt_gain"]["low"] > 0
    assert ("no personal style" in prompt_verdict(scores)) != has_style
    assert (abs(mean(scores, "own_prompt_gain")) > 1e-9) == has_style


@pytest.mark.usefixtures("no_report")
def test_scans_of_one_dicom_patient_give_no_interval(tmp_path):
    mask = blob((4, 12, 14))
    for visit in range(3):
        image = itk_image(noise(mask.shape, visit))
        save_dicom(tmp_path / f"data/c{visit}/dicom", image, f"1.2.3.{visit}", patient="P7")
        for path in (f"data/c{visit}/ana", f"data/c{visit}/bo"):
            save(tmp_path / f"{path}.nii.gz", mask)
        save(tmp_path / f"tool/c{visit}.nii.gz", np.roll(mask, visit, 2))
    scores = diffoseg.score(tmp_path / "tool", tmp_path / "data", out=tmp_path / "out")
    assert (scores["cases"], scores["patients"], scores["metrics"]["ged"]["low"]) == (3, 1, None)
    assert diffoseg.compare(tmp_path / "out")["patients"] == 1
