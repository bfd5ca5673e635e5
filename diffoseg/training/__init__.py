"""From a data set to a run folder.

`train` makes a `TrainingRun`, which decides what is learnt from what. The `Trainer` runs its
stages, and keeps checkpoints in its `RunFolder`.
"""

from diffoseg.training.handlers import CurveHandler, GEDValidationHandler

__all__ = ["CurveHandler", "GEDValidationHandler"]
