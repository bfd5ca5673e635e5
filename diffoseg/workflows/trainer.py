"""`train` as a MONAI trainer, on the parts that a bundle's config gives.

A part that diffoseg has settings for is read back into them, so that the new run records it.
Only what differs from the bundle's own config counts, and the rest follows the data.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from monai.transforms import Compose

from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, Record
from diffoseg.bundle.shipped import model_folder
from diffoseg.bundle.spec import ModelSpec
from diffoseg.bundle.untrained import npc_spec
from diffoseg.config import Config
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.losses import CategoricalDiffusionLoss
from diffoseg.model import has_prompts, read_model
from diffoseg.networks.methods import method_named
from diffoseg.training.planning import UserParts
from diffoseg.training.run import RunTrainer
from diffoseg.training.settings import GivenSettings
from diffoseg.transforms import RandAugmentd
from diffoseg.transforms.augmentation import NO_AUGMENTATION
from diffoseg.utils.errors import DiffosegError
from diffoseg.workflows.dataset import checked_dataset
from diffoseg.workflows.overrides import refuse_unread_keys, typed, unknown_key
from diffoseg.workflows.parts import checked_loss, checked_network, checked_scheduler

_NETWORK = ("kind", "width", "readings", "spotter", "backbone", "backbone_args")
_PROMPTS = ("conditioning", "given")
_SCHEDULER = ("schedule", "lowest_level", "first_level")
_FROM_THE_DATA = ("in_channels", "num_classes", "num_raters")
_OPTIONS = {
    **dict.fromkeys(("bundle_root", "output_dir", "minutes", "iterations", "seed", "init")),
    **{"overrides": None, "device": None, "resume": False, "force": False},
}
_STAGES = {1: (1,), 2: (1, 2)}


class Trainer(RunTrainer):
    """Writes what `diffoseg.train` does. Nothing is read until `run`.

    Args:
        preset: For a bundle with no weights. One with weights follows its own settings.
        max_epochs: An epoch is a stage, so 1 trains Stage I alone.
    """

    def __init__(
        self,
        *,
        dataset: Any,
        network: Any,
        scheduler: Any,
        loss: Any = None,
        train_handlers: Sequence[Any] = (),
        preset: str | None = None,
        max_epochs: int = 2,
        **options: Any,
    ) -> None:
        super().__init__(train_handlers)
        self.dataset, self.network_def, self.scheduler = dataset, network, scheduler
        self.loss_def, self.preset, self.state.max_epochs = loss, preset, max_epochs
        self._max_epochs = max_epochs
        for key in options.keys() - set(_OPTIONS):
            raise unknown_key(key, _OPTIONS)
        self.options = {key: typed(key, options.get(key, _OPTIONS[key])) for key in _OPTIONS}

    def run(self) -> None:  # type: ignore[override]
        options, root = self.options, self.options["bundle_root"]
        spec, prompts = self._own_spec()
        refuse_unread_keys(self, workflow_configs(spec, prompts=prompts)[CONFIGS["train"]])
        if self._max_epochs not in _STAGES:
            raise DiffosegError(
                f"max_epochs is {self._max_epochs!r}, but an epoch is a stage here.",
                "Give 1 or 2. For the length of training, override iterations or minutes.",
            )
        network, dataset = checked_network(self.network_def), checked_dataset(self.dataset)
        steps = dataset.steps()
        augmentation = next((step for step in steps if type(step) is RandAugmentd), None)
        others = [step for step in steps if step is not augmentation]
        changed = self._changed_settings(spec, prompts, augmentation)
        _refuse_two_values(changed, options["overrides"])
        sizes = {
            name: getattr(network.options, name)
            for name in _FROM_THE_DATA
            if getattr(network.options, name) != spec.network_arguments(prompts=prompts)[name]
        }
        request = GivenSettings(
            self.preset,
            None if self.preset else root,
            **{key: options[key] for key in ("overrides", "minutes", "iterations", "seed")},
            defaults=changed,
        )
        parts = UserParts(
            network.options.user_backbone,
            Compose(others) if others else None,
            None if self._has_own_loss() or self.loss_def is None else checked_loss(self.loss_def),
            check=partial(self._check, sizes, spec),
        )
        self.fit(
            dataset.path,
            options["output_dir"],
            request,
            parts,
            stages=_STAGES[self._max_epochs],
            **{key: options[key] for key in ("init", "resume", "force", "device")},
        )

    def _own_spec(self) -> tuple[ModelSpec, bool]:
        folder = model_folder(self.options["bundle_root"])
        if self.preset and not (folder / RECORD).is_file():
            return npc_spec(), True
        record, weights = read_model(folder)
        return record.spec, has_prompts(weights)

    def _has_own_loss(self) -> bool:
        return type(self.loss_def) is CategoricalDiffusionLoss

    def _changed_settings(
        self, spec: ModelSpec, prompts: bool, augmentation: RandAugmentd | None
    ) -> dict[str, Any]:
        options = self.network_def.options
        scheduler = checked_scheduler(
            self.loss_def.scheduler if self._has_own_loss() else self.scheduler
        )
        if type(scheduler) is not CategoricalScheduler:
            cause = f"the scheduler is a {type(scheduler).__name__}, which a model cannot store."
            raise DiffosegError(cause, "Override the arguments of CategoricalScheduler.")
        augment = NO_AUGMENTATION if augmentation is None else augmentation.settings
        given = {
            "input.spatial_dims": options.spatial_dims,
            **{
                f"network.{name}": getattr(options, name)
                for name in _NETWORK
                if hasattr(options, name)
            },
            **{
                f"prompts.{name}": getattr(options, name)
                for name in _PROMPTS
                if prompts and name in vars(options)
            },
            **{f"diffusion.{name}": getattr(scheduler, name) for name in _SCHEDULER},
            **{f"augment.{name}": value for name, value in augment},
            **({"diffusion.loss": self.loss_def.kind} if self._has_own_loss() else {}),
        }
        own = spec.config.flat()
        return {key: value for key, value in given.items() if value != own.get(key, value)}

    def _check(self, sizes: Mapping[str, int], own: ModelSpec, record: Record) -> None:
        """Overrides of what the data decides, and of a loss that the network does not use."""
        if self.scheduler.num_classes != own.num_classes:
            sizes = {**sizes, "num_classes": self.scheduler.num_classes}
        needed = record.spec.network_arguments(prompts=True)
        for name, value in sizes.items():
            if value != needed[name]:
                cause = f"{name} is set to {value}, but this data needs {needed[name]}."
                raise DiffosegError(cause, "Leave it out: it follows the data.")
        is_default = self._has_own_loss() and self.loss_def.kind == own.config.diffusion.loss
        if not (method_named(needed["kind"]).diffuses or self.loss_def is None or is_default):
            cause = (
                f"the {needed['kind']} network does not diffuse, so it has no use for this loss."
            )
            raise DiffosegError(cause, "Leave the loss out.")


def _refuse_two_values(changed: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> None:
    asked = Config().updated(changed)
    both = asked.updated(overrides).flat()
    for key, value in asked.flat().items():
        if key in changed and both.get(key) != value:
            raise DiffosegError(
                f"{key} is {value} in the config's parts, but {both[key]} in overrides.",
                "Give one.",
            )
