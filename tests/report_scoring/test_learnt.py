"""Spoiling reports, and the scorer that learns from them. The ratings are synthetic."""

import shutil
from random import Random

import pytest
import torch

import diffoseg
from diffoseg.report_scoring.errors import CLINICAL, errors_of
from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.learnt import Encoder
from diffoseg.report_scoring.spoiling import Spoiler
from diffoseg.report_scoring.vocabulary import vocabulary_with
from tests.report_scoring.builders import report, write_pairs

READER = Reader(vocabulary_with({}))


@pytest.mark.parametrize("kind", [None, *CLINICAL, "grammar", "wrong_history"])
def test_a_spoilt_report_has_the_error_that_it_is_said_to_have(kind):
    for seed in range(12):
        own = report(random := Random(seed))
        text = f"History: cough.\nFindings: {own} Stable cardiomegaly. New edema."
        spoiler = Spoiler(text, READER, random)
        spoiler.reword()
        assert kind is None or spoiler.spoil(kind)
        found = [
            e
            for e in errors_of(READER(text), READER(str(spoiler)), READER)
            if e.kind in (*CLINICAL, kind)
        ]
        assert {(e.kind, e.finding) for e in found} == {
            (e.kind, e.finding) for e in spoiler.errors
        }, str(spoiler)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For a radiologist who counts a wrong side as three errors, and minds nothing else."""
    random, rows, out = Random(0), [], tmp_path_factory.mktemp("scorer")
    for _ in range(120):
        spoiler = Spoiler(text := report(random), READER, random)
        kinds = random.choices(["wrong_location", "false_finding"], k=random.randrange(4))
        count = 3 * sum(spoiler.spoil(kind) and kind == "wrong_location" for kind in kinds)
        rows.append(
            {"reference": text, "candidate": str(spoiler), "errors_a": count, "rating_a": -count}
        )
    return rows, out, diffoseg.scorer(rows, out)


def test_ratings_make_it_agree_better_than_the_findings_on_held_out_pairs(trained):
    for kind, own in trained[2]["rated"].items():
        taus = {name: tau["mean"] for name, tau in own["measures"].items()}
        assert taus["Learned scorer"] > taus["Findings alone"], kind
    assert trained[2]["spoilt"]["errors"]["measures"]["Learned scorer"]["low"] > 0.2


def test_it_loads_with_no_network_and_is_not_judged_on_what_it_was_fitted_to(trained, monkeypatch):
    rows, out, validation = trained
    monkeypatch.setattr("socket.socket.connect", None)
    summary = diffoseg.reports(rows, model=out)
    assert summary["agreement"]["errors"]["pairs"] <= validation["rated"]["errors"]["pairs"] < 40
    text = "Small left nodule. No pneumothorax. The heart is normal."
    pairs = [
        (text, own)
        for own in (
            text,
            text.replace("left", "right"),
            "The heart is normal. No pneumothorax. Small left nodule.",
        )
    ]
    same, swapped, reordered = (
        row["errors"] for row in diffoseg.reports(pairs, model=out)["scores"]
    )
    assert (same, reordered, swapped > 1.5) == (0, 0, True)
    with pytest.raises(diffoseg.DiffosegError, match="its own criteria"):
        diffoseg.reports(pairs, model=out, criteria="mrscore")


def test_a_long_sentence_is_encoded_to_its_end(tmp_path):
    write_pairs(tmp_path)
    start, encoder = "the heart is normal " * 80, Encoder(str(tmp_path / "encoder"))
    assert not torch.allclose(*encoder([start + "left", start + "right"]), rtol=0, atol=1e-6)


def test_weights_that_could_run_code_are_refused(tmp_path):
    table = write_pairs(tmp_path)
    shutil.move(tmp_path / "encoder/model.safetensors", tmp_path / "encoder/pytorch_model.bin")
    with pytest.raises(diffoseg.DiffosegError, match="safetensors"):
        diffoseg.scorer(table, tmp_path / "out", encoder=str(tmp_path / "encoder"))
