"""A user's method, transform and metrics reach every row, and the check of a resume."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from monai.networks.layers import Conv
from monai.transforms import Compose, RandAxisFlipd, RandShiftIntensityd
from torch.nn import functional

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import write_phantoms
from diffoseg.networks import EncoderNetwork, TrainingOutput, register_method, setting
from diffoseg.training.own_code import code_digest

SMALL = {"train.batch_size": 2, "network.width": 4}
SETTINGS = SimpleNamespace(offset=0.0)


class Noisy(EncoderNetwork):
    class Settings(EncoderNetwork.Settings):
        spread: float = setting(1.0, "The deviation of the noise in the logits")

    def __init__(self, options):
        super().__init__(options)
        self.head = Conv["conv", self.dims](self.width, self.num_classes, 1)

    def training_output(self, features, targets, count):
        logits = self.head(self.prompted(features, targets.prompt))
        return TrainingOutput(functional.cross_entropy(logits, targets.x_0[:, 0].long()))

    def sample(self, features, prompt, noise):
        logits = self.head(self.prompted(features, prompt))[:, None]
        shift = self.options.spread * noise.normal(self.num_classes, 1, 1)
        return (logits + shift).flatten(0, 1).softmax(1)


def shifted(patch):
    print("a patch")
    return patch | {"image": patch["image"] + SETTINGS.offset}


class Scaled:
    def __init__(self, factor):
        self.weights = torch.tensor([factor])

    def __call__(self, patch):
        return patch | {"image": patch["image"] * self.weights}


def constant(value):
    return lambda samples, raters: [value * samples.shape[1]]


@pytest.fixture
def benchmark(scratch):
    register_method("noisy")(Noisy)
    data = write_phantoms("data", cases=6, shape=(16, 16), raters=("tight", "generous"))
    return partial(diffoseg.benchmark, data, out="out", iterations=2, num_samples=2, device="cpu")


def test_own_parts_reach_every_row_and_the_resume(benchmark, scratch, capsys):
    diffoseg.raters("data", out="fused", write=["majority"])
    benchmark = partial(
        benchmark,
        preset=["unet", "noisy"],
        masks=["fused/majority"],
        transform=shifted,
        metrics={"count": constant(1)},
        overrides=SMALL | {"network.spread": 3},
    )
    results = benchmark()
    assert (
        capsys.readouterr().out.count("a patch") == 2 * 2 * 2
    )  # Methods, iterations and patches in a batch.
    assert diffoseg.load("out/runs/noisy").config.network.spread == 3
    assert "network.spread" not in diffoseg.load("out/runs/unet").config.flat()
    runs = results["independent"]["runs"]
    assert [run["metrics"]["count"]["mean"] for run in runs] == [2, 2, 1]
    assert [run["differences"]["count"]["mean"] for run in runs[1:]] == [0, -1]
    assert "count" in results["representative"]["measures"]
    for suffix in ("md", "csv", "tex"):
        assert "count" in (scratch / f"out/independent.{suffix}").read_text()

    for changed, key in [
        ({"overrides": SMALL | {"network.spread": 2}}, "network.spread"),
        ({"transform": None}, "transform"),
        ({"transform": RandAxisFlipd(["image", "raters"])}, "transform"),
    ]:
        with pytest.raises(DiffosegError, match=f"other data or settings: {key}"):
            benchmark(resume=True, **changed)
    again = benchmark(resume=True, representative=False, metrics={"count": constant(5)})
    assert [run["metrics"]["count"]["mean"] for run in again["independent"]["runs"]] == [10, 10, 5]
    assert "a patch" not in capsys.readouterr().out

    count = {"count": lambda samples, raters: [outside["value"]]}
    for value in (3, 4):
        outside = {"value": value}
        again = benchmark(resume=True, representative=False, metrics=count)
        assert again["independent"]["runs"][0]["metrics"]["count"]["mean"] == value
    for owner, name, value, key in [
        (SETTINGS, "offset", 0.5, "transform"),
        (Noisy, "sample", lambda self, features, prompt, noise: None, "the code of noisy"),
    ]:
        with pytest.MonkeyPatch.context() as changed:
            changed.setattr(owner, name, value)
            with pytest.raises(DiffosegError, match=f"other data or settings: {key}"):
                benchmark(resume=True)


def test_parts_that_cannot_work_are_refused_before_training(benchmark, scratch):
    with pytest.raises(DiffosegError, match=r"network\.spread would have no effect"):
        benchmark(preset=["unet"], overrides={"network.spread": 3})
    with pytest.raises(DiffosegError, match="cannot be called 'ged'"):
        benchmark(preset=["noisy"], metrics={"ged": constant(1)})
    assert not (scratch / "out").exists()


@pytest.mark.parametrize(
    "make",
    [
        constant,
        Scaled,
        lambda value: Scaled(value).__call__,
        lambda value: partial(pow, value),
        lambda value: [Compose([RandShiftIntensityd("image", offsets=value)])],
        lambda value: (lambda x: x + 1) if value == 1 else (lambda x: x - 1),
    ],
)
def test_a_part_is_known_by_its_code_and_arguments(make):
    assert code_digest(make(1)) == code_digest(make(1)) != code_digest(make(2))


def test_a_network_has_one_digest_in_every_process():
    code = "from tests.benchmarking.test_own_parts import *; print(code_digest([Noisy, shifted]))"
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed.strip() == code_digest([Noisy, shifted])


def test_an_option_that_a_part_does_not_read_may_change(monkeypatch):
    before = code_digest(shifted), code_digest(shifted, deep=False)
    monkeypatch.setattr(SETTINGS, "resume", True, raising=False)
    assert (code_digest(shifted), code_digest(shifted, deep=False)) == before
