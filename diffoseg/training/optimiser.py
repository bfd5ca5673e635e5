"""Adam, with Muon's orthogonal steps for the hidden convolutions if the settings ask for them."""

from typing import Any

import torch
from torch import Tensor, nn

from diffoseg.config import TrainSettings

_MUON_RATE_FACTOR = 5
_MUON_MOMENTUM = 0.9
_FEWEST_CHANNELS = 16
# Muon's quintic, which drives every singular value to about 1 in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U V^T, for matrix = U S V^T, by Newton-Schulz iteration."""
    first, third, fifth = _QUINTIC
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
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
    """PyTorch's own Muon takes no convolutions, and works in bfloat16, which most CPUs emulate."""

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
                ahead = kernel.grad.lerp(momentum, _MUON_MOMENTUM)
                direction = orthogonalised(ahead.flatten(1)).view(kernel.shape)
                kernel.mul_(1 - rate * self._decay).sub_(direction, alpha=rate)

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
