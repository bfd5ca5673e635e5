"""The shipped bundles: their names, their safety, and the script that writes them."""

import json
import re
import shutil

import pytest
from click.testing import CliRunner

import diffoseg
from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.data import profiles
from diffoseg.utils import files
from scripts.ship_bundles import BUNDLES, MOST_BYTES, ship
from tests.workflows.test_workflows import LIDC, SMALL, contents, run


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_bundles_hold_what_the_script_writes_and_their_texts_alone(tmp_path):
    ship(LIDC, tmp_path)
    generated = {
        path: content
        for path, content in contents(BUNDLES).items()
        if path.name not in ("LICENSE", "README.md")
    }
    assert generated == contents(tmp_path), "Run scripts/ship_bundles.py."
    assert (LIDC / "models/model.pt").stat().st_size < MOST_BYTES


def test_the_script_refuses_a_run_on_other_data(trained, tmp_path):
    with pytest.raises(DiffosegError, match="not a LIDC run"):
        ship(trained.path, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["configs/metadata.json", "docs/README.md", "LICENSE"])
def test_the_weights_carry_lidcs_credits(name):
    text = (LIDC / name).read_text()
    assert all(words in text for words in (*profiles.LIDC.credits, "CC BY 3.0"))


def test_the_card_gives_the_split_that_the_weights_had():
    split = json.loads((LIDC / "configs/diffoseg.json").read_text())["patients"]["split"]
    rows = re.findall(
        r"^\| (train|val|test) \| (\d+) ", (LIDC / "docs/README.md").read_text(), re.M
    )
    assert dict(rows) == {name: str(len(patients)) for name, patients in split.items()}


def test_lidc_names_the_shipped_model():
    assert diffoseg.load("lidc").path == LIDC
    assert diffoseg.load("lidc").raters == ["rank1", "rank2", "rank3", "rank4"]
    with pytest.raises(DiffosegError, match="shipped model: lidc"):
        diffoseg.load("./lidc")
    with pytest.raises(DiffosegError, match="no weights"):
        diffoseg.load("npc")


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("predict lidc DATA --samples 1", "*/consensus.png"),
        ("evaluate lidc DATA --samples 2", "scores.json"),
        ("train DATA --init lidc --stage 2 --iterations 1 --set train.batch_size=2", "models/*"),
        ("train DATA --config lidc --stage 1 --iterations 1 --set train.batch_size=2", "models/*"),
    ],
)
def test_commands_take_the_name_and_leave_the_bundle_alone(crops, tmp_path, line, result):
    before = contents(LIDC)
    words = [str(crops) if word == "DATA" else word for word in line.split()]
    outcome = CliRunner().invoke(cli, [*words, "--out", "out"], catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.stderr
    assert any((tmp_path / "out").glob(result))
    assert contents(LIDC) == before


def test_a_run_called_lidc_comes_first_and_says_so(trained, tmp_path, caplog):
    shutil.copytree(trained.path, tmp_path / "lidc")
    assert diffoseg.load("lidc").raters == trained.raters
    assert "write diffoseg_lidc" in caplog.text
    assert diffoseg.load("diffoseg_lidc").path == LIDC


@pytest.mark.parametrize("left", ["training/checkpoint.pt", "models/model.pt"])
def test_a_broken_run_called_lidc_is_not_swapped_for_the_shipped_model(tmp_path, left):
    (tmp_path / "lidc" / left).parent.mkdir(parents=True)
    (tmp_path / "lidc" / left).touch()
    with pytest.raises(DiffosegError, match="not a trained model"):
        diffoseg.load("lidc")


def test_a_data_folder_called_lidc_does_not_hide_the_model(crops, tmp_path):
    shutil.copytree(crops, tmp_path / "lidc")
    assert len(diffoseg.predict("lidc", "lidc", "masks", num_samples=1)) == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda data, out: diffoseg.train(data, out, force=True, **SMALL),
        lambda data, out: diffoseg.train(data, out / "run", **SMALL),
        lambda data, out: run(out, "inference", data, out / "output"),
    ],
)
def test_nothing_is_written_into_a_shipped_bundle(crops, tmp_path, monkeypatch, write):
    copy = shutil.copytree(LIDC, tmp_path / "diffoseg_lidc")
    (tmp_path / "link").symlink_to(copy)
    monkeypatch.setattr(files, "shipped_bundles", lambda: {"lidc": copy})
    with pytest.raises(DiffosegError, match="never written to"):
        write(crops, tmp_path / "link")
    assert sorted(path.relative_to(copy) for path in copy.rglob("*")) == sorted(
        path.relative_to(LIDC) for path in LIDC.rglob("*")
    )
    assert contents(copy) == contents(LIDC)
