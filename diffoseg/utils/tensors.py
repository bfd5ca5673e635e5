"""Reading PyTorch's files."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from diffoseg.utils.errors import DiffosegError

_OLDER_FORMAT = b"\x80\x02\x8a\x0a"


def load_tensors(path: Path, fix: str) -> dict[str, Any]:
    """Without running any code."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        # Before 2.6, PyTorch could be made to run code by a file in its older format.
        if start == _OLDER_FORMAT:
            cause = "is in PyTorch's older format, and loading that could run code."
            raise DiffosegError(cause, f"If you trust it, load it and save it again. {fix}", path)
        # PyTorch writes checksums but does not check them.
        with zipfile.ZipFile(path) as archive:
            intact = start == b"PK\x03\x04" and archive.testzip() is None
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError  # TorchScript is code.
        content = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except OSError as error:
        raise DiffosegError(f"cannot be read ({error.strerror}).", fix, path) from None
    except pickle.UnpicklingError:
        cause = "holds Python objects as well as tensors, and loading those could run code."
        raise DiffosegError(cause, fix, path) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError):
        content = None
    if not isinstance(content, dict):
        raise DiffosegError("is damaged or cut short.", fix, path)
    return content
