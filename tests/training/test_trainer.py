"""The trainer on a network that has nothing to do with masks."""

import signal
import sys

import pytest
import torch
from torch import nn

from diffoseg.config.training import TrainSettings
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.trainer import Stage, Trainer
from diffoseg.utils.rng import seeded
from tests.training.handlers import before


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.zeros(()))

    def forward(self, numbers, generator):
        return (self.factor * numbers - 2 * numbers).square().mean()


class DoublingRun:
    stages, seed = (1,), 0
    settings = TrainSettings(minutes=None, iterations=60, learning_rate=0.2, precision="float32")

    def __init__(self, path):
        self.folder, self.summaries = RunFolder(path, resume=True), []

    def prepare(self, context):
        self.checkpoint = self.folder.load() if self.folder.has_checkpoint() else None
        return True

    def plan(self):
        return "doubling"

    def stage(self, number, earlier, budget, context):
        def batch(key):
            return torch.randn(8, generator=seeded(*key))

        network = Doubling()
        return Stage(network, network, batch, network)

    def write(self, network):
        self.factor = network.factor.item()


def test_any_network_learns_within_a_budget_and_resumes_exactly(tmp_path):
    whole, stopped, resumed = (DoublingRun(tmp_path / name) for name in ("whole", "run", "run"))
    Trainer().fit(whole, "cpu")
    assert whole.factor == pytest.approx(2, abs=0.2)
    with pytest.raises(SystemExit):
        Trainer([before(1, 20, lambda: signal.raise_signal(signal.SIGTERM))]).fit(stopped, "cpu")
    Trainer([before(1, 20, sys.exit)]).fit(resumed, "cpu")
    assert (resumed.factor, resumed.summaries[0]["iterations"]) == (whole.factor, 60)
