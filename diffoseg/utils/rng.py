"""Seeded randomness that leaves PyTorch's global state as it was."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def seed_of(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def seeded(*keys: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on `keys` alone. Different keys give unrelated streams.

    It lives on `device` if that is CUDA, and else on the CPU.
    """
    home = device if torch.device(device).type == "cuda" else "cpu"
    return torch.Generator(home).manual_seed(seed_of(*keys))


def uniform(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Numbers in [0, 1) on `device`, wherever the generator lives."""
    return torch.rand(shape, generator=generator, device=generator.device).to(device)


def pick(probabilities: Tensor, uniforms: Tensor, *, dim: int) -> Tensor:
    """The index along `dim` at which the cumulative probability first exceeds `uniforms`.

    That is a categorical draw. `uniforms` have the shape of the result, or broadcast to it.
    """
    cumulative = probabilities.cumsum(dim)
    leading, total = cumulative.split([cumulative.shape[dim] - 1, 1], dim)
    # Scaling by the total keeps rounding from ever picking a class of probability zero.
    return (leading <= (uniforms * total.squeeze(dim)).unsqueeze(dim)).sum(dim)


@contextmanager
def global_seed(*keys: object, device: torch.device) -> Iterator[None]:
    """Seed the layers that take no generator, such as dropout, and restore the state after."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for state in (
            torch.default_generator,
            *(torch.cuda.default_generators[g.index] for g in gpus),
        ):
            state.manual_seed(seed_of(*keys))
        yield


@contextmanager
def all_global_seeds(*keys: object, also: np.random.RandomState) -> Iterator[None]:
    """The same for a user's code on the host, which may draw from NumPy, `random` or `also`."""
    states = random.getstate(), np.random.get_state(), also.get_state()
    seed = seed_of(*keys)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    also.seed(seed >> 32)
    try:
        with global_seed(*keys, device=torch.device("cpu")):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        also.set_state(states[2])
