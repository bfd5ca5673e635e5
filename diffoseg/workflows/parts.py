"""The parts that a config builds: its dataset, and the settings that the others stand for."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from monai.data import Dataset
from monai.transforms import Compose

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.data.items import MultiRaterDataset
from diffoseg.data.opening import open_inputs
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.schedules import TIMESTEPS
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.transforms import LoadCased
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.workflows.overrides import CallingConfig, typed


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
        self.path, self.masks = typed("dataset_dir", data), typed("masks", masks)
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


def checked_dataset(dataset: object, *, masks: bool) -> LazyDataset:
    if not isinstance(dataset, LazyDataset):
        raise DiffosegError(
            f"the dataset is a {type(dataset).__name__}, whose cases diffoseg cannot find.",
            "Keep the bundle's own dataset, and give the data as dataset_dir.",
        )
    if dataset.masks != masks:
        raise DiffosegError("only training's dataset has masks.", "Leave dataset#masks as it is.")
    return dataset


def checked_scheduler(scheduler: object) -> CategoricalScheduler:
    if (
        not isinstance(scheduler, CategoricalScheduler)
        or scheduler.num_train_timesteps != TIMESTEPS
    ):
        raise DiffosegError(
            f"diffoseg's networks need a CategoricalScheduler of {TIMESTEPS} timesteps.",
            "Override its schedule or its levels. For fewer sampling steps, override steps.",
        )
    return scheduler


def network_settings(
    network: object, own: Mapping[str, Any], config: CallingConfig
) -> dict[str, Any]:
    """What `network` was built from: all that `config` wrote, and the `own` arguments it keeps."""
    if not isinstance(network, MultiRaterNetwork):
        raise DiffosegError(
            f"network_def is a {type(network).__name__}, which draws no samples.",
            "Keep diffoseg.networks.build_network. To train with another network inside it, "
            "override network_def#backbone.",
        )
    kept = {name: value for name, value in vars(network.options).items() if name in own}
    return as_settings(config.arguments(network) | kept, "network", "prompts", "input")


def values(spec: ModelSpec, *, prompts: bool) -> dict[str, Any]:
    """A model's settings, and the arguments of its network that follow the data."""
    return spec.network_arguments(prompts=prompts) | spec.config.flat()


def as_settings(arguments: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Each argument under the key of the setting of its name. One that has none keeps its name."""
    keys = {key.partition(".")[2]: key for key in Config().known_keys() if key.startswith(sections)}
    return {keys.get(name, name): value for name, value in arguments.items()}


def changed(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `settings` that differ from `own`, once they are checked and converted."""
    differing = {key: value for key, value in settings.items() if value != own.get(key, ...)}
    keys = Config().known_keys()
    known = {key: value for key, value in differing.items() if key in keys}
    checked = Config().updated(known | {"network.kind": settings["network.kind"]}).flat()
    # Another method's setting is not in `checked` if it asks for nothing.
    differing |= {key: checked.get(key, own.get(key)) for key in known}
    return {key: value for key, value in differing.items() if value != own.get(key)}
