"""Training and sampling on a CUDA device. Skipped without one."""

import logging
import signal

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.bundle.record import read_record
from diffoseg.data import write_phantoms
from diffoseg.data.phantoms import make_phantom
from tests.training.handlers import On, before

pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    return diffoseg.train(phantoms, tmp_path_factory.mktemp("cuda"), iterations=400)


@pytest.fixture(scope="module")
def unseen():
    cases = [make_phantom(index, seed=9, shape=(32, 32)) for index in range(24)]
    raters = [np.stack([case.masks[name] for name in sorted(case.masks)]) for case in cases]
    return torch.tensor(np.stack([case.image for case in cases])), torch.tensor(np.stack(raters))


def test_a_model_learns_in_mixed_precision_and_channels_last(model, unseen):
    images, raters = unseen
    stage = read_record(model.path).stages[0]
    native = torch.cuda.get_device_capability() >= (8, 0)
    assert (stage["device"], stage["precision"]) == ("cuda", "bfloat16" if native else "float32")
    assert model.network.encoder.up[0][0].weight.is_contiguous(memory_format=torch.channels_last)
    majority = raters.float().mean(1, keepdim=True) >= 0.5
    ged = metrics.ged(model.sample(images), raters).mean()
    assert ged < metrics.ged(majority, raters).mean() / 2


def test_masks_stay_on_the_images_device_and_follow_the_seed(model, unseen):
    images, raters = (part[:4].cuda() for part in unseen)
    state = torch.cuda.get_rng_state()
    masks = model.sample(images, seed=1)
    assert masks.is_cuda
    assert torch.equal(masks, model.sample(images, seed=1))
    assert not torch.equal(masks, model.sample(images, seed=2))
    assert torch.equal(state, torch.cuda.get_rng_state())
    torch.testing.assert_close(
        metrics.ged(masks, raters).cpu(), metrics.ged(masks.cpu(), raters.cpu())
    )


@pytest.mark.parametrize("given", [False, True])
def test_the_same_weights_draw_the_same_outline_on_a_cpu(model, unseen, given):
    images, raters = unseen
    options = {"rater": "generous"} | (
        {"given": raters[:, 3], "given_by": "tight"} if given else {}
    )
    there = model.segment(images, **options)
    here = diffoseg.load(model.path, device="cpu").segment(images, **options)
    assert metrics.rater_dice(there[:, None], here[:, None]).mean() > 0.97


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("fast", {"input.position": "centre", "consensus.law": "dirichlet"}),
        ("paper", {"diffusion.steps": 2}),
        ("unet", {}),
        ("prob-unet", {}),
    ],
)
def test_no_iteration_waits_for_the_device(phantoms, tmp_path, request, preset, overrides):
    strict = []

    def forbid_waiting(engine):
        if engine.budget.done:
            strict.append(engine.stage)
            torch.cuda.set_sync_debug_mode("error")

    def allow_waiting(*_):
        torch.cuda.set_sync_debug_mode("default")

    request.addfinalizer(allow_waiting)
    handlers = [
        On(forbid_waiting, Events.ITERATION_STARTED),
        On(allow_waiting, IterationEvents.MODEL_COMPLETED),
    ]
    overrides = overrides | {"train.stage2_share": 0.5}
    diffoseg.train(
        phantoms, tmp_path, preset=preset, iterations=6, overrides=overrides, handlers=handlers
    )
    assert strict == [1, 1, 2, 2]


def test_a_volume_with_several_classes_trains_and_is_drawn(tmp_path):
    data = write_phantoms(tmp_path / "data", cases=6, shape=(16, 16, 16), num_classes=3)
    trained = diffoseg.train(
        data, tmp_path / "run", iterations=150, overrides={"input.spatial_dims": 3}
    )
    image = make_phantom(0, seed=9, shape=(16, 16, 16), num_classes=3).image
    assert trained.sample(image[None]).unique().tolist() == [0, 1, 2]


def test_a_compiled_run_gives_weights_that_load_plainly(phantoms, tmp_path, unseen):
    settings = {"stage": 1, "iterations": 150, "overrides": {"train.compile": True}}
    diffoseg.train(phantoms, tmp_path, **settings)
    images, raters = unseen
    assert metrics.ged(diffoseg.load(tmp_path, device="cpu").sample(images), raters).mean() < 0.25


def test_an_interrupted_run_resumes(phantoms, tmp_path, caplog):
    interrupt = before(1, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        diffoseg.train(phantoms, tmp_path, iterations=10, handlers=[interrupt])
    with caplog.at_level(logging.INFO, "diffoseg"):
        assert diffoseg.train(phantoms, tmp_path, resume=True).raters
    assert "Resuming stage 1 after iteration 4" in caplog.text


def test_running_out_of_memory_names_the_setting(phantoms, tmp_path):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:
        with pytest.raises(DiffosegError, match=r"out of memory.*\n.*train\.batch_size"):
            diffoseg.train(phantoms, tmp_path, iterations=2, overrides={"train.batch_size": 4096})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
