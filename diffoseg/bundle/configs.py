"""The configs that MONAI runs, which spell out a model's pipeline.

MONAI evaluates config strings that start with $, @ or %. So no text of the user's goes into them:
rater names and patient ids stay in the model's own record.
"""

from typing import Any

from monai.transforms import Compose

from diffoseg.bundle import pipeline
from diffoseg.bundle.pipeline import Part
from diffoseg.bundle.spec import ModelSpec
from diffoseg.networks import build_network
from diffoseg.transforms import RandAugmentd
from diffoseg.utils.defaults import NUM_SAMPLES, SEED

CONFIGS = {
    name: f"configs/{name}.json" for name in ("inference", "evaluate", "train", "multi_gpu_train")
}

_TORCHRUN = (
    "Start it with: torchrun --nproc_per_node=GPUS -m monai.bundle run ... "
    "Training joins the process group that torchrun makes."
)
_FOLDERS: dict[str, Any] = {"bundle_root": ".", "dataset_dir": "data", "output_dir": "output"}
_SHARED: dict[str, Any] = {"overrides": None, "device": None, "force": False}


def workflow_configs(
    spec: ModelSpec, *, prompts: bool, preset: str | None = None
) -> dict[str, dict[str, Any]]:
    """Each config by its path. Training follows `preset`, or else the bundle's own settings."""
    network = Part(build_network, spec.network_arguments(prompts=prompts)).config()
    train = _training(spec, network, preset)
    configs = {
        "inference": _sampling(spec, network, "Predictor", {"at": None, "rater": None}),
        "evaluate": _sampling(spec, network, "Evaluator", {"split": None, "metrics": None}),
        "train": train,
        "multi_gpu_train": {"_desc_": _TORCHRUN} | train,
    }
    return {CONFIGS[name]: config for name, config in configs.items()}


def _workflow(name: str, *keys: str, **arguments: Any) -> dict[str, Any]:
    """One of `diffoseg.workflows`. Each of `keys` is passed on under its own name."""
    return {"_target_": f"diffoseg.workflows.{name}", **{k: f"@{k}" for k in keys}, **arguments}


def _config(options: dict[str, Any], parts: dict[str, Any], engine: str) -> dict[str, Any]:
    """The keys for the user to set, the parts that read them, and the part to run."""
    start = {"initialize": [_workflow("initialize")], "run": [f"$@{engine}.run()"]}
    return _FOLDERS | options | _SHARED | parts | start


def _sampling(
    spec: ModelSpec, network: dict[str, Any], engine: str, options: dict[str, Any]
) -> dict[str, Any]:
    steps = spec.config.diffusion.steps
    sampling = {"num_samples": NUM_SAMPLES, "representative": False, "steps": steps, "seed": SEED}
    references = {key: f"@{key}" for key in ("scheduler", *sampling)}
    passed = ("bundle_root", "output_dir", *options, *_SHARED, "dataset")
    parts = {
        "preprocessing": pipeline.preprocessing(spec).config(),
        "dataset": _workflow("LazyDataset", data="@dataset_dir", transform="@preprocessing"),
        "network_def": network,
        "scheduler": pipeline.scheduler(spec).config(),
        "inferer": pipeline.inferer(spec).config(**references),
        "postprocessing": pipeline.postprocessing().config(),
        "handlers": [],
        "evaluator": _workflow(
            engine,
            *passed,
            network="@network_def",
            inferer="@inferer",
            postprocessing="@postprocessing",
            val_handlers="@handlers",
        ),
    }
    return _config(options | sampling, parts, "evaluator")


def _training(spec: ModelSpec, network: dict[str, Any], preset: str | None) -> dict[str, Any]:
    options = {"minutes": None, "iterations": None, "seed": None, "init": None, "resume": False}
    augmentation = Part(RandAugmentd, spec.config.augment.model_dump())
    parts = {"scheduler": pipeline.scheduler(spec).config()}
    if spec.config.method.diffuses:
        parts["loss"] = pipeline.loss(spec).config(scheduler="@scheduler")
    inferer = Part(pipeline.inferer(spec).target, {"scheduler": "@scheduler"})
    train = {
        "preprocessing": Part(Compose, {"transforms": [augmentation]}).config(),
        "dataset": _workflow(
            "LazyDataset", data="@dataset_dir", transform="@train#preprocessing", masks=True
        ),
        "inferer": inferer.config(num_samples=NUM_SAMPLES, steps=None),
        "handlers": [
            {"_target_": "diffoseg.training.GEDValidationHandler", "inferer": "@train#inferer"},
            {"_target_": "diffoseg.training.CurveHandler"},
        ],
        "trainer": _workflow(
            "Trainer",
            *("bundle_root", "output_dir", *options, *_SHARED, *parts),
            preset=preset,
            max_epochs=2,
            dataset="@train#dataset",
            network="@network_def",
            train_handlers="@train#handlers",
        ),
    }
    return _config(options, {"network_def": network, **parts, "train": train}, "train#trainer")
