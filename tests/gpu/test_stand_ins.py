"""Choices that depend on hardware, tested with stand-ins for it."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from diffoseg import DiffosegError
from diffoseg.config.training import TrainSettings
from diffoseg.training.optimiser import Optimiser
from diffoseg.utils import distributed
from diffoseg.utils.console import log
from diffoseg.utils.devices import choose_device, has_fast_bfloat16, in_fast_layout


def test_a_gpu_that_is_counted_but_unusable_gives_way_to_the_cpu(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nMore")

    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", broken)
    assert choose_device().type == "cpu"
    assert "driver on your system is too old" in warnings[0]
    with pytest.raises(DiffosegError, match="too old"):
        choose_device("cuda")


def test_mps_is_used_only_by_name_and_never_channels_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (choose_device().type, choose_device("mps").type) == ("cpu", "mps")
    batch = in_fast_layout(torch.zeros(2, 3, 4, 5))
    on_mps = SimpleNamespace(device=torch.device("mps"), contiguous=batch.contiguous, ndim=4)
    assert not batch.is_contiguous()
    assert in_fast_layout(on_mps).is_contiguous()


def test_an_older_pytorch_trains_in_float32_on_the_cpu(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert not has_fast_bfloat16(torch.device("cpu"))


@pytest.mark.parametrize(("nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(monkeypatch, nccl, backend):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    assert distributed._backend(torch.device("cuda")) == backend


def test_adam_resumes_in_another_layout_and_with_its_own_kernels():
    def start(layout):
        torch.manual_seed(0)
        network = torch.nn.Conv2d(3, 4, 3).to(memory_format=layout)
        return network, Optimiser(network, TrainSettings(optimiser="adam"))

    def step(network, optimiser):
        network.zero_grad()
        network(torch.linspace(-1, 1, 75).view(1, 3, 5, 5)).square().sum().backward()
        optimiser.step(0.01)

    first, second = start(torch.channels_last), start(torch.contiguous_format)
    step(*first)
    state = first[1].state_dict()
    state["adam"]["param_groups"][0]["fused"] = False
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(deepcopy(state))
    step(*first)
    step(*second)
    assert second[1].param_groups[0]["fused"]
    torch.testing.assert_close(first[0].weight, second[0].weight)
