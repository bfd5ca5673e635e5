"""What a bundle's configs name, beside the parts of the pipeline."""

from diffoseg.workflows.dataset import LazyDataset
from diffoseg.workflows.evaluators import Evaluator, Predictor
from diffoseg.workflows.overrides import initialize
from diffoseg.workflows.single_call import run
from diffoseg.workflows.trainer import Trainer

__all__ = ["Evaluator", "LazyDataset", "Predictor", "Trainer", "initialize", "run"]
