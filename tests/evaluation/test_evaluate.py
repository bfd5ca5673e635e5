"""`evaluate`, `protocol` and the example, on models trained for a few iterations."""

import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.patients import Patients
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom, write_phantoms
from diffoseg.data.profiles import LIDC, profile_for
from diffoseg.evaluation.leakage import doubt_of_ids
from diffoseg.report import pages as report

TINY = {"network.width": 4, "train.batch_size": 2, "diffusion.steps": 2}


@pytest.fixture(autouse=True)
def no_gallery(monkeypatch):
    """Drawing takes most of a small run's time, and has its own tests."""
    monkeypatch.setattr(report, "render", lambda rows, raters: b"")


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    return diffoseg.train(
        phantoms, out=tmp_path_factory.mktemp("run"), iterations=4, overrides=TINY
    )


def test_evaluate_and_score_agree_on_one_models_masks(model, phantoms, tmp_path, run):
    result = run("evaluate", model.path, phantoms, "--out", tmp_path / "a", "--samples", 4)
    assert "(split: test), 4 samples per case, standard convention" in result.stdout
    assert "With their prompt" in result.stdout
    evaluated = json.loads((tmp_path / "a/scores.json").read_bytes())
    run("predict", model.path, phantoms, "--out", tmp_path / "p", "--samples", 4, "--rater", "all")
    scored = diffoseg.score(tmp_path / "p", phantoms, out=tmp_path / "b", split="test")
    assert {"dice", "hd95", "prompt_gain"} <= set(scored["metrics"])
    for part in ("metrics", "cross_rater", "references", "reliability", "groups", "per_case"):
        assert scored[part] == evaluated[part]
    assert not [w for w in scored["warnings"] + evaluated["warnings"] if "trained on" in w]
    seen = diffoseg.score(tmp_path / "p", phantoms, out=tmp_path / "c")
    assert "trained on 10 of the 14 patients" in seen["warnings"][0]


def test_representative_sets_are_drawn_and_labelled(model, phantoms, tmp_path, run, monkeypatch):
    kinds, sample = [], diffoseg.Model.sample_batch

    def noting(self, batch, **options):
        kinds.extend(options["representative"] for _ in batch.items)
        return sample(self, batch, **options)

    monkeypatch.setattr(diffoseg.Model, "sample_batch", noting)
    result = run("evaluate", model.path, phantoms, "--out", tmp_path, "--representative")
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    assert (kinds, scores["sampling"]) == ([True, True], "representative")
    assert "representative sampling" in result.stdout
    assert not {"ged_unbiased", "ged_16"} & set(scores["metrics"])


def test_each_prompt_is_scored_against_its_own_rater(model, phantoms, tmp_path, monkeypatch):
    masks = {entry.id: entry.load().masks for entry in open_data(phantoms).select("test")}
    swapped = {"tight": "generous", "generous": "tight"}
    monkeypatch.setattr(
        model,
        "segment_batch",
        lambda batch, rater=None, **_: [
            torch.tensor(masks[item["id"]][swapped.get(rater, rater)]) for item in batch.items
        ],
    )
    scores = diffoseg.evaluate(model, phantoms, out=tmp_path, num_samples=1)
    dice = scores["cross_rater"]["dice"]
    assert dice["prompts"]["tight"]["generous"]["mean"] == 1
    own = [dice["prompts"][rater][rater]["mean"] for rater in model.raters]
    assert scores["metrics"]["rater_dice"]["mean"] == pytest.approx(np.mean(own))
    assert np.mean(own) < 0.8


def test_training_patients_draw_a_warning_in_output_and_report(model, phantoms, tmp_path, run):
    result = run("evaluate", model.path, phantoms, "--out", tmp_path, "--split", "all")
    for text in (result.stderr, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "trained on 10 of the 14 patients" in text


def test_without_a_test_split_validation_is_scored(model, phantoms, tmp_path):
    splits = shutil.copytree(phantoms, tmp_path / "data") / "splits.csv"
    splits.write_text(splits.read_text().replace("test", "val"))
    scores = diffoseg.evaluate(model, splits.parent, out=tmp_path / "a", num_samples=2)
    assert (scores["source"]["split"], scores["cases"]) == ("val", 4)
    with pytest.raises(DiffosegError, match="no cases in the split 'test'"):
        diffoseg.evaluate(model, splits.parent, out=tmp_path / "b", split="test")


def test_bad_requests_are_refused_before_sampling(model, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "sample_batch", None)
    three = write_phantoms(tmp_path / "three", cases=3, shape=(32, 32), num_classes=3)
    for data, options, message in [
        (three, {}, "holds the label 2"),
        (phantoms, {"num_samples": 0}, "num_samples is 0"),
        (phantoms, {"convention": "mose"}, "not a convention"),
        (phantoms, {"split": "tset"}, "Did you mean 'test'"),
    ]:
        with pytest.raises(DiffosegError, match=message):
            diffoseg.evaluate(model, data, out=tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("trained", "in_data", "lidc", "warned"),
    [
        ({"LIDC-IDRI-0001"}, ["LIDC-IDRI-0002"], True, False),
        ({"LIDC-IDRI-0001"}, ["1.3.6.2"], True, True),
        ({"1.3.6.1"}, ["LIDC-IDRI-0002"], True, True),
        ({"1.3.6.1"}, ["1.3.6.2"], True, True),
        ({"1.3.6.1"}, ["1.3.6.2", "1.3.6.1"], True, False),
        ({"LIDC-IDRI-0001"}, ["kidney7"], False, False),
    ],
)
def test_lidc_ids_that_cannot_be_matched_draw_a_warning(trained, in_data, lidc, warned):
    entries = [SimpleNamespace(patient=patient) for patient in in_data]
    trained = Patients().with_trained(trained, [])
    warning = doubt_of_ids(
        trained, LIDC, SimpleNamespace(profile=profile_for(lidc), entries=entries), entries[:1]
    )
    assert ("cannot be matched" in (warning or "")) == warned


def test_the_lidc_protocol_scores_each_slice_once_by_the_papers_rules(tmp_path, run):
    cases = [make_phantom(index, shape=(32, 32)) for index in range(8)]
    data, out = tmp_path / "lidc_attributes.pkl", tmp_path / "out"
    slices = {
        index: {
            "image": (200 * case.image[0].clip(0, 1)).astype(np.uint8),
            "masks": list(case.masks.values()),
            "series_uid": f"study{index}_slice1",
        }
        for index, case in enumerate(cases)
    }
    data.write_bytes(pickle.dumps(slices))
    command = ["protocol", "diffoseg-lidc", data, "--out", out, "--preset", "fast"]
    command += [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
    result = run(*command, "--iterations", 2)
    assert "not comparable with the paper's" in result.stderr
    folds = [json.loads(path.read_bytes()) for path in sorted(out.glob("scores/*/scores.json"))]
    order = np.random.RandomState(1337).permutation(8).reshape(4, 2)
    assert [f["per_case"]["patient"] for f in folds] == [
        [f"study{i}" for i in sorted(o)] for o in order
    ]
    assert folds[0]["raters"] == ["rank1", "rank2", "rank3", "rank4"]
    table = (out / "table.md").read_text()
    assert "GED, 30 samples" in table and "not comparable with the paper's" in table
    assert "| diffoseg-lidc, fast | diffoseg | 50 | 8 |" in table

    assert "--force" in run(*command, "--iterations", 2).stderr
    assert "other data or settings" in run(*command, "--iterations", 3, "--resume").stderr
    shutil.rmtree(out / "scores/fold3")
    assert "fold2 is already scored" in run(*command, "--iterations", 2, "--resume").stderr
    assert (out / "table.md").read_text() == table

    assert "does not rank the masks by area. --like-code does too" in result.stdout
    result = run(*command, "--iterations", 5, "--like-code", "--force")
    assert "only fold 0" in result.stdout and "does not rank" not in result.stdout
    assert "| diffoseg-lidc, fast, Stage I | diffoseg | 50 | 8 |" in (out / "table.md").read_text()
    first, both = (diffoseg.load(out / runs / "fold0") for runs in ("runs-stage1", "runs"))
    assert (first.raters, first.config.train.iterations, len(both.raters)) == ([], 4, 4)
    assert "rank1" not in both.raters


def test_the_npc_protocol_resizes_slices_and_scores_volumes(tmp_path):
    import h5py

    for index, split in enumerate(["training"] * 3 + ["validation"]):
        case = make_phantom(index, shape=(4, 24, 20))
        (tmp_path / "npc" / split).mkdir(parents=True, exist_ok=True)
        with h5py.File(tmp_path / "npc" / split / f"Sample_{index}.h5", "w") as file:
            file.update(
                dict.fromkeys(("t1", "t1c", "t2"), case.image[0]), voxel_spacing=[1, 1, 3.0]
            )
            file.update({f"label_a{i}": mask for i, mask in enumerate(case.masks.values(), 1)})
    options = {"preset": "fast", "iterations": 2, "steps": 1, "overrides": TINY}
    result = diffoseg.protocol("diffoseg-npc", tmp_path / "npc", out=tmp_path / "out", **options)
    assert (result["cases"], result["convention"]) == (1, "diffoseg")
    assert diffoseg.load(tmp_path / "out/runs/fold0").config.input.size == (128, 128)
    assert json.loads((tmp_path / "out/scores/fold0/scores.json").read_bytes())["spatial_dims"] == 3


def test_a_protocol_refuses_other_names_and_panels(phantoms, tmp_path):
    with pytest.raises(DiffosegError, match="Did you mean 'diffoseg-lidc'"):
        diffoseg.protocol("diffoseg-lidx", phantoms, out=tmp_path)
    for options, message in [
        ({"like_code": True}, "--like-code"),
        ({"steps": 2}, "--steps"),
        ({"overrides": {"network.readings": 3}}, "network.readings"),
    ]:
        with pytest.raises(DiffosegError, match=f"Leave .*{message}"):
            diffoseg.protocol("dpersona-npc", phantoms, out=tmp_path, **options)
    with pytest.raises(DiffosegError, match="has 2 raters"):
        diffoseg.protocol(
            "diffoseg-npc", phantoms, out=tmp_path, overrides={"data.raters": "tight,halo"}
        )


def test_the_example_study_runs(tmp_path, monkeypatch, capsys):
    data = write_phantoms(tmp_path / "data", cases=6, shape=(16, 16), raters=("tight", "halo"))
    script = str(Path(__file__).parents[2] / "examples/cross_rater_study.py")
    words = [script, str(data), str(tmp_path / "out"), "--folds", "2", "--iterations", "2"]
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(script, run_name="__main__")
    assert "consensus, ged: " in capsys.readouterr().out
    table = (tmp_path / "out/table.md").read_text()
    assert f"| consensus | standard | 16 | {len(open_data(data).entries)} |" in table
    assert "consensus minus single-raters" in table
