"""What can be checked of the GPU path anywhere.

PyTorch's meta device holds no values. So it refuses both a tensor left on the CPU, and any read
that would make the host wait for a GPU.
"""

import sys
from contextlib import nullcontext

import pytest
import torch

import diffoseg
from diffoseg.data.phantoms import write_phantoms
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.chain import reverse_chain
from diffoseg.utils import distributed
from tests.diffusion.test_noise import noise_at
from tests.training.handlers import On

META = torch.device("meta")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=1, shape=(16, 16))


@pytest.mark.parametrize("prompts", [False, True])
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("fast", {"input.position": "centre", "consensus.law": "dirichlet", "augment.noise": 0.1}),
        ("paper", {}),
        ("unet", {}),
        ("prob-unet", {}),
    ],
)
def test_a_step_stays_on_the_device_and_never_waits_for_it(
    data, tmp_path, monkeypatch, preset, overrides, prompts
):
    options = {"preset": preset, "overrides": overrides | {"train.batch_size": 2}}
    if prompts:
        diffoseg.train(data, tmp_path, stage=1, iterations=1, device="cpu", **options)
    monkeypatch.setattr(distributed, "choose_device", lambda _: META)
    # Neither of these exists for the meta device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)
    options |= {
        "stage": 1 + prompts,
        "iterations": 10,
        "handlers": [On(lambda engine: sys.exit(engine))],
    }
    with pytest.raises(SystemExit) as stop:
        diffoseg.train(data, tmp_path, **options)
    trainer = stop.value.code
    network, spec = trainer.network, trainer.training_run.record.spec
    loss = trainer.state.output[0]["loss"]
    with pytest.raises(RuntimeError, match="meta"):
        float(loss)
    shape = (1, spec.network_arguments(prompts=False)["in_channels"], 16, 16)
    features = network.encode(torch.empty(shape, device=META))
    prompt = torch.empty(1, 4, device=META) if prompts else None
    chain = {"scheduler": CategoricalScheduler(), "alpha_bars": [0.1, 0.8]}
    noise = noise_at(torch.empty(3, device=META), (16, 16), **chain)
    if preset == "fast":  # Its `sample` waits once, to leave out the empty samples.
        drawn = reverse_chain(network.denoiser(features, prompt, noise.rater_quantiles), noise)
    else:
        drawn = network.sample(features, prompt, noise)
    assert drawn.shape == (3, 2, 16, 16)
