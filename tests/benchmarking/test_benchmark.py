import json
import shutil

import pytest
from click.testing import CliRunner

import diffoseg
from diffoseg import DiffosegError
from diffoseg.benchmarking.benchmark import _warn_of_slow_sampling
from diffoseg.benchmarking.methods import Method
from diffoseg.cli.main import cli
from diffoseg.config import preset_config
from diffoseg.data import write_phantoms
from diffoseg.training.run_folder import RunFolder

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
    with pytest.raises(DiffosegError, match=r"other data or settings: train\.iterations"):
        diffoseg.benchmark(data, out=out, resume=True, **OPTIONS | {"iterations": 5})
    with pytest.raises(DiffosegError, match=r"--resume.*--force"):
        diffoseg.benchmark(data, out=out, **OPTIONS)


def test_the_table_says_on_what_terms_each_model_competed(study):
    out, results = study
    assert results["models"]["paper"] == {
        "preset": "paper",
        "iterations": 4,
        "batch_size": 4,
        "width": None,
        "steps": 1,
    }
    text = (out / "independent.md").read_text()
    assert "| unet | unet | 4 | 4 | 4 | n/a |" in text
    assert f"Predicting nothing has a GED of {results['ged_of_nothing']['mean']:.3f}" in text
    assert "No better than predicting nothing" in text
    assert "No difference is detectable" in text


def test_a_study_may_go_on_without_its_slow_preset(data, study, tmp_path):
    out = shutil.copytree(study[0], tmp_path / "study")
    fewer = diffoseg.benchmark(data, out=out, resume=True, preset=["fast", "unet"], **OPTIONS)
    assert list(fewer["models"]) == ["fast", "fast-level-sets", "unet"]
    assert (out / "runs/paper").is_dir()


def test_a_study_interrupted_before_a_setting_existed_resumes(data, tmp_path, monkeypatch):
    options = OPTIONS | {"preset": ["fast"], "overrides": SMALL | {"train.checkpoint_seconds": 0}}
    del options["steps"]
    save = RunFolder.save

    def save_as_format_2_and_stop(workspace, content):
        plan = json.loads(content["plan"])
        plan["record"] |= {"format": 2, "split": {}, "training_patients": []}
        for config in (plan["requested"], plan["record"]["config"]):
            del config["train"]["miss_weight"]
        save(workspace, content | {"plan": json.dumps(plan)})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save", save_as_format_2_and_stop)
        diffoseg.benchmark(data, out=tmp_path, **options)
    results = diffoseg.benchmark(data, out=tmp_path, resume=True, **options)
    assert results["models"]["fast"]["iterations"] == 4
    assert diffoseg.load(tmp_path / "runs/fast").config.train.miss_weight == 0


def test_the_papers_steps_are_warned_of_on_a_cpu_alone(caplog):
    methods = [Method("paper", preset_config("paper"))]
    _warn_of_slow_sampling(methods, None, cpu=False)
    _warn_of_slow_sampling(methods, 5, cpu=True)
    assert "--steps" not in caplog.text
    _warn_of_slow_sampling(methods, None, cpu=True)
    assert "250 steps" in caplog.text


def test_unequal_budgets_are_named(data, study, tmp_path):
    options = OPTIONS | {"iterations": 2, "model": study[0] / "runs/fast", "preset": ["unet"]}
    del options["steps"]
    diffoseg.benchmark(data, out=tmp_path, **options)
    assert "model had 4 iterations, and each preset 2" in (tmp_path / "independent.md").read_text()


def test_baselines_take_a_given_models_encoder_and_budget(data, study, tmp_path):
    model = study[0] / "runs/fast"
    arguments = ["benchmark", data, "--out", tmp_path, "--model", model, "--preset", "unet"]
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert "model-level-sets" in result.output
    config = diffoseg.load(tmp_path / "runs/unet").config
    assert (config.network.kind, config.network.width, config.train.iterations) == ("unet", 4, 4)
