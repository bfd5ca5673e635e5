"""Settings that a run's other choices leave without any effect."""

from collections.abc import Collection, Mapping

from diffoseg.config import Config
from diffoseg.utils.errors import DiffosegError


def unused_in_run(config: Config, stages: tuple[int, ...], *, patches_grow: bool) -> dict[str, str]:
    unused = config.unused()
    is_timed = config.train.minutes is not None and 1 in stages
    if config.train.first_patch_size and not (is_timed and patches_grow):
        unused["train.first_patch_size"] = "Stage I on a CPU, --minutes, and no transform of yours"
    return unused


def turned_off(requested: Config, resolved: Config) -> dict[str, str]:
    """The parts that were asked for, and that the network or the data rules out."""
    asked, got = requested.flat(), resolved.flat()
    return {
        key: declared.only_with
        for key, declared in resolved.declarations()
        if declared.only_with and asked[key] is True and not got[key]
    }


def refuse_unused(given: Collection[str], unused: Mapping[str, str]) -> None:
    for key in given:
        if key in unused:
            cause = f"{key} would have no effect, because it needs {unused[key]}."
            raise DiffosegError(cause, f"Leave {key} out.")
