"""How a model's input files are read."""

from diffoseg.data.options import DataOptions, data_options
from diffoseg.inference.model import Model
from diffoseg.utils.settings import Overrides


def reading_options(model: Model, overrides: Overrides | None) -> DataOptions:
    """The settings that the model was trained with, under `overrides`."""
    options, channels = data_options(overrides, model.config.data), model.spec.fingerprint.channels
    # With no masks beside a file, only the model can tell its channels from slices.
    if channels > 1 and options.channels is None and len(options.image) < 2:
        return options.updated({"channels": channels})
    return options
