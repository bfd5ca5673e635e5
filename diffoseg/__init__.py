"""Multi-rater medical image segmentation with categorical diffusion."""

from importlib import import_module
from typing import Any

from diffoseg.utils.errors import DiffosegError

__version__ = "0.1.0"

# Imported on first use, so that `diffoseg --help` does not wait for PyTorch.
_HOMES = {
    "Model": "diffoseg.model",
    "benchmark": "diffoseg.benchmarking.benchmark",
    "adapt": "diffoseg.adaptation.adapt",
    "augment": "diffoseg.counterfactuals.augment",
    "calibrate": "diffoseg.reviewing.calibrate",
    "check": "diffoseg.commands.check",
    "compare": "diffoseg.scoring.compare",
    "consensus_target": "diffoseg.consensus",
    "demo": "diffoseg.commands.demo",
    "evaluate": "diffoseg.scoring.evaluate",
    "fill": "diffoseg.commands.fill",
    "generator": "diffoseg.counterfactuals.generator",
    "load": "diffoseg.loading",
    "measure": "diffoseg.nodules.measure",
    "predict": "diffoseg.commands.predict",
    "prepare": "diffoseg.commands.prepare",
    "protocol": "diffoseg.benchmarking.protocol",
    "raters": "diffoseg.agreement.raters",
    "reports": "diffoseg.report_scoring.reports",
    "review": "diffoseg.reviewing.review",
    "score": "diffoseg.scoring.score",
    "scorer": "diffoseg.report_scoring.training",
    "train": "diffoseg.training",
    "triage": "diffoseg.commands.triage",
}
_SUBPACKAGES = ("data", "diffusion", "inferers", "losses", "metrics", "networks", "transforms")

__all__ = ["DiffosegError", *_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"diffoseg.{name}")
    raise AttributeError(f"module 'diffoseg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
