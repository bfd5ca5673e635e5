"""Settings that a run's other choices leave without any effect."""

from collections.abc import Collection, Mapping

from diffoseg.config import Config
from diffoseg.networks.methods import is_built_in, method_named
from diffoseg.training.auto_values import PARTS
from diffoseg.utils.errors import DiffosegError

_OF_THE_CHAIN = ("schedule", "lowest_level", "first_level", "loss")
_GLOBAL_FAST = "the fast network with network.latent=global"


def unused_settings(config: Config) -> dict[str, str]:
    """What each of them would need. A value that is still `auto` rules nothing out."""
    network, diffusion, inputs = config.network, config.diffusion, config.input
    kind, is_local = network.kind, network.latent in ("local", "auto")
    method = method_named(kind)
    is_geometric = diffusion.schedule == "geometric"
    needs = {
        "input.window": (inputs.normalisation != "mr", "input.normalisation=ct or 8-bit"),
        "input.spacing": (inputs.size in (None, "auto") or not inputs.spacing, "input.size=null"),
        "consensus.alpha": (config.consensus.law == "dirichlet", "consensus.law=dirichlet"),
        "diffusion.first_level": (is_geometric, "diffusion.schedule=geometric"),
        "diffusion.lowest_level": (is_geometric, "diffusion.schedule=geometric"),
    }
    # What a method of the user's reads is not known.
    if is_built_in(kind):
        chain = (method.diffuses, "the fast or the paper network")
        has_field = (kind == "unet" and network.field_rho != 1) or (kind == "fast" and is_local)
        needs |= {
            "network.width": (kind != "paper", "another network than paper"),
            "network.readings": (kind == "fast", "the fast network"),
            "network.field_rho": (kind == "unet", "the unet network"),
            "network.field_sigma": (has_field, "a local latent, or unet with a field_rho below 1"),
            "prompts.conditioning": chain,
            "train.miss_weight": (kind == "fast" and network.latent != "local", _GLOBAL_FAST),
        }
        if not method.diffuses:
            needs |= {f"diffusion.{name}": chain for name in _OF_THE_CHAIN}
            needs["diffusion.steps"] = (diffusion.steps in (1, "auto"), chain[1])
    return {key: what for key, (is_used, what) in needs.items() if not is_used}


def unused_in_run(config: Config, stages: tuple[int, ...], *, patches_grow: bool) -> dict[str, str]:
    unused = unused_settings(config)
    is_timed = config.train.minutes is not None and 1 in stages
    if config.train.first_patch_size and not (is_timed and patches_grow):
        unused["train.first_patch_size"] = "Stage I on a CPU, --minutes, and no transform of yours"
    return unused


def turned_off(requested: Config, resolved: Config) -> dict[str, str]:
    """The parts that were asked for, and that the network or the data rules out."""
    asked, got = requested.flat(), resolved.flat()
    return {key: what for key, what in PARTS.items() if asked[key] is True and not got[key]}


def refuse_unused(given: Collection[str], unused: Mapping[str, str]) -> None:
    for key in given:
        if key in unused:
            cause = f"{key} would have no effect, because it needs {unused[key]}."
            raise DiffosegError(cause, f"Leave {key} out.")
