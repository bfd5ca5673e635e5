"""What a bundle's configs name, beside the parts of the pipeline."""

from diffoseg.workflows.engines import Evaluator, LazyDataset, Predictor, Trainer
from diffoseg.workflows.overrides import initialize, run

__all__ = ["Evaluator", "LazyDataset", "Predictor", "Trainer", "initialize", "run"]
