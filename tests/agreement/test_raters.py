import json
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.agreement import pages, study
from diffoseg.data.opening import open_data


def test_the_synthetic_raters_styles_are_found(phantoms, tmp_path, run):
    result = run("raters", phantoms, "--out", tmp_path)
    found = json.loads((tmp_path / "raters.json").read_bytes())
    names, entries = found["raters"], open_data(phantoms).entries
    masks = np.stack([entry.load().stack(names, (0, 1)) for entry in entries])
    dice = metrics.dice_matrix(masks, masks).numpy()
    tight, halo = names.index("tight"), names.index("halo")
    assert found["pairwise_dice"]["tight"]["halo"]["mean"] == pytest.approx(
        dice[:, tight, halo].mean()
    )
    sizes = masks.sum((0, 2, 3))
    bias = sizes[tight] / np.delete(sizes, tight).mean() - 1
    assert found["by_rater"]["tight"]["volume_bias"]["mean"] == pytest.approx(bias)
    assert bias < 0 < found["by_rater"]["generous"]["volume_bias"]["mean"]
    sensitivity = {name: own["sensitivity"]["mean"] for name, own in found["by_rater"].items()}
    assert sensitivity["tight"] < 0.7 < 0.9 < sensitivity["generous"]
    assert found["outlier"]["rater"] == names[dice.mean((0, 2)).argmin()]
    assert found["most_disputed"][0]["case"] == entries[dice.mean((1, 2)).argmin()].id
    assert "Fleiss' kappa" in result.stdout
    assert run("raters", phantoms, "--out", tmp_path).exit_code == 2


def write_cases(folder, cases):
    random = np.random.default_rng(0)
    for case, masks in cases.items():
        (folder / case).mkdir(parents=True)
        for name, values in {"image": random.integers(200, size=(12, 12)), **masks}.items():
            Image.fromarray(values.astype(np.uint8)).save(folder / case / f"{name}.png")
    return folder


def square(side):
    return 7 * np.pad(np.ones((side, side), int), (2, 10 - side))


def test_fused_masks_are_right_on_ties_empty_masks_and_missing_raters(tmp_path):
    cases = {
        "tie": {"ann": square(3), "bob": square(5)},
        "blank": {"ann": square(0), "bob": square(0)},
        "alone": {"ann": square(4)},
    }
    data, out = write_cases(tmp_path / "data", cases), tmp_path / "out"
    found = diffoseg.raters(data, out=out, write=["majority", "staple", "mean"])
    for case, expected in (("tie", square(5)), ("blank", square(0)), ("alone", square(4))):
        for kind in ("majority", "staple"):
            np.testing.assert_array_equal(Image.open(out / kind / f"{case}.png"), expected)
        shares = np.mean([mask > 0 for mask in cases[case].values()], axis=0)
        np.testing.assert_array_equal(tifffile.imread(out / "mean" / f"{case}.tif"), shares)
    assert found["outlier"] is None
    assert found["metrics"]["dice_marked"]["mean"] == pytest.approx(18 / 34)
    scores = diffoseg.score(out / "majority", data, out=tmp_path / "scores")
    assert scores["metrics"]["ged"] == scores["references"]["majority"]["ged"]


def test_the_six_most_disputed_cases_are_pictured_in_the_order_of_the_list(tmp_path):
    sides = [9, 4, 8, 5, 3, 5, 7, 6, 10]
    cases = {f"c{n}": {"ann": square(side), "bob": square(10)} for n, side in enumerate(sides)}
    found = diffoseg.raters(write_cases(tmp_path / "data", cases), out=tmp_path / "out")
    listed = found["most_disputed"]
    assert [own["case"] for own in listed] == [f"c{n}" for n in (4, 1, 5, 3, 7, 6, 2, 0, 8)]
    titles = "; ".join(f"{own['case']}, Dice {own['dice']:.3f}" for own in listed[:6])
    assert f"From the top: {titles}." in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_rater_who_stands_apart_is_named(tmp_path, run):
    masks = {"ann": square(6), "bob": square(7), "odd": square(2)}
    data = write_cases(tmp_path / "data", {f"case{i}": masks for i in range(6)})
    assert "The outlying rater is odd" in run("raters", data, "--out", tmp_path / "out").stdout


def test_one_rater_and_unknown_fusions_are_refused_and_leave_nothing(tmp_path):
    data = write_cases(tmp_path / "data", {"a": {"ann": square(3)}, "b": {"ann": square(4)}})
    with pytest.raises(DiffosegError, match="two raters"):
        diffoseg.raters(data, out=tmp_path / "out", write="majority")
    assert not (tmp_path / "out").exists()
    with pytest.raises(DiffosegError, match="Did you mean 'staple'"):
        diffoseg.raters(data, out=tmp_path / "out", write=["stapel"])


def test_seven_real_raters(real_data, tmp_path):
    found = diffoseg.raters(real_data / "brain_growth_alpha.pkl", out=tmp_path)
    assert (found["cases"], len(found["by_rater"])) == (39, 7)
    kappa, dice = (found["metrics"][name]["mean"] for name in ("fleiss_kappa", "dice"))
    assert 0.5 < kappa < dice < 1


@pytest.mark.parametrize(("steady", "low", "high"), [(True, 0.99, 1.01), (False, -1, 0.05)])
def test_the_report_says_whether_raters_have_a_personal_style(tmp_path, steady, low, high):
    sides = [(3, 6) if steady or case % 2 else (6, 3) for case in range(8)]
    cases = {f"c{n}": {"ann": square(a), "bob": square(b)} for n, (a, b) in enumerate(sides)}
    found = diffoseg.raters(write_cases(tmp_path / "data", cases), out=tmp_path / "out")
    assert low < found["personal_style"]["mean"] < high


def test_forcing_leaves_no_fused_mask_of_the_earlier_study(tmp_path):
    data = write_cases(tmp_path / "data", {"a": {"ann": square(3), "bob": square(5)}})
    out = tmp_path / "out"
    diffoseg.raters(data, out=out, write=["staple", "mean"])
    edited = out / "staple" / "a.png"
    content = edited.read_bytes()
    edited.write_bytes(b"edited")
    with pytest.raises(DiffosegError, match="has been changed"):
        diffoseg.raters(data, out=out, write="majority", force=True)
    edited.write_bytes(content)
    diffoseg.raters(data, out=out, write="majority", force=True)
    assert [path.name for path in out.glob("[!.]*/")] == ["majority"]


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"margin": 0.2}, "--candidate"),
        ({"format": "slicer"}, "--write"),
        ({"overrides": {"data.fold": 1}}, "--split test"),
        ({"overrides": {"data.split_seed": 1}}, "--split test"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, settings, fix):
    data = write_cases(tmp_path / "data", {"a": {"ann": square(3), "bob": square(5)}})
    with pytest.raises(DiffosegError, match=fix):
        diffoseg.raters(data, out=tmp_path / "out", **settings)


def test_each_pairs_figures_are_of_the_cases_that_both_read(tmp_path):
    sides = {"a": {"x": 2, "y": 3, "z": 4}, "b": {"y": 5, "z": 6}, "c": {"w": 3}}
    cases = {case: {r: square(side) for r, side in own.items()} for case, own in sides.items()}
    found = diffoseg.raters(write_cases(tmp_path / "data", cases), out=tmp_path / "out")
    pairs = found["structures"]["label_7"]["pairs"]
    assert {rater: list(own) for rater, own in pairs.items()} == {
        "x": ["y", "z"],
        "y": ["x", "z"],
        "z": ["x", "y"],
    }
    assert pairs["y"]["z"]["dice"]["mean"] == pytest.approx((18 / 25 + 50 / 61) / 2)
    assert pairs["y"]["z"]["volume_bias"]["mean"] == pytest.approx(34 / 52 - 1)
    assert found["pairwise_dice"]["z"]["x"] == {
        "mean": 8 / 20,
        "low": None,
        "high": None,
        "patients": 1,
    }
    assert json.loads((tmp_path / "out" / "raters.json").read_bytes()) == found


def test_twice_the_raters_take_about_twice_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "picture", lambda *_: {"source": "", "titles": []})
    peaks = []
    for count in (2, 6, 12):  # The first run pays for the imports.
        masks = {f"r{n}": square(2 + n % 7) for n in range(count)}
        data = write_cases(tmp_path / f"data{count}", {"a": masks, "b": masks})
        tracemalloc.start()
        diffoseg.raters(data, out=tmp_path / f"out{count}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2.3 * peaks[1]


def test_the_pairs_of_a_crowd_are_in_their_table_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "MOST_PAIRED", 3)
    data = write_cases(tmp_path / "data", {"a": {f"r{n}": square(2 + n) for n in range(4)}})
    found = diffoseg.raters(data, out=tmp_path / "out")
    assert found["pairwise_dice"] == found["structures"]["label_7"]["pairs"] == {}
    assert len((tmp_path / "out" / "pairs.csv").read_text().splitlines()) == 1 + 4 * 3


def test_a_consensus_among_the_masks_is_no_rater_but_can_be_the_candidate(tmp_path):
    data = write_cases(tmp_path / "data", {"a": {"ann": square(3), "bob": square(5)}})
    diffoseg.raters(data, out=tmp_path / "out", write="majority")
    (tmp_path / "out" / "majority" / "a.png").rename(data / "a" / "fused.png")
    assert diffoseg.raters(data, out=tmp_path / "again")["raters"] == ["ann", "bob"]
    found = diffoseg.raters(data, out=tmp_path / "judged", candidate="fused")
    judged = found["structures"]["label_7"]["candidate"]
    assert judged["metrics"]["dice"]["mean"] == pytest.approx((18 / 34 + 1) / 2)
