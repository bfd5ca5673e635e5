"""Adam, with Muon's orthogonal steps for the hidden convolutions if the settings ask for them."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor, nn

from diffoseg.config.training import TrainSettings

_MUON_RATE_FACTOR = 5
_MUON_MOMENTUM = 0.9
_FEWEST_CHANNELS = 16
# Muon's quintic, which drives every singular value to about 1 in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """About U V^T for each matrix = U S V^T of a stack, by Newton-Schulz iteration.

    Rows and columns of zeros stay zeros and change nothing else, so smaller ones may be padded.
    """
    first, third, fifth = _QUINTIC
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x


class _Stack:
    """Kernels as the matrices of one tensor, so that a step is a few operations for them all."""

    def __init__(self, kernels: list[Tensor]) -> None:
        self.kernels = kernels
        shape = max(map(len, kernels)), max(kernel[0].numel() for kernel in kernels)
        self._matrices = kernels[0].new_zeros(len(kernels), *shape)
        # A kernel's columns may come in any order, and channels last is how they lie in memory.
        self.views = [
            matrix[: len(kernel), : kernel[0].numel()]
            .unflatten(1, (*kernel.shape[2:], kernel.shape[1]))
            .movedim(-1, 1)
            for matrix, kernel in zip(self._matrices, kernels, strict=True)
        ]

    def orthogonalise(self) -> None:
        self._matrices.copy_(orthogonalised(self._matrices))


def _stacks(kernels: list[Tensor]) -> list[_Stack]:
    """A GPU is better off with the padding of one stack, and a CPU with one for each height."""
    by_height = defaultdict(list)
    for kernel in kernels:
        by_height[len(kernel) if kernel.is_cpu else 0].append(kernel)
    return [_Stack(own) for own in by_height.values()]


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
        with torch.no_grad():
            self._stacks = _stacks(self._kernels)
        views = {k: v for s in self._stacks for k, v in zip(s.kernels, s.views, strict=True)}
        self._directions = [views[kernel] for kernel in self._kernels]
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
        moved = [n for n, kernel in enumerate(self._kernels) if kernel.grad is not None]
        if not moved:
            return
        kernels, momenta, directions = (
            [each[n] for n in moved] for each in (self._kernels, self._momenta, self._directions)
        )
        gradients = [cast(Tensor, kernel.grad) for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MUON_MOMENTUM)
        torch._foreach_copy_(directions, torch._foreach_lerp(gradients, momenta, _MUON_MOMENTUM))
        for stack in self._stacks:
            stack.orthogonalise()
        torch._foreach_mul_(kernels, 1 - rate * self._decay)
        torch._foreach_sub_(kernels, directions, alpha=rate)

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
