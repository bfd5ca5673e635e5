import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from diffoseg.cli.main import cli
from diffoseg.commands import demo


def run(*arguments):
    return CliRunner().invoke(
        cli, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_help_answers_without_importing_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "diffoseg", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert "click" in result.stderr
    assert "torch" not in result.stderr


def test_the_demo_ends_with_a_report_and_a_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_CASES", 8)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diffoseg-demo").mkdir()
    result = run("demo", "--minutes", 0.03)
    assert result.exit_code == 0
    for name in ("scores/report.html", "samples.png"):
        path = tmp_path / "diffoseg-demo-2" / name
        assert path.is_file()
        assert str(path) in result.stdout


def test_flags_beat_overrides_which_beat_the_config_file(phantoms, tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text("seed: 1\ntrain: {minutes: 5, batch_size: 3, learning_rate: 1e-3}\n")
    flags = ["--iterations", 2, "--seed", 3, "--set", "seed=2", "--set", "train.batch_size=2"]
    result = run("train", phantoms, "--out", tmp_path / "run", "--config", config, *flags)
    assert result.exit_code == 0
    assert "input.normalisation=" in result.stderr
    assert "validation GED" in result.stderr
    stored = json.loads((tmp_path / "run/configs/diffoseg.json").read_text())["config"]
    assert stored["seed"] == 3
    expected = {"minutes": None, "iterations": 2, "batch_size": 2, "learning_rate": 1e-3}
    assert stored["train"].items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere", "nowhere"),
        ("train DATA --minutes 0", "--minutes"),
        ("train DATA --minutes nan", "train.minutes"),
        ("train DATA --minuts 3", "--minutes"),
        ("train DATA --set train.batchsize=2", "'train.batch_size'"),
        ("train DATA --set train.batch_size=many", "train.batch_size cannot be 'many'"),
        ("train DATA --set batch_size", "KEY=VALUE"),
        ("train DATA --config nowhere.yaml", "nowhere.yaml: cannot be read"),
        ("predict nowhere DATA", "no such model"),
        ("predict MODEL nowhere.png", "nowhere.png"),
        ("predict MODEL DATA --rater hallo", "Did you mean 'halo'"),
        ("predict MODEL DATA --rater halo=0,5", "not a blend"),
        ("predict MODEL DATA --samples 0", "--samples"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(trained, phantoms, tmp_path, line, message):
    words = [{"DATA": phantoms, "MODEL": trained.path}.get(word, word) for word in line.split()]
    result = run(*words, "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
