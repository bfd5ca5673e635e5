"""A model's spec, from the settings that were asked for and the training cases."""

from dataclasses import replace

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.config.dataset import DataSummary
from diffoseg.data.dataset import Dataset
from diffoseg.data.validation.survey import Survey
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.utils.errors import DiffosegError


def derive_spec(
    config: Config, cohort: Dataset, survey: Survey, backbone: BackboneFactory | None = None
) -> ModelSpec:
    """The spec of a new model."""
    data = DataSummary.of(cohort, survey, config.input.spatial_dims, backbone)
    return ModelSpec(config.derived(data), data.fingerprint)


def derive_continued_spec(
    config: Config, earlier: Model, cohort: Dataset, survey: Survey
) -> ModelSpec:
    """The spec of a model that starts from another one, on this data's raters."""
    had = earlier.config.flat()
    for section in ("input", "network", "diffusion"):
        if values := [
            f"{key} is {value}, not {had.get(key)}"
            for key, value in config.changes_from(earlier.config).items()
            if key.startswith(f"{section}.")
        ]:
            raise DiffosegError(
                f"the {section} settings differ from those of the model that training starts from "
                f"({'; '.join(values)}).",
                "Leave them out, or train a new model.",
            )
    known = earlier.spec.fingerprint
    if survey.channels != known.channels or not set(survey.labels) <= set(known.labels):
        raise DiffosegError(
            f"has {survey.channels} channel(s) and the labels {list(survey.labels)}, but the model "
            f"that training starts from has {known.channels} and {list(known.labels)}.",
            "Train a new model on this data.",
            cohort.path,
        )
    data = DataSummary.of(cohort, survey, earlier.spec.dims, earlier.network.options.user_backbone)
    fingerprint = known.model_copy(update={"raters": data.fingerprint.raters})
    return ModelSpec(config.derived(replace(data, fingerprint=fingerprint)), fingerprint)
