"""Multi-rater medical image segmentation with categorical diffusion."""

from importlib import import_module
from typing import Any

from diffoseg.errors import DiffosegError

__version__ = "0.1.0"

# Imported on first use, so that `diffoseg --help` does not wait for PyTorch.
_HOMES = {
    "Model": "diffoseg.inference.model",
    "benchmark": "diffoseg.benchmarking.study",
    "adapt": "diffoseg.adaptation.adapting",
    "check": "diffoseg.data.checking",
    "compare": "diffoseg.evaluation.comparing",
    "consensus_target": "diffoseg.consensus.target",
    "demo": "diffoseg.training.demo",
    "evaluate": "diffoseg.evaluation.evaluating",
    "fill": "diffoseg.second_reads.filling",
    "load": "diffoseg.inference.loading",
    "predict": "diffoseg.inference.predicting",
    "prepare": "diffoseg.data.preparing",
    "protocol": "diffoseg.evaluation.protocols",
    "raters": "diffoseg.evaluation.panel",
    "score": "diffoseg.evaluation.scoring",
    "train": "diffoseg.training.run",
    "triage": "diffoseg.second_reads.triaging",
}
_SUBPACKAGES = ("data", "metrics", "transforms")

__all__ = ["DiffosegError", *_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"diffoseg.{name}")
    raise AttributeError(f"module 'diffoseg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
