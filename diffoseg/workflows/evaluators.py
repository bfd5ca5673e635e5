"""`predict` and `evaluate` as MONAI evaluators, on the parts that a bundle's config gives."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from monai import engines

from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, model_folder
from diffoseg.commands.predict import write_predictions
from diffoseg.data.options import data_settings
from diffoseg.evaluation.per_case import ScoringOptions
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.model import Model, has_prompts, read_model, with_weights
from diffoseg.networks.backbones import is_users
from diffoseg.prediction.writer import PredictionWriter
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.evaluate import score_model
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import choose_device
from diffoseg.utils.errors import DiffosegError
from diffoseg.workflows import parts
from diffoseg.workflows.overrides import CallingConfig, typed_options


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
        self.options = typed_options(options, dict.fromkeys(self.own_options))
        self._config = CallingConfig()

    def _assembled(self) -> tuple[Model, Sampling, dict[str, Any]]:
        """The bundle's weights in the config's parts, how to sample, and how to read the data."""
        folder = model_folder(self.options.bundle_root)
        record, weights = read_model(folder)
        prompts = has_prompts(weights)
        own = workflow_configs(record.spec, prompts=prompts)[CONFIGS[self.config_name]]
        self._config.refuse_unread(own)
        network, dataset = self.network, parts.checked_dataset(self.dataset, masks=False)
        shown = parts.network_settings(network, own["network_def"], self._config)
        stored = parts.values(record.spec, prompts=prompts)
        for key, value in parts.changed(shown, stored).items():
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
        parts.checked_scheduler(inferer.scheduler)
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
