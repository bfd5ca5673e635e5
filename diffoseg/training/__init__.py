"""From a data set to a run folder.

`train` makes a `TrainingRun`, which decides what is learnt from what. The `Trainer` runs its
stages, and keeps checkpoints in its `RunFolder`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from monai.transforms import Compose

from diffoseg.data.opening import Data, DataSource
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory, stored_form
from diffoseg.training.handlers import CurveHandler, GEDValidationHandler
from diffoseg.training.run import TrainingRun
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.training.trainer import Trainer
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides

__all__ = ["CurveHandler", "GEDValidationHandler"]

_STAGES = {"1": (1,), "2": (2,), "both": (1, 2)}


def train(
    data: Data,
    out: StrPath,
    *,
    preset: str | None = None,
    stage: int | str = "both",
    minutes: float | None = None,
    iterations: int | None = None,
    seed: int | None = None,
    init: StrPath | Model | None = None,
    resume: bool = False,
    config: StrPath | None = None,
    overrides: Overrides | None = None,
    backbone: BackboneFactory | None = None,
    transform: Callable | Sequence[Callable] | None = None,
    handlers: Sequence[Any] = (),
    device: DeviceName = None,
    force: bool = False,
) -> Model:
    """Train on the train split of `data`, write the run folder `out`, and return the model.

    Under torchrun, every process makes this call, and they train one model together.

    Args:
        data: A path, or a `MultiRaterDataset`.
        preset: "fast" unless another is named.
        stage: 1, 2 or "both". Stage 2 continues from Stage I in `out`, or from `init`.
        minutes: The budget of the whole call, of which reading the data takes at most half.
        iterations: The budget of both stages together, in place of `minutes`.
        init: A model whose Stage I weights training starts from.
        resume: Continue an interrupted run in `out`, with the settings that it had.
        config: A YAML or JSON file of settings, or a run folder whose settings to reuse.
        overrides: Settings by dotted key, such as {"train.batch_size": 8}.
        backbone: Called with `spatial_dims`, `in_channels` and `out_channels`, it gives the
            module that turns images into features, in place of the default encoder.
        transform: A MONAI dictionary transform of one normalised patch, with "image" and "raters".
        handlers: Objects with `attach(engine)`, which see every iteration of both stages.

    Example:
        >>> model = diffoseg.train("diffoseg-demo/phantoms", "run", iterations=2)
        >>> "tight" in model.raters
        True
    """
    if str(stage) not in _STAGES:
        raise DiffosegError(f"stage is {stage!r}.", "Choose from: 1, 2, both.")
    source = DataSource.of(data)
    stored = None if backbone is None else stored_form(backbone)
    if isinstance(init, Model):
        backbone = backbone or init.network.options.user_backbone
    if isinstance(transform, Sequence):
        transform = Compose(transform)
    if transform is not None and (isinstance(transform, type) or not callable(transform)):
        cause = f"{transform!r} is not a transform."
        raise DiffosegError(cause, "Pass an object such as RandFlipd(['image', 'raters']).")
    own = handlers if isinstance(handlers, Sequence) else [handlers] if handlers else []
    trainer = Trainer([GEDValidationHandler(), CurveHandler(), *own])
    folder = RunFolder(out, force=force, resume=resume)
    given = GivenSettings(
        preset, config, overrides, minutes, iterations, seed, stored, source.settings
    )
    run = TrainingRun(source, folder, given, _STAGES[str(stage)], init, backbone, transform)
    trainer.fit(run, device)
    return load(folder.path, device=trainer.context.device, backbone=backbone)
