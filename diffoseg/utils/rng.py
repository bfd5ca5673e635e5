"""Seeded randomness that leaves PyTorch's global state as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def seeded(*keys: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on `keys` alone. Different keys give unrelated streams.

    It lives on `device` if that is CUDA, and else on the CPU.
    """
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    home = device if torch.device(device).type == "cuda" else "cpu"
    return torch.Generator(home).manual_seed(int.from_bytes(digest) >> 1)


def uniform(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Numbers in [0, 1) on `device`, wherever the generator lives."""
    return torch.rand(shape, generator=generator, device=generator.device).to(device)


def pick(probabilities: Tensor, levels: Tensor, *, dim: int) -> Tensor:
    """The index along `dim` at which the cumulative probability first exceeds `levels`.

    Uniform `levels` give a categorical draw. They have the shape of the result, or broadcast to it.
    """
    *leading, last = probabilities.unbind(dim)
    # Scaling by the total keeps rounding from ever picking a class of probability zero.
    total = sum(leading, torch.zeros_like(last)) + last
    threshold = levels * total
    index = torch.zeros_like(threshold, dtype=torch.long)
    cumulative = torch.zeros_like(last)
    for share in leading:
        cumulative = cumulative + share
        index += cumulative <= threshold
    return index


@contextmanager
def global_seed(*keys: object, device: torch.device) -> Iterator[None]:
    """Seed the layers that take no generator, such as dropout, and restore the state after."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for state in (
            torch.default_generator,
            *(torch.cuda.default_generators[g.index] for g in gpus),
        ):
            state.manual_seed(seeded(*keys).initial_seed())
        yield
