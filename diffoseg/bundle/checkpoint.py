"""Files of tensors, written whole and read without running any code."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from diffoseg.data.digests import digest_of
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import atomic


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())


def load_tensors(path: Path, fix: str) -> dict[str, Any]:
    try:
        # PyTorch writes checksums but does not check them.
        with path.open("rb") as file, zipfile.ZipFile(path) as archive:
            # Before 2.6, PyTorch could be made to run code by a file in its older format.
            intact = file.read(4) == b"PK\x03\x04" and archive.testzip() is None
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


def weights_digest(network: torch.nn.Module) -> str:
    return digest_of(*(tensor.cpu().numpy() for tensor in network.state_dict().values()))
