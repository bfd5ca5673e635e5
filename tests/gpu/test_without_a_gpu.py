"""What can be checked of the GPU path anywhere.

PyTorch's meta device holds no values. So it refuses both a tensor left on the CPU, and any read
that would make the host wait for a GPU.
"""

from contextlib import nullcontext

import pytest
import torch

from diffoseg.config import preset_config
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import write_phantoms
from diffoseg.data.validation.survey import survey
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.chain import reverse_chain
from diffoseg.networks import build_network
from diffoseg.training.budget import Budget
from diffoseg.training.cache import CaseCache
from diffoseg.training.derived_settings import derive_spec
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.distributed import DistributedContext
from tests.diffusion.test_noise import noise_at
from tests.training.handlers import On

META = torch.device("meta")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return open_data(write_phantoms(tmp_path_factory.mktemp("data"), cases=3, shape=(16, 16)))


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
    cohort, tmp_path, monkeypatch, preset, overrides, prompts
):
    # Neither of these exists for the meta device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)
    config = preset_config(preset).updated(overrides | {"train.batch_size": 2})
    spec = derive_spec(config, cohort, survey(cohort))
    store = CaseCache(cohort.select("train"), spec, tmp_path, 2**30)
    network = build_network(**spec.network_arguments(prompts=prompts))
    trainer = MultiRaterTrainer([On(lambda engine: engine.terminate())])
    trainer.prepare_stage(network, store, spec, Budget(10, 0), DistributedContext(META))
    trainer.run_stage()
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
