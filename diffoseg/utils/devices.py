"""Choosing the device and its fastest precision, and living within its memory."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

DeviceName = str | torch.device | None

# M_MMAP_THRESHOLD, at the most that glibc itself raises it to, and M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = {-3: 2**25, -1: 2**28}
_CPU_BATCH_BYTES, _LARGEST_FACTOR = 2**31, 32


def choose_device(name: DeviceName = None) -> torch.device:
    """The named device, or else the first CUDA GPU if it works, or else the CPU.

    Apple's MPS is used only by name, because PyTorch has reported faults there.
    """
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cpu"]
    present += ["mps:0"] if torch.backends.mps.is_available() else []
    wanted = present[0] if name is None else str(name)
    device = next((d for d in present if wanted in (d, d.removesuffix(":0"))), None)
    if device is None:
        fix = f"Choose from: {', '.join(present)}."
        raise DiffosegError(f"there is no device {wanted!r} here.", fix)
    if device.startswith("cuda") and (reason := _why_unusable(device)):
        cause = f"{device} cannot be used ({reason})."
        if name is not None:
            raise DiffosegError(cause, "Check the driver and PyTorch's build, or use --device cpu.")
        log.warning(f"{cause} Running on the CPU.")
        return torch.device("cpu")
    return torch.device(device)


def _why_unusable(device: str) -> str | None:
    """A GPU is counted even if its driver is too old, or PyTorch has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        # Older releases of PyTorch cannot tell, and so get float32.
        features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return False


def batch_factor(device: torch.device) -> int:
    """How many of a CPU's batches the device takes at once.

    It goes by all the memory and not by what is free, so that results do not follow other jobs.
    """
    if device.type != "cuda":
        return 1
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(max(memory // _CPU_BATCH_BYTES, 1), _LARGEST_FACTOR)


def keep_freed_memory() -> None:
    """glibc hands each iteration's maps back to the system, which must then clear them again."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def in_fast_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A batch or a kernel as channels-last, except on MPS, whose batch norm has a fault with it."""
    # Older ONNX exporters cannot trace the 3-D layout.
    if tensor.device.type == "mps" or (tensor.ndim == 5 and torch.jit.is_tracing()):
        return tensor.contiguous()
    layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    # One channel counts as being in both layouts, and a convolution then chooses the slower.
    if tensor.shape[1] == 1:
        return tensor.clone(memory_format=layout)
    return tensor.contiguous(memory_format=layout)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on `device` that the host does not wait for."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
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
