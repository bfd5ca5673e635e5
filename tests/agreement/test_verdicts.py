"""`raters --candidate`: what is within the observers' range, and what has failed."""

import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.agreement import pages
from diffoseg.agreement.candidate import TESTED, overall, verdicts
from diffoseg.agreement.report import summary
from diffoseg.data.opening import open_data
from tests.data.builders import save
from tests.data.structure_builders import Scan, box, save_structures

SHAPE = (5, 64, 64)
DIAGONAL = np.linalg.norm(np.multiply(SHAPE, (2.5, 0.8, 0.7)))
NOTHING = np.zeros(SHAPE, bool)
CORD = box((0, 5), (50, 54), (4, 8), SHAPE)


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(pages, "picture", lambda *_: {"source": "", "titles": []})
    monkeypatch.setattr(pages, "spread_figure", lambda *_: "")


def tumour(grown):
    return box((1, 4), (4, 24 + grown), (4, 24 + grown), SHAPE)


def study(folder, tools, observers=lambda case: (tumour(0), tumour(2))):
    """A case for each of the tool's GTVs, where None is no file."""
    for case, gtv in enumerate(tools):
        drawn = {f"o{n}": {"GTV": mask} for n, mask in enumerate(observers(case))}
        drawn["tool"] = {} if gtv is None else {"GTV": gtv}
        drawn = {rater: {"Cord": CORD} | own for rater, own in drawn.items()}
        save_structures(folder / "data" / f"p{case}", drawn, case)
    return folder / "data"


def judge(data, candidate="tool", **settings):
    found = diffoseg.raters(data, out=data.parent / "out", candidate=candidate, **settings)
    return {name: part["candidate"] for name, part in found["structures"].items()}, found


def test_one_distant_voxel_is_outside_though_dice_and_hd95_miss_it(tmp_path):
    island = box((2, 3), (60, 61), (60, 61), SHAPE)
    judged, found = judge(study(tmp_path, [tumour(1) | island] * 6))
    assert judged["GTV"]["verdicts"] == dict.fromkeys(TESTED, "within") | {"hausdorff": "outside"}
    assert (judged["GTV"]["verdict"], judged["Cord"]["verdict"]) == ("outside", "within")
    assert "over the margin in Hausdorff" in summary(found)


def test_a_distance_under_the_tolerance_does_not_count(tmp_path):
    tall = box((1, 4), (4, 25), (4, 24), SHAPE)
    data = study(tmp_path, [tumour(2)] * 6, lambda case: (tumour(0), tall))
    assert judge(data)[0]["GTV"]["verdicts"]["hausdorff"] == "within"
    assert judge(data, tolerance=0, force=True)[0]["GTV"]["verdicts"]["hausdorff"] == "outside"


@pytest.mark.parametrize("in_folder", [False, True])
def test_every_way_of_giving_nothing_is_the_same_failure(tmp_path, in_folder):
    data = study(tmp_path, [None, NOTHING, None, None, *[tumour(1)] * 3])
    for file in (data / "p2" / "tool").iterdir():
        file.unlink()
    shutil.rmtree(data / "p3" / "tool")
    if in_folder:
        (tmp_path / "auto").mkdir()
        for own in data.glob("*/tool"):
            own.rename(tmp_path / "auto" / own.parent.name)
    judged, found = judge(data, tmp_path / "auto" if in_folder else "tool")
    gtv = judged["GTV"]
    assert gtv["failed_cases"] == ["p0", "p1", "p2", "p3"] and gtv["patients"] == 7
    assert judged["Cord"]["failed_cases"] == ["p2", "p3"]
    assert "within" not in (gtv["verdict"], judged["Cord"]["verdict"])
    dice = np.mean([2 * 400 / (400 + 441), 2 * 441 / (441 + 484)])
    assert gtv["metrics"]["dice"]["mean"] == pytest.approx(3 / 7 * dice)
    largest = (4 * DIAGONAL + 3 * np.hypot(0.8, 0.7)) / 7
    assert gtv["metrics"]["hausdorff"]["mean"] == pytest.approx(largest)
    assert gtv["metrics"]["hd95"]["mean"] > 4 / 7 * DIAGONAL
    assert any("GTV in p0, p1, p2 and 1 more" in warning for warning in found["warnings"])


def test_a_set_without_the_only_structure_has_failed(tmp_path):
    for case, tool in enumerate([{"GTV": (6, 12)}, {"Cord": (6, 12)}, {}]):
        scan = Scan(tmp_path / "data" / f"p{case}", case)
        for rater, columns in {"ana": (6, 12), "bo": (6, 13)}.items():
            scan.rtstruct(f"{rater}.dcm", {"GTV": scan.box((1, 4), (4, 9), columns)})
        drawn = {name: scan.box((1, 4), (4, 9), columns) for name, columns in tool.items()}
        scan.rtstruct(f"../../auto/p{case}.dcm", drawn or {"GTV": []})
    assert judge(tmp_path / "data", tmp_path / "auto")[0]["GTV"]["failed_cases"] == ["p1", "p2"]


def test_a_label_map_fails_only_where_most_observers_marked_something(tmp_path):
    panels = {"all": (1, 1, 1), "most": (1, 1, 0), "few": (1, 0, 0), "none": (0, 0, 0)}
    for seed, (case, marks) in enumerate({"found": (1, 1, 1), **panels}.items()):
        save(tmp_path / "data" / case / "image.nii.gz", tumour(seed).astype(np.uint8))
        for rater, marked in enumerate(marks):
            save(tmp_path / "data" / case / f"o{rater}.nii.gz", tumour(rater) * np.uint8(marked))
    save(tmp_path / "auto" / "found.nii.gz", tumour(1).astype(np.uint8))
    save(tmp_path / "auto" / "al.nii.gz", tumour(1).astype(np.uint8))
    judged, found = judge(tmp_path / "data", tmp_path / "auto")
    assert judged["label_1"]["failed_cases"] == ["all", "most"]
    assert any("also holds al," in warning for warning in found["warnings"])


def test_a_candidate_may_miss_as_often_as_the_observers_do(tmp_path):
    def observers(case):
        return [NOTHING if n == case % 3 else tumour(n) for n in range(3)]

    own = box((1, 4), (4, 25), (4, 26), SHAPE)
    judged, _ = judge(study(tmp_path, [NOTHING, *[own] * 14], observers))
    assert (judged["GTV"]["failed_cases"], judged["GTV"]["verdict"]) == (["p0"], "within")


def test_six_scans_of_two_patients_give_no_verdict(tmp_path):
    data = study(tmp_path, [tumour(1)] * 6)
    for case in range(6):
        (data / f"p{case}").rename(data / f"{'ab'[case % 2]}_{case}")
    # The observers are named, and the candidate need not be among them.
    judged, found = judge(data, overrides={"data.patient": "^.", "data.raters": "o0,o1"})
    assert (judged["GTV"]["verdict"], judged["GTV"]["patients"]) == ("cannot tell", 2)
    assert (found["structures"]["GTV"]["cases"], found["patients"]) == (6, 2)


def test_a_folder_with_none_of_the_cases_is_refused(tmp_path):
    save(tmp_path / "auto" / "other" / "GTV.nii.gz", tumour(1).astype(np.uint8))
    with pytest.raises(DiffosegError, match="none of its cases"):
        judge(study(tmp_path, [None]), tmp_path / "auto")


@pytest.mark.parametrize("at_margin", [TESTED[:1], TESTED])
@pytest.mark.parametrize("patients", [5, 6, 20])
def test_at_the_margin_each_verdict_is_rare(patients, at_margin):
    random, found = np.random.default_rng(patients), []
    for _ in range(1000):
        scales = random.lognormal(-2, 0.4, (patients, 1))
        tested = {
            name: scales * random.gamma(12, 1 / 12, (patients, 2)) * [1.5 * (name in at_margin), 1]
            for name in TESTED
        }
        found.append(overall(verdicts(tested, 0.5)))
    for wrong in ("within", "outside"):
        assert found.count(wrong) <= (0.065 * len(found) if patients > 5 else 0)


def test_no_overlap_is_outside_though_the_observers_have_little(tmp_path):
    def strip(first):
        return box((1, 4), (4, 24), (first, first + 20), SHAPE)

    # Beside the part that they share, so that it is no further from them than they are apart.
    beside = box((1, 4), (24, 26), (4, 40), SHAPE)
    data = study(tmp_path, [beside] * 6, lambda case: (strip(4), strip(20)))
    judged, found = judge(data)
    dice = [judged["GTV"][side]["dice"]["mean"] for side in ("metrics", "observers")]
    assert dice == pytest.approx([0, 0.2])
    assert judged["GTV"]["verdicts"] == dict.fromkeys(TESTED, "within") | {"dice": "outside"}
    assert "at least theirs divided by 1.5" in summary(found)


@pytest.mark.parametrize(
    ("measure", "margin", "theirs", "most"),
    [
        ("dice", 0.5, 1 - 0.9, 1 - 0.85),
        ("dice", 0.5, 1 - 0.6, 1 - 0.4),
        ("dice", 0.5, 1 - 0.3, 1 - 0.2),
        ("failed", 0.5, 0.2, 0.3),
        ("failed", 2, 0.4, 0.8),
        ("hausdorff", 0.5, 20, 30),
    ],
)
def test_every_measure_has_a_bound_that_can_be_exceeded(measure, margin, theirs, most):
    for own, verdict in ((most - 0.01, "within"), (most + 0.01, "outside")):
        assert verdicts({measure: np.tile([own, theirs], (6, 1))}, margin)[measure] == verdict


@pytest.mark.parametrize("dice", [0.2, 0.6])
def test_at_the_least_overlap_each_verdict_is_rare(dice):
    """At 0.6 the two bounds on Dice meet, and together they still take one share of the level."""
    random = np.random.default_rng(0)
    studies = random.lognormal(-0.02, 0.2, (2000, 10, 1)) * random.gamma(50, 1 / 50, (2000, 10, 2))
    found = [verdicts({"dice": 1 - own * [dice / 1.5, dice]}, 0.5)["dice"] for own in studies]
    assert found.count("within") <= 0.065 * len(found)
    assert found.count("outside") <= 0.025 * len(found)


def test_a_sample_without_the_structure_votes_against_it(tmp_path):
    for sample, drawn in enumerate([{"GTV": tumour(1), "Cord": CORD}, *[{"Cord": CORD}] * 2]):
        for name, mask in drawn.items():
            save(tmp_path / f"auto/p0/sample_0{sample}/{name}.nii.gz", mask.astype(np.uint8))
    judged, _ = judge(study(tmp_path, [None]), tmp_path / "auto")
    assert (judged["GTV"]["failed_cases"], judged["Cord"]["failed_cases"]) == (["p0"], [])


def test_a_label_of_the_candidates_own_leaves_the_observers_figures_alone(tmp_path):
    masks = {"image": tumour(5), "a": tumour(0), "b": tumour(2), "tool": tumour(1) + 2 * CORD}
    for name, mask in masks.items():
        save(tmp_path / "data" / "p0" / f"{name}.nii.gz", mask.astype(np.uint8))
    judged, found = judge(tmp_path / "data")
    assert list(judged) == ["label_1"]
    assert found["metrics"]["dice"]["mean"] == pytest.approx(2 * 400 / (400 + 484))


def test_a_model_judged_on_its_training_patients_is_marked(tmp_path, trained, phantoms):
    entry = open_data(phantoms).select("train")[0]
    diffoseg.predict(trained, phantoms / entry.id, tmp_path / "auto", num_samples=2)
    found = diffoseg.raters(phantoms, out=tmp_path / "out", candidate=tmp_path / "auto")
    assert found["candidate"]["leakage"] == "yes"
    assert "trained on some of these patients" in summary(found)
