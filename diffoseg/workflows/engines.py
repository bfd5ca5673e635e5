"""`predict`, `evaluate` and `train` as MONAI engines, on the parts that a bundle's config gives."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from monai import engines
from monai.data import Dataset
from monai.transforms import Compose

from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, Record, model_folder
from diffoseg.bundle.spec import NPC_PRESET, ModelSpec, npc_spec
from diffoseg.commands.predict import write_predictions
from diffoseg.config import Config
from diffoseg.data.items import MultiRaterDataset
from diffoseg.data.opening import DataSource, open_inputs
from diffoseg.data.options import data_settings
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.schedules import TIMESTEPS
from diffoseg.evaluation.per_case import ScoringOptions
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.loading import has_prompts, read_model, with_weights
from diffoseg.losses import CategoricalDiffusionLoss
from diffoseg.model import Model
from diffoseg.networks.backbones import is_users
from diffoseg.prediction.writer import PredictionWriter
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.evaluate import score_model
from diffoseg.training import GEDValidationHandler, trainer
from diffoseg.training.run import TrainingRun
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.transforms import LoadCased, RandAugmentd
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import choose_device
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.workflows import overrides

_TRAINING_OPTIONS = dict.fromkeys(("minutes", "iterations", "seed", "init", "preset"))
_TRAINING_OPTIONS |= {"resume": False, "max_epochs": 2}


class LazyDataset(Dataset):
    """The cases under the path `data`, which opens on first use: MONAI's tools have none to give.

    Args:
        masks: Give `transform` the items of `MultiRaterDataset`, and not {"image": case}.

    Example:
        >>> from diffoseg.workflows import LazyDataset
        >>> LazyDataset("diffoseg-demo/phantoms", masks=True)[0]["raters"].shape
        torch.Size([4, 32, 32])
    """

    def __init__(
        self, data: StrPath, transform: Callable | None = None, masks: bool = False
    ) -> None:
        self.path = overrides.typed("dataset_dir", data)
        self.masks = overrides.typed("masks", masks)
        if not (transform is None or callable(transform)):
            fix = "To have none, set its transforms to []."
            raise DiffosegError(f"the dataset's transform is {transform!r}.", fix)
        self.transform: Any = Compose() if transform is None else transform

    @cached_property
    def data(self) -> Any:  # type: ignore[override]
        if self.masks:
            return MultiRaterDataset(self.path)
        return [{"image": entry} for entry in open_inputs(self.path, self.loader().options)]

    def steps(self) -> list[Any]:
        transform = self.transform
        return list(transform.transforms) if type(transform) is Compose else [transform]

    def loader(self) -> LoadCased:
        first = next(iter(self.steps()), None)
        if not (isinstance(first, LoadCased) and first.image_only and first.keys == ("image",)):
            raise DiffosegError(
                "the preprocessing does not start with LoadCased(keys='image', image_only=true).",
                "Keep that first. Other readers give other axes than the model was trained on.",
            )
        return first


def _checked_dataset(dataset: object, *, masks: bool) -> LazyDataset:
    if not isinstance(dataset, LazyDataset):
        raise DiffosegError(
            f"the dataset is a {type(dataset).__name__}, whose cases diffoseg cannot find.",
            "Keep the bundle's own dataset, and give the data as dataset_dir.",
        )
    if dataset.masks != masks:
        raise DiffosegError("only training's dataset has masks.", "Leave dataset#masks as it is.")
    return dataset


def _checked_scheduler(scheduler: object) -> CategoricalScheduler:
    if isinstance(scheduler, CategoricalScheduler) and scheduler.num_train_timesteps == TIMESTEPS:
        return scheduler
    raise DiffosegError(
        f"diffoseg's networks need a CategoricalScheduler of {TIMESTEPS} timesteps.",
        "Override its schedule or its levels. For fewer sampling steps, override steps.",
    )


class _BundleEvaluator(engines.Evaluator):
    """An iteration is one case. Nothing is read until `run`."""

    config_name: str
    own_options: tuple[str, ...]

    def __init__(
        self,
        *,
        dataset: Any,
        network: Any,
        inferer: Any,
        postprocessing: Callable | None,
        val_handlers: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        super().__init__("cpu", (), val_handlers=val_handlers, decollate=False)
        self.dataset, self.network, self.inferer = dataset, network, inferer
        self.postprocessing = postprocessing or dict
        self.options = overrides.typed_options(options, dict.fromkeys(self.own_options))
        self._config = overrides.CallingConfig()

    def _assembled(self) -> tuple[Model, Sampling, dict[str, Any]]:
        """The bundle's weights in the config's parts, how to sample, and how to read the data."""
        folder = model_folder(self.options.bundle_root)
        record, weights = read_model(folder)
        prompts = has_prompts(weights)
        own = workflow_configs(record.spec, prompts=prompts)[CONFIGS[self.config_name]]
        self._config.refuse_unread(own)
        network, dataset = self.network, _checked_dataset(self.dataset, masks=False)
        shown = self._config.network_settings(network, own["network_def"])
        stored = overrides.model_values(record.spec, prompts=prompts)
        for key, value in overrides.changed_settings(shown, stored).items():
            if not (key == "network.backbone" and is_users(stored[key])):
                raise DiffosegError(
                    f"its weights are those of a network with {key}={stored.get(key)}, but "
                    f"network_def has {value}.",
                    "To change the network, train one with train.json.",
                    folder / RECORD,
                )
        if not isinstance(inferer := self.inferer, CategoricalDiffusionInferer):
            raise DiffosegError(
                f"the inferer is a {type(inferer).__name__}, which draws no samples.",
                "Use diffoseg.inferers.CategoricalDiffusionInferer, or a subclass of it.",
            )
        _checked_scheduler(inferer.scheduler)
        self.state.device = choose_device(self.options.device)
        model = with_weights(network, weights, record, folder, self.state.device)
        model.preprocessing, model.inferer = dataset.transform, inferer
        model.postprocessing = self.postprocessing
        seed = SEED if inferer.seed is None else inferer.seed
        sampling = Sampling(inferer.num_samples, inferer.representative, inferer.steps, seed)
        reading = data_settings(dataset.loader().options) | (self.options.overrides or {})
        return model, sampling, reading

    def _loop(
        self, work: Callable[[Any], dict[str, Any]], cases: Iterable[Any], count: int
    ) -> None:
        self._work, self.data_loader, self.state.epoch_length = work, cases, count
        engines.Evaluator.run(self)

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        self.state.output = [self._work(batchdata)]
        self.fire_event(engines.IterationEvents.MODEL_COMPLETED)
        return self.state.output


class Predictor(_BundleEvaluator):
    """Writes what `diffoseg.predict` does. Each output has the case's "id" and "folder".

    Example:
        >>> from monai import bundle
        >>> root, case = "diffoseg-demo/run", "diffoseg-demo/phantoms/phantom0000"
        >>> folders = {"bundle_root": root, "dataset_dir": case, "output_dir": "masks"}
        >>> _ = bundle.run(config_file=f"{root}/configs/inference.json", **folders)
    """

    config_name, own_options = "inference", ("at", "rater")

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        (model, sampling, reading), options = self._assembled(), self.options
        writer = PredictionWriter.checked(model, sampling, options.rater)
        inputs, out = self.dataset.path, options.output_dir
        write_predictions(writer, inputs, options.at, out, reading, options.force, self._loop)


class Evaluator(_BundleEvaluator):
    """Writes what `diffoseg.evaluate` does. Each output has the case's "id" and "ged".

    Example:
        >>> from monai import bundle
        >>> root, data = "diffoseg-demo/run", "diffoseg-demo/phantoms"
        >>> folders = {"bundle_root": root, "dataset_dir": data, "output_dir": "scores"}
        >>> _ = bundle.run(config_file=f"{root}/configs/evaluate.json", num_samples=2, **folders)
    """

    config_name, own_options = "evaluate", ("split", "metrics")

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        model, sampling, reading = self._assembled()
        scores = score_model(
            model,
            self.dataset.path,
            self.options.output_dir,
            sampling,
            ScoringOptions(metrics=self.options.metrics),
            split=self.options.split,
            device=self.options.device,
            force=self.options.force,
            overrides=reading,
            loop=self._loop,
        )
        self.state.metrics = {name: score["mean"] for name, score in scores["metrics"].items()}


class Trainer(trainer.Trainer):
    """Writes what `diffoseg.train` does. Nothing is read until `run`.

    A network's channels and classes follow the data, and each stage has its own network. So a
    part's arguments become the settings of the same names, from which the run builds it and which
    it records. An argument that is no setting must keep its value, or have the one the data gives.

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
        self.options = overrides.typed_options(options, _TRAINING_OPTIONS)
        self._config = overrides.CallingConfig()
        self.state.max_epochs = self.options.max_epochs

    def run(self) -> None:  # type: ignore[override]
        options, (spec, prompts) = self.options, self._own_spec()
        self._config.refuse_unread(workflow_configs(spec, prompts=prompts)[CONFIGS["train"]])
        if options.max_epochs not in (1, 2):
            raise DiffosegError(
                f"max_epochs is {options.max_epochs!r}, but an epoch is a stage here.",
                "Give 1 or 2. For the length of training, override iterations or minutes.",
            )
        augmentation, transform = _split(_checked_dataset(self.dataset, masks=True))
        shown = self._shown(spec.network_arguments(prompts=prompts), augmentation)
        changed = overrides.changed_settings(shown, overrides.model_values(spec, prompts=prompts))
        keys = Config().known_keys()
        settings = {key: changed.pop(key) for key in keys if key in changed}
        overrides.refuse_two_values(settings, options.overrides, options.seed)
        folder = RunFolder(options.output_dir, force=options.force, resume=options.resume)
        # A preset leaves to the data what its bundle shows as a value.
        continues = options.init or (folder.resume and folder.has_checkpoint())
        own = spec.config.flat() if options.preset and not continues else {}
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
        if self.options.preset not in (None, NPC_PRESET):
            fix = "To train another method, run `diffoseg train` with --preset."
            raise DiffosegError("a bundle trains the network that it shows.", fix)
        if self.options.preset and not (folder / RECORD).is_file():
            return npc_spec(), True
        record, weights = read_model(folder)
        return record.spec, has_prompts(weights)

    def _shown(self, network: Mapping[str, Any], augmentation: RandAugmentd) -> dict[str, Any]:
        """The parts' arguments, by their settings' keys."""
        shown = self._config.network_settings(self.network_def, network)
        if type(scheduler := _checked_scheduler(self.scheduler)) is not CategoricalScheduler:
            cause = f"the scheduler is a {type(scheduler).__name__}, which a model cannot store."
            raise DiffosegError(cause, "Override the arguments of CategoricalScheduler.")
        validators = (h for h in self.train_handlers if isinstance(h, GEDValidationHandler))
        for part in (self.loss_def, *(handler.inferer for handler in validators)):
            if getattr(part, "scheduler", scheduler) is not scheduler:
                name = type(part).__name__
                cause = f"the {name} has a scheduler of its own, and a model has one."
                raise DiffosegError(cause, "Give it @scheduler, and override that.")
        if type(self.loss_def) is CategoricalDiffusionLoss:
            shown["diffusion.loss"] = self.loss_def.kind
        shown |= overrides.scheduler_settings(scheduler)
        own = dict(augmentation.settings)
        # Whoever takes the whole augmentation away has not asked for another share.
        if own == dict(RandAugmentd().settings):
            del own["warped_share"]
        return shown | overrides.as_settings(own, "augment")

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
        needed = overrides.model_values(record.spec, prompts=True)
        for name, value in changed.items():
            if value != needed.get(name):
                cause = f"{name} is set to {value}, but this data needs {needed.get(name)}."
                raise DiffosegError(cause, "Leave it out: it follows the data.")
        if self._users_loss() and not record.config.method.diffuses:
            kind = record.config.network.kind
            cause = f"{kind} does not diffuse, so it has no use for this loss."
            raise DiffosegError(cause, "Leave the loss out.")


def _split(dataset: LazyDataset) -> tuple[RandAugmentd, Compose | None]:
    """The built-in augmentation, which runs on whole batches, and the transforms of a patch."""
    steps = dataset.steps()
    augmentation = next((step for step in steps if type(step) is RandAugmentd), RandAugmentd())
    others = copy.copy(dataset.transform) if type(dataset.transform) is Compose else Compose()
    others.transforms = tuple(step for step in steps if step is not augmentation)
    return augmentation, others if others.transforms else None
