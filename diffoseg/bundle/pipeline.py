"""A model's parts, each as a class with its arguments.

The loaded model builds them, and the bundle's configs spell them out, so the two cannot differ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from monai.transforms import Compose

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config.input import has_views
from diffoseg.data.options import DataOptions, data_options
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.losses import CategoricalDiffusionLoss
from diffoseg.networks import build_network
from diffoseg.networks.backbones import BackboneFactory, is_users
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.transforms import (
    AddPositiond,
    AddPriord,
    CheckImaged,
    LoadCased,
    NormaliseIntensityd,
    Resampled,
    RestoreGridd,
)
from diffoseg.utils.errors import DiffosegError, unwrapped
from diffoseg.utils.settings import Overrides

_OF_MASKS_AND_SPLITS = (
    *("legend", "overlap", "threshold", "background", "align", "frame", "rank", "rename"),
    *("cases", "attributes", "patient", "allow_duplicates", "fold", "folds", "split_seed"),
)
_PLAIN = DataOptions()


class Part(NamedTuple):
    target: Callable[..., Any]
    arguments: dict[str, Any]

    def build(self, **changes: Any) -> Any:
        return self.target(**{name: _built(v) for name, v in (self.arguments | changes).items()})

    def config(self, **changes: Any) -> dict[str, Any]:
        """As MONAI's bundles write it, naming the class by its public path."""
        package = ".".join(self.target.__module__.split(".")[:2])
        arguments = {name: _config(v) for name, v in (self.arguments | changes).items()}
        return {"_target_": f"{package}.{self.target.__name__}", **arguments}


def _built(value: Any) -> Any:
    if isinstance(value, Part):
        return value.build()
    return [_built(each) for each in value] if isinstance(value, list) else value


def _config(value: Any) -> Any:
    if isinstance(value, Part):
        return value.config()
    return [_config(each) for each in value] if isinstance(value, list | tuple) else value


def reading_options(spec: ModelSpec, overrides: Overrides | None = None) -> DataOptions:
    """The `data.` settings that the model was trained with, under `overrides`."""
    options, channels = data_options(overrides, spec.config.data), spec.fingerprint.channels
    for key in _OF_MASKS_AND_SPLITS:
        if getattr(options, key) not in (getattr(spec.config.data, key), getattr(_PLAIN, key)):
            raise DiffosegError(
                f"data.{key} would have no effect, because this command reads every image that "
                "it is given, and no masks.",
                f"Leave data.{key} out.",
            )
    # With no masks beside a file, only the model can tell its channels from slices.
    if channels > 1 and options.channels is None and len(options.image) < 2:
        return options.updated({"channels": channels})
    return options


def preprocessing(spec: ModelSpec, *, position: bool = True) -> Part:
    """From {"image": path} to the network's input. Training adds the position to each patch."""
    settings, fingerprint, image = spec.config.input, spec.fingerprint, {"keys": "image"}
    reading = reading_options(spec)
    # No text of the user's goes into a config, because MONAI would evaluate some.
    numbers = reading.model_dump(include={"channels", "lidc"}, exclude_defaults=True)
    overrides = {f"data.{key}": value for key, value in numbers.items()}
    shape = {"channels": fingerprint.channels, "spatial_dims": spec.dims}
    intensities: dict[str, Any] = {
        "normalisation": settings.normalisation,
        "window": settings.window,
        "trained_range": fingerprint.intensities,
        "smallest_peak": fingerprint.smallest_peak,
        "scale_crops": fingerprint.profile.centred_crops,
    }
    if settings.channel_windows:
        intensities |= {"window": None, "channel_windows": settings.channel_windows}
    steps = [
        Part(LoadCased, {**image, "image_only": True, "overrides": overrides}),
        Part(CheckImaged, {**image, **shape, "largest_crop": spec.largest_crop}),
        Part(NormaliseIntensityd, {**image, **intensities}),
    ]
    if fingerprint.priors:
        steps.append(Part(AddPriord, {**image, "channels": fingerprint.priors}))
    if settings.spacing or settings.size:
        steps.append(Part(Resampled, settings.resampling(fingerprint)))
    if position and settings.position != "none":
        where = {"position": settings.position, "spatial_dims": spec.dims}
        steps.append(Part(AddPositiond, {**image, **where}))
    return Part(Compose, {"transforms": steps})


def postprocessing() -> Part:
    return Part(Compose, {"transforms": [Part(RestoreGridd, {"keys": "pred"})]})


def scheduler(spec: ModelSpec) -> Part:
    names = {"schedule", "lowest_level", "first_level"}
    settings = spec.config.diffusion.model_dump(include=names)
    return Part(CategoricalScheduler, {"num_classes": spec.num_classes, **settings})


def inferer(spec: ModelSpec) -> Part:
    arguments = {
        "scheduler": scheduler(spec),
        "steps": spec.config.diffusion.steps,
        "patch_size": spec.config.train.patch_size,
        "centred": spec.config.input.position == "centre",
        "image_channels": spec.fingerprint.channels,
    }
    if spec.config.input.views and has_views(spec.config):
        arguments["views"] = True
    return Part(CategoricalDiffusionInferer, arguments)


def loss(spec: ModelSpec) -> Part:
    arguments = {"scheduler": scheduler(spec), "kind": spec.config.diffusion.loss}
    return Part(CategoricalDiffusionLoss, {**arguments, "reduction": "none"})


def new_network(
    spec: ModelSpec, backbone: BackboneFactory | None = None, *, prompts: bool
) -> MultiRaterNetwork:
    """Untrained. `backbone` stands in for one of the user's own, of which only a name is kept."""
    arguments = spec.network_arguments(prompts=prompts)
    if backbone is not None and is_users(arguments["backbone"]):
        arguments["backbone"] = backbone
    return build_network(**arguments, seed=spec.config.seed)


def transformed(transform: Callable[[Any], Any], item: dict[str, Any]) -> Any:
    """`transform(item)`, with bad input raised as itself and not inside MONAI's own error."""
    try:
        return transform(item)
    except RuntimeError as error:
        if isinstance(cause := unwrapped(error), DiffosegError):
            raise cause from None
        raise
