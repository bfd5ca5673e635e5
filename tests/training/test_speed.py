"""What keeps training quick, counted and not timed."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import diffoseg
from diffoseg.data import opening, write_phantoms
from diffoseg.data.opening import open_data
from diffoseg.training.budget import Budget
from diffoseg.training.cases import read_once
from tests.training.handlers import On


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(
        tmp_path_factory.mktemp("data"), cases=6, shape=(48, 48), raters=("tight", "plain")
    )


def test_each_case_is_read_once(data, tmp_path, monkeypatch):
    plain, reads = opening.read_case, Counter()
    monkeypatch.setattr(
        opening, "read_case", lambda files, *rest: reads.update([files.id]) or plain(files, *rest)
    )
    diffoseg.train(data, tmp_path, stage=1, iterations=1, device="cpu")
    assert {reads[entry.id] for entry in open_data(data).select("train")} == {1}


def test_no_more_cases_are_kept_than_fit(data):
    cohort, reads = open_data(data), []
    entries = [
        replace(entry, load=lambda entry=entry: reads.append(entry.id) or entry.load())
        for entry in cohort.select("train")
    ]
    kept = read_once(replace(cohort, entries=entries), 2.5 * 48 * 48 * (4 + 2))
    assert all(entry.load().id == entry.id for entry in kept.entries * 2)
    assert len(reads) == 2 * len(entries) - 2


@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ({"minutes": 9}, [32] * 6 + [48] * 2),
        ({"iterations": 8}, [48] * 8),
        ({"minutes": 9, "overrides": {"train.patch_size": [48, 48]}}, [48] * 8),
    ],
)
def test_patches_start_small_against_the_clock(data, tmp_path, monkeypatch, options, sides):
    monkeypatch.setattr(Budget, "progress", property(lambda budget: budget.done / 8))
    seen = []
    note = On(lambda engine: seen.append(engine.state.batch["image"].shape[-1]))
    overrides = {"train.batch_size": 2} | options.get("overrides", {})
    options = options | {"overrides": overrides, "handlers": [note]}
    diffoseg.train(data, tmp_path, stage=1, device="cpu", **options)
    assert seen == sides


@pytest.mark.parametrize("stage", [1, 2])
def test_every_iteration_has_the_same_operations_and_shapes(data, tmp_path, stage):
    calls, iterations = [], []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append((function, [a.shape for a in args if isinstance(a, torch.Tensor)]))
            return function(*args, **(kwargs or {}))

    def note(engine):
        iterations.append(calls[:])
        calls.clear()

    options = {"device": "cpu", "overrides": {"train.batch_size": 2}}
    if stage == 2:
        diffoseg.train(data, tmp_path, stage=1, iterations=1, **options)
    with Shapes():
        diffoseg.train(data, tmp_path, stage=stage, iterations=6, handlers=[On(note)], **options)
    assert len(iterations[2]) > 100
    assert iterations[2] == iterations[3] == iterations[4]
