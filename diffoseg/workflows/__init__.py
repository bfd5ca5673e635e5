"""What a bundle's configs name, beside the parts of the pipeline."""

from diffoseg.workflows.evaluators import Evaluator, Predictor
from diffoseg.workflows.overrides import initialize, run
from diffoseg.workflows.parts import LazyDataset
from diffoseg.workflows.trainer import Trainer

__all__ = ["Evaluator", "LazyDataset", "Predictor", "Trainer", "initialize", "run"]
