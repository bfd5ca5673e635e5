"""Reading multi-rater data in any supported layout."""

from importlib import import_module
from typing import Any

# Imported on first use, so that reading files does not wait for PyTorch.
_HOMES = {
    "CaseFiles": "diffoseg.data.case",
    "register_layout": "diffoseg.data.layouts.discovery",
    "MultiRaterDataset": "diffoseg.data.items",
    "write_phantoms": "diffoseg.data.phantoms",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'diffoseg.data' has no attribute {name!r}")
