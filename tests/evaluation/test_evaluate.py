"""`evaluate`, on a model trained for a few iterations."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.patients import Patients
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import write_phantoms
from diffoseg.data.profiles import LIDC, profile_for
from diffoseg.evaluation.authorship import doubt_of_ids

TINY = {"network.width": 4, "train.batch_size": 2, "diffusion.steps": 2}


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    return diffoseg.train(
        phantoms, out=tmp_path_factory.mktemp("run"), iterations=4, overrides=TINY
    )


@pytest.mark.usefixtures("no_report")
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


@pytest.mark.usefixtures("no_report")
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


@pytest.mark.usefixtures("no_report")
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


@pytest.mark.usefixtures("no_pictures")
def test_training_patients_draw_a_warning_in_output_and_report(model, phantoms, tmp_path, run):
    result = run("evaluate", model.path, phantoms, "--out", tmp_path, "--split", "all")
    for text in (result.stderr, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "trained on 10 of the 14 patients" in text


@pytest.mark.usefixtures("no_report")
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
