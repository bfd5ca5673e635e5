"""A setting takes effect, or is an error."""

import sys

import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.record import read_record
from diffoseg.data import write_phantoms
from diffoseg.training import trainer
from diffoseg.training.budget import stage_budget

SMALL = {"train.batch_size": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=3, shape=(16, 16))


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"consensus.alpha": 2}),
        ({}, {"input.normalisation": "mr", "input.window": [0, 1]}),
        ({}, {"input.window": [0, 1]}),
        ({}, {"input.size": [16, 16], "input.spacing": [1, 1]}),
        ({}, {"network.field_rho": 0.5}),
        ({}, {"network.latent": "local", "train.miss_weight": 2}),
        ({}, {"network.spotter": True}),
        ({}, {"data.raters": "tight", "prompts.given": True}),
        ({}, {"train.first_patch_size": [8, 8]}),
        ({"preset": "paper"}, {"network.width": 8}),
        ({"preset": "paper"}, {"diffusion.lowest_level": 0.01}),
        ({"preset": "unet"}, {"diffusion.steps": 5}),
        ({"preset": "ssn"}, {"network.readings": 4}),
    ],
)
def test_a_setting_that_cannot_act_is_refused(data, tmp_path, options, settings):
    with pytest.raises(DiffosegError, match=f"{[*settings][-1]} would have no effect"):
        diffoseg.train(data, tmp_path / "run", iterations=2, overrides=settings, **options)
    assert not (tmp_path / "run").exists()


def test_so_is_one_in_a_file(data, tmp_path):
    (tmp_path / "mine.yaml").write_text("preset: unet\ndiffusion: {loss: kl}")
    with pytest.raises(DiffosegError, match=r"diffusion\.loss would have no effect"):
        diffoseg.train(data, tmp_path / "run", config=tmp_path / "mine.yaml")


def test_settings_for_masks_and_steps_are_refused_where_there_are_none(data, tmp_path):
    model = diffoseg.train(data, tmp_path / "run", preset="unet", iterations=2, overrides=SMALL)
    with pytest.raises(DiffosegError, match="takes no steps"):
        diffoseg.triage(model, data, tmp_path / "out", steps=5)
    with pytest.raises(DiffosegError, match=r"data\.fold would have no effect"):
        diffoseg.triage(model, data, tmp_path / "out", overrides={"data.fold": 1})


def test_slow_reading_leaves_half_of_the_budget_for_training(data, tmp_path, monkeypatch):
    take_up, granted = trainer.Trainer._take_up, []

    def an_hour_late(self, run):
        self._started -= 3600
        return take_up(self, run)

    def one_iteration(settings, stage, stages, seconds):
        granted.append(seconds)
        return stage_budget(settings, stage, stages, 0)

    monkeypatch.setattr(trainer.Trainer, "_take_up", an_hour_late)
    monkeypatch.setattr(trainer, "stage_budget", one_iteration)
    model = diffoseg.train(data, tmp_path, minutes=60, stage=1, overrides=SMALL)
    assert granted == [pytest.approx(1800, rel=0.1)]
    assert len(read_record(model.path).stages) == 1


def test_seg_without_highdicom_is_refused_before_any_work(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(DiffosegError, match="pip install --no-deps highdicom"):
        diffoseg.raters(data, out=tmp_path, write=["majority"], format="seg")
