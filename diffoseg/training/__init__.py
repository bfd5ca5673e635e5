"""From a data set to a run folder."""

from diffoseg.training.handlers.curve import CurveHandler
from diffoseg.training.handlers.validation import GEDValidationHandler

__all__ = ["CurveHandler", "GEDValidationHandler"]
