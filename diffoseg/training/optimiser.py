"""How weights change: Adam with Muon's orthogonal steps, and the moving average that is kept."""

import copy
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from diffoseg.config.training import TrainSettings

_MUON_RATE_FACTOR = 5
_MUON_MOMENTUM = 0.9
_FEWEST_CHANNELS = 16
# Muon's quintic, which drives every singular value to about 1 in five rounds.
_QUINTIC = (3.4445, -4.775, 2.0315)
# Rounding errors grow in the Gram matrix, so it is taken afresh between these.
_ROUNDS = (2, 3)


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U V^T for a matrix = U S V^T, by Newton-Schulz iteration on its small Gram matrix."""
    first, third, fifth = _QUINTIC
    x = matrix / (matrix.norm() + 1e-7)
    for rounds in _ROUNDS:
        gram, factors = x @ x.T, list[Tensor]()
        for _ in range(rounds):
            gram = factors[-1] @ gram @ factors[-1] if factors else gram
            factors.append(gram.addmm(gram, gram, beta=third, alpha=fifth))
            factors[-1].diagonal().add_(first)
        x = reduce(torch.matmul, factors) @ x
    return x


def _hidden_kernels(network: nn.Module) -> list[Tensor]:
    """Input and output layers are too narrow to count."""
    return [
        module.weight
        for module in network.modules()
        if isinstance(module, nn.Conv2d | nn.Conv3d)
        and min(module.in_channels, module.out_channels) >= _FEWEST_CHANNELS
        and module.weight[0, 0].numel() > 1
    ]


class Optimiser:
    """AdamW, and Muon for the hidden convolutions if the settings ask for it.

    PyTorch's own Muon takes no convolutions, and works in bfloat16, which most CPUs emulate.
    """

    def __init__(self, network: nn.Module, settings: TrainSettings) -> None:
        self._decay = settings.weight_decay
        self._kernels = _hidden_kernels(network) if settings.optimiser == "muon" else []
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        others = [p for p in network.parameters() if all(p is not k for k in self._kernels)]
        # Decay would pull the mixture components' thresholds, which are biases, together.
        groups = [
            {"params": [p for p in others if p.ndim > 1], "weight_decay": self._decay},
            {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0},
        ]
        fused = all(p.device.type in ("cpu", "cuda") for p in others)
        self._adam = torch.optim.AdamW(groups, fused=fused)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Where MONAI's handlers look for the learning rate."""
        return self._adam.param_groups

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        rate = _MUON_RATE_FACTOR * learning_rate
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            if kernel.grad is not None:
                momentum.lerp_(kernel.grad, 1 - _MUON_MOMENTUM)
                # The columns may come in any order, and channels last is how they lie in memory.
                direction = kernel.grad.lerp(momentum, _MUON_MOMENTUM).movedim(1, -1)
                step = orthogonalised(direction.flatten(1)).view(direction.shape).movedim(-1, 1)
                kernel.mul_(1 - rate * self._decay).sub_(step, alpha=rate)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The saved groups would bring back the other device's choice of fused kernels.
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]["state"]})
        # Fused kernels walk a parameter and its moments in memory order, so the layouts must agree.
        for parameter, moments in self._adam.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
        for own, saved in zip(self._momenta, state["momenta"], strict=True):
            own.copy_(saved)


class MovingAverage:
    """average <- d * average + (1 - d) * weights, with d = min(decay, (1 + t) / (10 + t)).

    The second term averages over about the last tenth of the run so far. With `decay` alone, a
    short run would keep mostly its random starting weights.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._decay = decay
        self._own, self._followed = (
            [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
            for net in (self.network, network)
        )

    def update(self, iteration: int) -> None:
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        torch._foreach_lerp_(self._own, self._followed, 1 - decay)
