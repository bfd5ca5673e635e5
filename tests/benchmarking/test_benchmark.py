import json

import pytest
from click.testing import CliRunner

import diffoseg
from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms

SMALL = {"train.batch_size": 4, "network.width": 4}
OPTIONS = {"iterations": 4, "num_samples": 4, "steps": 1, "overrides": SMALL, "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return write_phantoms(folder, cases=10, shape=(16, 16), raters=("tight", "generous"))


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    return out, diffoseg.benchmark(data, out=out, **OPTIONS)


def test_every_preset_gets_one_budget_and_a_row_of_each_kind(study):
    out, results = study
    names = ["fast", "fast-level-sets", "unet", "prob-unet", "paper"]
    for kind in ("independent", "representative"):
        assert results[kind]["sampling"] == kind
        assert [run["name"] for run in results[kind]["runs"]] == names
        assert "unet minus fast" in (out / f"{kind}.md").read_text()
    for run in (out / "runs").iterdir():
        stages = json.loads((run / "configs/diffoseg.json").read_text())["stages"]
        assert sum(stage["iterations"] for stage in stages) == 4
    assert (
        list(results["seconds_per_mask"])
        == list(results["seconds_per_representative_mask"])
        == names
    )
    assert (out / "ged-time.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((out / "results.json").read_text()) == results


def test_a_study_is_resumed_only_as_it_was(data, study):
    out, results = study
    weights = (out / "runs/unet/models/model.pt").stat().st_mtime_ns
    again = diffoseg.benchmark(data, out=out, resume=True, **OPTIONS)
    assert again["independent"] == results["independent"]
    assert (out / "runs/unet/models/model.pt").stat().st_mtime_ns == weights
    with pytest.raises(DiffosegError, match="other data or settings"):
        diffoseg.benchmark(data, out=out, resume=True, **OPTIONS | {"iterations": 5})
    with pytest.raises(DiffosegError, match="--force"):
        diffoseg.benchmark(data, out=out, **OPTIONS)


def test_baselines_take_a_given_models_encoder_and_budget(data, study, tmp_path):
    model = study[0] / "runs/fast"
    arguments = ["benchmark", data, "--out", tmp_path, "--model", model, "--preset", "unet"]
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert "model-level-sets" in result.output
    config = diffoseg.load(tmp_path / "runs/unet").config
    assert (config.network.kind, config.network.width, config.train.iterations) == ("unet", 4, 4)
