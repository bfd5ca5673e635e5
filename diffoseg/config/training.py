"""The settings of targets, diffusion and optimisation, with their rules for `auto`."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from diffoseg.config.dataset import DataSummary
from diffoseg.config.input import has_vote
from diffoseg.consensus import DEFAULT_ALPHA, DEFAULT_LAW, Hardening, Law
from diffoseg.data.options import Names
from diffoseg.diffusion.scheduler import ScheduleName, StartingLevel
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.losses import DEFAULT_LOSS, LossKind
from diffoseg.networks.backbones import is_users
from diffoseg.networks.methods import build_network
from diffoseg.transforms.preprocessing import position_channels
from diffoseg.utils.boxes import round_up
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import AUTO, Need, Proportion, Section, setting

# By number of spatial axes.
_PATCH_SIDES = {2: (48, 96), 3: (32, 48)}
_WHOLE_IMAGE_SIDE = {2: 256, 3: 64}
_LEAST_FIRST_SIDE = 32
_NEARLY_ALL = 0.8
_PIXELS_PER_BATCH = 32 * 48 * 48

_DIFFUSION: Need = ("a method that diffuses", lambda config: config.method.diffuses)
_GEOMETRIC: Need = (
    "a method that diffuses, and diffusion.schedule=geometric",
    lambda config: config.method.diffuses and config.diffusion.schedule == "geometric",
)


class ConsensusSettings(Section):
    """The targets of Stage I."""

    law: Law = setting(
        DEFAULT_LAW,
        "How raters are mixed: `subset` for LIDC, else `single`",
        # A subset of raters who are not nested has level sets that none of them would draw.
        auto=lambda data, _: DEFAULT_LAW if data.centred_crops else "single",
    )
    alpha: PositiveFloat = setting(
        DEFAULT_ALPHA,
        "The Dirichlet concentration",
        needs=("consensus.law=dirichlet", lambda config: config.consensus.law == "dirichlet"),
    )
    draws: PositiveInt = setting(8, "Targets for each image and iteration")
    hardening: Hardening = setting("shared", "How a mask is drawn from the mixture")


def _lowest_level(data: DataSummary, config: Any) -> float:
    disputes = [c.disputed_size if data.dims == 3 else c.largest_disputed_slice for c in data.cases]
    largest = math.ceil((disputes * config.input.zooms(data).prod(1)).max())
    return float(f"{lowest_level(largest):.2g}")


def _steps(data: DataSummary, config: Any) -> int:
    start = max(config.diffusion.lowest_level, config.diffusion.first_level or 0)
    return default_steps(start) if config.method.diffuses else 1


class DiffusionSettings(Section):
    """For the methods that diffuse."""

    schedule: ScheduleName = setting("geometric", "Of the noise", needs=_DIFFUSION)
    lowest_level: StartingLevel = setting(
        ...,
        "Smallest `alpha_bar`: 0.25 / sqrt(largest disputed region), at most 0.03. For `fast`, 0.5",
        auto=_lowest_level,
        needs=_GEOMETRIC,
    )
    first_level: StartingLevel | None = setting(
        None, "Start sampling at this `alpha_bar` instead", needs=_GEOMETRIC
    )
    steps: PositiveInt = setting(
        1,
        "Sampling steps: enough for each to at most double `alpha_bar`. For `fast`, 1 to 5",
        auto=_steps,
        needs=(_DIFFUSION[0], lambda c: c.method.diffuses or c.diffusion.steps in (1, AUTO)),
    )
    loss: LossKind = setting(DEFAULT_LOSS, "The denoiser's", needs=_DIFFUSION)
    fitted_windows: bool = setting(
        False,
        "Fit each window to its lesion, and denoise a best mask's votes. It is slower",
        needs=_DIFFUSION,
    )


def _takes_whole_images(data: DataSummary, config: Any) -> bool:
    # A picture that is cropped to its object is taken whole, which shows where its middle is.
    if config.method.whole_images or max(config.input.size or [math.inf]) <= max(_PATCH_SIDES[2]):
        return True
    if config.network.backbone is None:
        return False
    # A backbone that normalises would see other statistics in a whole image than in a patch.
    own = {"backbone": data.backbone} if is_users(config.network.backbone) else {}
    positions = position_channels(config.input.position, data.dims)
    return build_network(
        **config.network.without_data().model_dump() | own,
        spatial_dims=data.dims,
        in_channels=data.fingerprint.channels + data.fingerprint.priors + positions,
        num_classes=len(data.fingerprint.labels),
        num_raters=0,
    ).normalises_per_image


def _patch_size(
    data: DataSummary, config: Any, share: float = 0.95, least: int | None = None
) -> tuple[int, ...]:
    """A patch that holds `share` of the lesions."""
    dims, zooms = data.dims, config.input.zooms(data)
    lesions = config.input.lesion_sides(data)
    image = np.median([case.shape[-dims:] for case in data.cases] * zooms, axis=0)
    sides = (least or _PATCH_SIDES[dims][0], _PATCH_SIDES[dims][1])
    if data.crowded:  # Many small patches tell more than a few large ones.
        sides = (_PATCH_SIDES[dims][0], _PATCH_SIDES[dims][0])
    if _takes_whole_images(data, config):
        sides = (_WHOLE_IMAGE_SIDE[dims], _WHOLE_IMAGE_SIDE[dims])
    wanted = np.clip(np.quantile(lesions, share, axis=0) + 8, *sides)
    wanted[-2:] = wanted[-2:].max()
    multiple = config.method.size_multiple
    return tuple(round_up(round(side), multiple) for side in np.minimum(wanted, image))


def _first_patch_size(data: DataSummary, config: Any) -> tuple[int, ...] | None:
    if config.train.patch_size != AUTO:
        return None
    first = _patch_size(data, config, 0.75, _LEAST_FIRST_SIDE)
    return first if 2 * math.prod(first) <= math.prod(_patch_size(data, config)) else None


def _batch_size(data: DataSummary, config: Any) -> int:
    # Where each patch holds many decisions, more steps do more than larger ones.
    pixels = _PIXELS_PER_BATCH // (2 if data.many_objects else 1)
    count = min(max(pixels // math.prod(config.train.patch_size), 2), 32)
    # A GPU spends so small a batch's time on starting its kernels.
    return count * (4 if data.on_gpu else 1)


def _early_prompts(data: DataSummary, config: Any) -> bool:
    """Or the network would learn by heart which cases each rater read, and not their styles."""
    read = np.mean([len(case.raters) for case in data.cases]) / len(data.fingerprint.raters)
    return has_vote(config) and bool(read < _NEARLY_ALL)


def _has_denoiser_and_vote(config: Any) -> bool:
    return config.method.diffuses and has_vote(config)


class TrainSettings(Section):
    """Budget, patches and optimisation."""

    minutes: PositiveFloat | None = setting(20.0, "The whole command's budget")
    iterations: PositiveInt | None = setting(None, "A budget in place of minutes")
    stage2_share: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.2, "Stage II's part of it. Up to half of the minutes, if it needs them"
    )
    first_patch_size: tuple[PositiveInt, ...] | None = setting(
        None, "Smaller patches early in a timed run on a CPU", auto=_first_patch_size
    )
    patch_size: tuple[PositiveInt, ...] = setting(
        ...,
        "Holds 95% of lesions, at 48 to 96 a side (32 to 48 in 3-D). 48 if crowded",
        auto=_patch_size,
    )
    batch_size: PositiveInt = setting(
        1,
        "About 74,000 pixels in 2 to 32 patches, or four times that on a GPU, over all processes",
        auto=_batch_size,
    )
    denoiser_share: Annotated[float, Field(gt=0, le=1)] = setting(
        1,
        "The last part of Stage I, in which the denoiser learns too: 0.15 or 0.35 for `fast`",
        auto=lambda *_: 1,
        needs=("a method that diffuses and has a vote, such as `fast`", _has_denoiser_and_vote),
    )
    noisy_draws: PositiveInt = setting(
        2,
        "Targets of each image that a denoiser sees: 2, or 1 with a local latent",
        auto=lambda _, config: 1 if config.network.local else 2,
    )
    miss_weight: NonNegativeFloat = setting(
        0,
        "Of the loss on how many raters mark nothing: 7 if any do",
        # On LIDC, nearly half of the GED comes from the share of empty masks.
        auto=lambda data, config: 7 if data.misses and not config.network.local else 0,
        needs=(
            "a method that predicts empty masks apart, and network.latent=global",
            lambda config: config.network.predicts_misses,
        ),
    )
    foreground_share: Proportion = setting(
        0.7,
        "Patches aimed at a marked pixel: 0.7, or 0 in crowded images",
        auto=lambda data, _: 0 if data.crowded else 0.7,
    )
    balance: Names | None = setting(None, "Attributes whose groups get equal shares of the patches")
    optimiser: Literal["muon", "adam"] = setting("muon", "Muon, with AdamW for some layers")
    learning_rate: PositiveFloat = setting(4e-3, "At the plateau")
    final_learning_rate: NonNegativeFloat = setting(0.0, "At the end of each stage")
    warmup_iterations: NonNegativeInt = setting(30, "At most a tenth of a stage")
    decay_share: Annotated[float, Field(gt=0, le=1)] = setting(
        0.6, "The part of a stage in which the rate falls"
    )
    weight_decay: NonNegativeFloat = setting(0.05, "Decoupled, and not on biases")
    moving_average: Annotated[float, Field(ge=0, lt=1)] = setting(0.999, "Its largest decay")
    freeze_stage1: bool = setting(True, "Stage II trains the prompt block alone")
    early_prompts: bool = setting(
        False,
        "Tell Stage I who drew each mask: on if over a fifth of the panel's readings are missing",
        auto=_early_prompts,
        needs=("a method with a vote, such as `fast`", has_vote),
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "`bfloat16` where the machine has it, else `float32`"
    )
    compile: bool = setting(False, "Train through `torch.compile`")
    cache_gb: NonNegativeFloat = setting(1.0, "Prepared cases beyond this go to disk")
    checkpoint_seconds: NonNegativeFloat = setting(60.0, "Between checkpoints")

    def check(self, config: Any) -> None:
        multiple = config.method.size_multiple
        for name in ("patch_size", "first_patch_size"):
            config.input.check_axes(key := f"train.{name}", size := getattr(self, name))
            if any(side % multiple for side in size or ()):
                raise DiffosegError(f"{key} is {list(size)}.", f"Give multiples of {multiple}.")
