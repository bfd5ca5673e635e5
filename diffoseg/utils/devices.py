"""Choosing the device and its fastest precision, and living within its memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from diffoseg.utils.errors import DiffosegError

DeviceName = str | torch.device | None


def choose_device(name: DeviceName = None) -> torch.device:
    """The named device, or else CUDA, MPS or the CPU, in that order."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps:0"] if torch.backends.mps.is_available() else []
    present += ["cpu"]
    wanted = present[0] if name is None else str(name)
    for device in present:
        if wanted in (device, device.removesuffix(":0")):
            return torch.device(device)
    raise DiffosegError(
        f"there is no device {wanted!r} here.", f"Choose from: {', '.join(present)}."
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return False


def channels_last(spatial_dims: int) -> torch.memory_format:
    return torch.channels_last if spatial_dims == 2 else torch.channels_last_3d


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on `device` that the host does not wait for."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def advising_on_memory(device: torch.device, fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception of its own.
        said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise DiffosegError(f"{device} ran out of memory.", fix) from None
