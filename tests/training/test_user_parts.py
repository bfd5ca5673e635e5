"""The user's own transform, handlers and dataset in `train`."""

import logging
import random
import sys

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import transforms
from monai.engines import Trainer
from monai.handlers import EarlyStopHandler, StatsHandler, from_engine
from torch.utils.data import DataLoader

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.record import read_record
from diffoseg.data import MultiRaterDataset, write_phantoms
from diffoseg.networks import EncoderNetwork, TrainingOutput
from diffoseg.networks.methods import METHODS
from diffoseg.transforms import RandAugmentd
from tests.training.handlers import On, before

KEYS = ["image", "raters"]
SETTINGS = {"train.batch_size": 2, "train.checkpoint_seconds": 0, "network.width": 4}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), cases=8, shape=(16, 16))


def train(data, out, overrides=None, **options):
    return diffoseg.train(
        data, out, iterations=10, overrides=SETTINGS | (overrides or {}), **options
    )


def same(first, second):
    ours, theirs = first.network.state_dict(), second.network.state_dict()
    return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def noisy(item):
    """Draws from every global source of randomness."""
    shift = random.random() + np.random.random() + torch.rand(())
    return transforms.RandScaleIntensityd("image", 0.5, prob=1)(
        item | {"image": item["image"] + shift}
    )


def random_transform():
    rotate = transforms.RandRotated(KEYS, 0.5, prob=0.5, mode=["bilinear", "nearest"])
    return transforms.Compose([rotate, RandAugmentd(flips=True), noisy])


def test_a_handler_sees_every_iteration_of_both_stages_in_a_monai_engine(few, tmp_path):
    seen = []

    def note(engine):
        assert isinstance(engine, Trainer) and isinstance(engine.data_loader, DataLoader)
        assert engine.state.batch["raters"].shape == (2, 4, 16, 16)
        seen.append((engine.state.epoch, engine.state.iteration))

    train(few, tmp_path, handlers=[On(note)])
    assert seen == [(1 if number <= 8 else 2, number) for number in range(1, 11)]


def test_monais_own_handler_prints_the_loss(few, tmp_path, caplog):
    handler = StatsHandler(
        name=None, tag_name="mine", output_transform=from_engine(["loss"], first=True)
    )
    with caplog.at_level(logging.INFO):
        train(few, tmp_path, handlers=[handler])
    assert "Epoch: 2/2, Iter: 10/10 -- mine: " in caplog.text


def test_a_handler_may_end_a_stage_early(few, tmp_path):
    stop = On(lambda engine: engine.terminate(), Events.ITERATION_COMPLETED(once=3))
    model = train(few, tmp_path, handlers=[stop])
    assert [stage["iterations"] for stage in read_record(model.path).stages] == [3, 2]


def test_monais_early_stopping_is_told_the_trainer(few, tmp_path):
    stop = EarlyStopHandler(2, lambda engine: -engine.state.iteration, epoch_level=False)
    model = train(few, tmp_path, handlers=[stop])
    assert read_record(model.path).stages[0]["iterations"] == 3


class Unprompted(EncoderNetwork):
    """Forgets the prompt block, and that several samples are asked for."""

    def training_output(self, features, targets, count):
        return TrainingOutput(features.square().mean())

    def sample(self, features, prompt, noise):
        return features[:, :2].softmax(1)


def test_a_method_that_breaks_its_contract_is_explained(few, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "mine", Unprompted)
    with pytest.raises(DiffosegError, match=r"returned \(1, 2, 16, 16\), but \(16, 2, 16, 16\)"):
        train(few, tmp_path / "one", preset="mine")
    monkeypatch.setattr(
        Unprompted, "sample", lambda _, f, __, n: torch.rand(len(n.quantiles), 2, 16, 16)
    )
    with pytest.raises(DiffosegError, match=r"self\.prompted"):
        train(few, tmp_path / "two", preset="mine")


def test_a_layout_must_name_its_raters():
    with pytest.raises(DiffosegError, match="not named by rater"):
        diffoseg.data.CaseFiles("one", "image.png", ["ana.png"])


def test_a_transform_gets_each_patch_and_what_it_returns_is_learnt(few, tmp_path):
    shapes = []

    def noting(item):
        shapes.append((item["image"].shape, item["raters"].shape))
        return item

    plain = train(few, tmp_path / "plain")
    assert same(plain, train(few, tmp_path / "noted", transform=noting))
    assert shapes == [((1, 16, 16), (4, 16, 16))] * 20
    assert not same(plain, train(few, tmp_path / "changed", transform=[noisy]))


@pytest.mark.parametrize("moment", [(1, 3), (2, 1)])
def test_a_run_with_a_random_transform_resumes_exactly_and_only_with_it(few, tmp_path, moment):
    states = random.getstate(), torch.get_rng_state()
    whole = train(few, tmp_path / "whole", transform=random_transform())
    assert states[0] == random.getstate() and torch.equal(states[1], torch.get_rng_state())
    with pytest.raises(SystemExit):
        train(
            few,
            tmp_path / "run",
            transform=random_transform(),
            handlers=[before(*moment, sys.exit)],
        )
    with pytest.raises(
        DiffosegError, match=r"transform=RandRotated\+RandAugmentd\+noisy, not None"
    ):
        train(few, tmp_path / "run", resume=True)
    changed = random_transform()
    changed.transforms[0].prob = 0.01
    with pytest.raises(DiffosegError, match="is not as it was"):
        train(few, tmp_path / "run", resume=True, transform=changed)
    counted = []
    counter = On(lambda engine: counted.append(engine.state.iteration))
    resumed = train(
        few, tmp_path / "run", resume=True, transform=random_transform(), handlers=[counter]
    )
    assert same(whole, resumed)
    assert counted == list(range(4 if moment[0] == 1 else 10, 11))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": transforms.RandRotated(KEYS, 0.5, prob=1)}, 'mode="nearest"'),
        ({"transform": transforms.Resized("image", (8, 8))}, r"into \(1, 8, 8\), and masks"),
        ({"transform": transforms.CenterSpatialCropd(KEYS, 12)}, "multiple of 8"),
        ({"transform": lambda item: item["image"]}, "returned a MetaTensor"),
        ({"transform": transforms.RandFlip(prob=1)}, "takes one patch as"),
        ({"transform": transforms.Flipd(["image", "label"])}, r'(?s)label.*"raters"'),
        ({"transform": transforms.RandFlipd}, "is not a transform"),
        ({"handlers": [print]}, r"attach\(engine\)"),
    ],
)
def test_a_bad_part_is_explained_and_leaves_nothing(few, tmp_path, options, message):
    with pytest.raises(DiffosegError, match=message):
        train(few, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("split", [None, "train"])
def test_a_dataset_trains_as_its_path_and_settings_do(few, tmp_path, split):
    reading = {"data.raters": "tight,halo"}
    model = train(MultiRaterDataset(few, split, overrides=reading), tmp_path / "dataset")
    assert model.raters == ["tight", "halo"]
    assert same(model, train(few, tmp_path / "path", reading))


def test_a_slice_of_a_dataset_trains_on_its_cases_alone(few, tmp_path):
    model = train(MultiRaterDataset(few, "train")[1:3], tmp_path)
    assert [n for n in range(9) if f"phantom000{n}" in model.training_patients] == [1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: MultiRaterDataset(data, "test"), "no case of the train split"),
        (lambda data: MultiRaterDataset(data, transform=noisy), "as transform="),
        (lambda data: [{"image": data}], "data is a list"),
    ],
)
def test_a_dataset_that_cannot_be_honoured_is_refused(few, tmp_path, make, message):
    with pytest.raises(DiffosegError, match=message):
        train(make(few), tmp_path)
