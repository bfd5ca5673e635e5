"""`train` as a MONAI trainer, on the parts that a bundle's config gives.

A network's channels and classes follow the data, and each stage has its own network. So a part's
arguments become the settings of the same names, from which the run builds it and which it records.
An argument that is no setting must keep its value, or have the one that the data gives it.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from monai.transforms import Compose

from diffoseg.bundle import pipeline
from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, Record, model_folder
from diffoseg.bundle.spec import ModelSpec, npc_spec
from diffoseg.config import Config
from diffoseg.data.opening import DataSource
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.losses import CategoricalDiffusionLoss
from diffoseg.model import has_prompts, read_model
from diffoseg.training import GEDValidationHandler, trainer
from diffoseg.training.run import TrainingRun
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.transforms import RandAugmentd
from diffoseg.utils.errors import DiffosegError
from diffoseg.workflows import parts
from diffoseg.workflows.overrides import CallingConfig, typed_options

_OPTIONS = dict.fromkeys(("minutes", "iterations", "seed", "init", "preset"))
_OPTIONS |= {"resume": False, "max_epochs": 2}


class Trainer(trainer.Trainer):
    """Writes what `diffoseg.train` does. Nothing is read until `run`.

    Args:
        options: The config's keys. `preset` is for a bundle with no weights. An epoch is a stage,
            so with `max_epochs=1` it trains Stage I alone.

    Example:
        >>> from monai import bundle
        >>> folders = {"bundle_root": "diffoseg-demo/run", "dataset_dir": "diffoseg-demo/phantoms"}
        >>> changes = {"network_def#width": 8, "iterations": 2, "output_dir": "narrow"}
        >>> _ = bundle.run(config_file="diffoseg-demo/run/configs/train.json", **folders, **changes)
        >>> diffoseg.load("narrow").config.network.width
        8
    """

    def __init__(
        self,
        *,
        dataset: Any,
        network: Any,
        scheduler: Any,
        loss: Any = None,
        train_handlers: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        super().__init__(train_handlers)
        self.dataset, self.network_def, self.scheduler = dataset, network, scheduler
        self.loss_def, self.train_handlers = loss, train_handlers
        self.options, self._config = typed_options(options, _OPTIONS), CallingConfig()
        self.state.max_epochs = self.options.max_epochs

    def run(self) -> None:  # type: ignore[override]
        options, (spec, prompts) = self.options, self._own_spec()
        self._config.refuse_unread(workflow_configs(spec, prompts=prompts)[CONFIGS["train"]])
        if options.max_epochs not in (1, 2):
            raise DiffosegError(
                f"max_epochs is {options.max_epochs!r}, but an epoch is a stage here.",
                "Give 1 or 2. For the length of training, override iterations or minutes.",
            )
        augmentation, transform = _split(parts.checked_dataset(self.dataset, masks=True))
        shown = self._shown(spec.network_arguments(prompts=prompts), augmentation)
        changed = parts.changed(shown, _values(spec, prompts))
        keys = Config().known_keys()
        settings = {key: changed.pop(key) for key in keys if key in changed}
        _refuse_two_values(settings, options.overrides, options.seed)
        folder = RunFolder(options.output_dir, force=options.force, resume=options.resume)
        # A preset leaves to the data what its bundle shows as a value.
        is_new = options.preset and not (
            options.init or (folder.resume and folder.has_checkpoint())
        )
        own = spec.config.flat() if is_new else {}
        given = GivenSettings(
            options.preset,
            None if options.preset else options.bundle_root,
            settings | (options.overrides or {}),
            *(options.minutes, options.iterations, options.seed),
            defaults={key: own[key] for key in shown if own.get(key) is not None},
        )
        run = TrainingRun(
            *(DataSource(self.dataset.path), folder, given, (1, 2)[: options.max_epochs]),
            *(options.init, self.network_def.options.user_backbone, transform, self._users_loss()),
            check=partial(self._check, changed),
        )
        self.fit(run, options.device)

    def _own_spec(self) -> tuple[ModelSpec, bool]:
        folder = model_folder(self.options.bundle_root)
        if self.options.preset and not (folder / RECORD).is_file():
            return npc_spec(), True
        record, weights = read_model(folder)
        return record.spec, has_prompts(weights)

    def _shown(self, network: Mapping[str, Any], augmentation: RandAugmentd) -> dict[str, Any]:
        """The parts' arguments, by their settings' keys."""
        shown = parts.network_settings(self.network_def, network, self._config)
        if type(scheduler := parts.checked_scheduler(self.scheduler)) is not CategoricalScheduler:
            cause = f"the scheduler is a {type(scheduler).__name__}, which a model cannot store."
            raise DiffosegError(cause, "Override the arguments of CategoricalScheduler.")
        validators = (h for h in self.train_handlers if isinstance(h, GEDValidationHandler))
        for part in (self.loss_def, *(handler.inferer for handler in validators)):
            if getattr(part, "scheduler", scheduler) is not scheduler:
                cause = (
                    f"the {type(part).__name__} has a scheduler of its own, and a model has one."
                )
                raise DiffosegError(cause, "Give it @scheduler, and override that.")
        if type(self.loss_def) is CategoricalDiffusionLoss:
            shown["diffusion.loss"] = self.loss_def.kind
        return (
            shown
            | _of_scheduler(scheduler)
            | parts.as_settings(dict(augmentation.settings), "augment")
        )

    def _users_loss(self) -> Any:
        """None for a loss that the settings describe whole."""
        loss = self.loss_def
        if loss is None or (type(loss) is CategoricalDiffusionLoss and loss.reduction == "none"):
            return None
        try:
            inspect.signature(getattr(loss, "forward", loss)).bind(*[None] * 4)
        except TypeError:
            raise DiffosegError(
                f"the loss is a {type(loss).__name__}, which does not take a denoiser's output.",
                "It must take (logits, label, noisy, timesteps), as CategoricalDiffusionLoss does.",
            ) from None
        return loss

    def _check(self, changed: Mapping[str, Any], record: Record) -> None:
        """Overrides of what the data decides, and a loss that the network does not use."""
        needed = _values(record.spec, prompts=True)
        for name, value in changed.items():
            if value != needed.get(name):
                cause = f"{name} is set to {value}, but this data needs {needed.get(name)}."
                raise DiffosegError(cause, "Leave it out: it follows the data.")
        if self._users_loss() and not record.config.method.diffuses:
            cause = (
                f"{record.config.network.kind} does not diffuse, so it has no use for this loss."
            )
            raise DiffosegError(cause, "Leave the loss out.")


def _of_scheduler(scheduler: CategoricalScheduler) -> dict[str, Any]:
    arguments = {
        name: getattr(scheduler, name) for name in inspect.signature(type(scheduler)).parameters
    }
    settings = parts.as_settings(arguments, "diffusion")
    return {key if "." in key else f"scheduler#{key}": value for key, value in settings.items()}


def _values(spec: ModelSpec, prompts: bool) -> dict[str, Any]:
    return _of_scheduler(pipeline.scheduler(spec).build()) | parts.values(spec, prompts=prompts)


def _split(dataset: parts.LazyDataset) -> tuple[RandAugmentd, Compose | None]:
    """The built-in augmentation, which runs on whole batches, and the transforms of a patch."""
    steps = dataset.steps()
    augmentation = next((step for step in steps if type(step) is RandAugmentd), RandAugmentd())
    others = copy.copy(dataset.transform) if type(dataset.transform) is Compose else Compose()
    others.transforms = tuple(step for step in steps if step is not augmentation)
    return augmentation, others if others.transforms else None


def _refuse_two_values(settings: Mapping[str, Any], overrides: Any, seed: int | None) -> None:
    asked = Config().updated(settings)
    both = asked.updated(overrides).updated({} if seed is None else {"seed": seed}).flat()
    for key, value in asked.flat().items():
        if key in settings and both.get(key) != value:
            cause = f"{key} is {value} in the config's parts, but {both.get(key)} in overrides."
            raise DiffosegError(cause, "Give one.")
