"""Making sure that every override of a bundle's config takes effect, or is an error.

MONAI accepts any key and ignores those that nothing reads. Its command line hands over `false`
and `null` as text, and buries an error's message in a traceback.
"""

import inspect
import sys
import traceback
from collections.abc import Collection, Mapping
from os import PathLike
from types import SimpleNamespace, TracebackType
from typing import Any

from monai import bundle
from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ConfigComponent, ReferenceResolver
from pydantic import TypeAdapter, ValidationError

import diffoseg
from diffoseg.bundle import pipeline
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.errors import BAD_INPUT, DiffosegError, suggest, unwrapped
from diffoseg.utils.settings import nearest_key

_READ_BY_MONAI = {"_meta_", "_desc_", "imports", "initialize", "run", "finalize"}
_TRACKING: Any = DEFAULT_MLFLOW_SETTINGS["configs"]
_PATHS = ("bundle_root", "dataset_dir", "output_dir", "init")
_FLAGS = ("force", "resume", "representative", "masks")
_COMMANDS = ("predict", "evaluate", "train")
# The config key behind each command's argument that is a path.
_KEYS = {"model": "bundle_root", "config": "bundle_root", "out": "output_dir"}
_KEYS |= {"inputs": "dataset_dir", "data": "dataset_dir"}


def initialize() -> None:
    """Under `python -m monai.bundle`, report bad input as the `diffoseg` command does.

    Example:
        >>> from diffoseg.workflows import initialize
        >>> initialize()  # Anywhere else it does nothing.
    """
    started = getattr(sys.modules["__main__"], "__spec__", None)
    if started is not None and started.name == "monai.bundle.__main__":
        sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    cause = unwrapped(error)
    if isinstance(cause, ModuleNotFoundError) and "Cannot locate" in str(cause):
        fix = "Give module.name, for a module that Python can import from the working folder."
        cause = DiffosegError(str(cause), fix)
    mistyped = isinstance(cause, TypeError) and "Failed to instantiate" in str(error)
    mistyped |= isinstance(cause, KeyError) and "was missing in the data" in str(cause)
    if not (mistyped or isinstance(cause, DiffosegError | OSError)):
        return sys.__excepthook__(kind, error, trace)
    print(f"Error: {cause}", file=sys.stderr)
    sys.exit(BAD_INPUT)


def typed(key: str, value: Any) -> Any:
    """The value that the user meant for one of a config's own keys."""
    if key in _FLAGS:
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise DiffosegError(f"{key} is {value!r}.", "Write true or false.") from None
    if key not in _PATHS[:3] and _or_none(value) is None:
        return None
    if key in _PATHS and not isinstance(value, str | PathLike):
        # Turning it back into text would be a guess: 2024_01_05 arrives as 20240105.
        cause = f"MONAI read {key} as {value!r}, which is not a path."
        raise DiffosegError(cause, "Give one path. Start the path with ./ if it is a number.")
    if key == "overrides" and not isinstance(value, dict):
        raise DiffosegError(f"overrides is {value!r}.", "Write it as \"{'data.task': 1}\".")
    if key == "rater" and isinstance(value, list | tuple):
        return [typed(key, each) for each in value]
    # Raters are often called 1, 2 and 3, which arrive as numbers.
    return str(value) if key == "rater" and isinstance(value, int) else value


def typed_options(given: dict[str, Any], defaults: dict[str, Any]) -> SimpleNamespace:
    """An engine's own options, and those that all of them have."""
    shared = dict.fromkeys(("bundle_root", "output_dir", "overrides", "device"))
    defaults = {**shared, "force": False, **defaults}
    for key in given.keys() - defaults:
        raise _unknown_key(key, defaults)
    return SimpleNamespace(**{key: typed(key, value) for key, value in (defaults | given).items()})


def _unknown_key(key: str, known: Collection[str]) -> DiffosegError:
    nearest = nearest_key(key, known, "#")
    fix = f"The nearest known key is {nearest!r}. Choose from: {', '.join(sorted(known))}."
    return DiffosegError(f"{key!r} is not a key of this bundle config.", fix)


class CallingConfig:
    """The config from which MONAI is building an engine. Make it in the engine's constructor.

    A config cannot pass itself to a component, and stored ones pass nothing of the kind. But its
    resolver is the constructor's caller. An engine that is made in Python gets an empty config.
    """

    def __init__(self) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        callers = (frame.f_locals.get("self") for frame in frames)
        resolvers = (each for each in callers if isinstance(each, ReferenceResolver))
        self._resolver = next(resolvers, ReferenceResolver())
        runs = (
            frame.f_locals["override"] for frame in frames if frame.f_code is bundle.run.__code__
        )
        for key, value in next(runs, {}).items():
            item = self._resolver.get_item(key)
            if value is None and (item is None or item.get_config() is not None):
                cause = f"{key} is None, and MONAI drops such an override."
                raise DiffosegError(cause, "Leave it out, or write null.")

    def network_settings(self, network: object, own: Mapping[str, Any]) -> dict[str, Any]:
        """All that the config wrote for `network`, and those of the `own` arguments it keeps."""
        if not isinstance(network, MultiRaterNetwork):
            raise DiffosegError(
                f"network_def is a {type(network).__name__}, which draws no samples.",
                "Keep diffoseg.networks.build_network. To train with another network inside it, "
                "override network_def#backbone.",
            )
        written, options = {}, vars(network.options)
        for key, built in self._resolver.resolved_content.items():
            if built is network and isinstance(item := self._resolver.items[key], ConfigComponent):
                written = {name: _or_none(value) for name, value in item.resolve_args().items()}
                break
        kept = {name: value for name, value in options.items() if name in own}
        return as_settings(written | kept, "network", "prompts", "input")

    def refuse_unread(self, own: Mapping[str, Any]) -> None:
        """Raise for a key that nothing has read, unless it is as in the bundle's `own` config."""
        whole, known = self._resolver.get_item(""), _sections(own)
        read = [f"{key.replace('::', '#')}#" for key in self._resolver.resolved_content]
        for key, value in _sections(whole.get_config() if whole else {}).items():
            if key in {*_READ_BY_MONAI, *_TRACKING} or any(r.startswith(f"{key}#") for r in read):
                continue
            if key not in known:
                raise _unknown_key(key, known)
            if value != known[key]:
                cause = f"{key} would have no effect, because another override replaces its use."
                raise DiffosegError(cause, "Give one of the two.")


def _sections(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **{f"train#{key}": value for key, value in config.get("train", {}).items()}}


def _or_none(value: Any) -> Any:
    return None if isinstance(value, str) and value == "null" else value


def model_values(spec: ModelSpec, *, prompts: bool) -> dict[str, Any]:
    """A model's settings, and the arguments of its parts that are no settings."""
    scheduler = scheduler_settings(pipeline.scheduler(spec).build())
    return scheduler | spec.network_arguments(prompts=prompts) | spec.config.flat()


def as_settings(arguments: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Each argument under the key of the setting of its name. One that has none keeps its name."""
    keys = {key.partition(".")[2]: key for key in Config().known_keys() if key.startswith(sections)}
    return {keys.get(name, name): value for name, value in arguments.items()}


def changed_settings(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `settings` that differ from `own`, once they are checked and converted."""
    differing = {key: value for key, value in settings.items() if value != own.get(key, ...)}
    keys = Config().known_keys()
    known = {key: value for key, value in differing.items() if key in keys}
    checked = Config().updated(known | {"network.kind": settings["network.kind"]}).flat()
    # Another method's setting is not in `checked` if it asks for nothing.
    differing |= {key: checked.get(key, own.get(key)) for key in known}
    return {key: value for key, value in differing.items() if value != own.get(key)}


def scheduler_settings(scheduler: CategoricalScheduler) -> dict[str, Any]:
    names = inspect.signature(type(scheduler)).parameters
    settings = as_settings({name: getattr(scheduler, name) for name in names}, "diffusion")
    return {key if "." in key else f"scheduler#{key}": value for key, value in settings.items()}


def refuse_two_values(settings: Mapping[str, Any], overrides: Any, seed: int | None) -> None:
    asked = Config().updated(settings)
    both = asked.updated(overrides).updated({} if seed is None else {"seed": seed}).flat()
    for key, value in asked.flat().items():
        if key in settings and both.get(key) != value:
            cause = f"{key} is {value} in the config's parts, but {both.get(key)} in overrides."
            raise DiffosegError(cause, "Give one.")


def run(command: str, **arguments: Any) -> Any:
    """Call `diffoseg.<command>`. It is all that the configs of a model of format 1 to 3 do.

    Example:
        >>> from diffoseg.workflows import run
        >>> case = "diffoseg-demo/phantoms/phantom0000"
        >>> _ = run("predict", model="diffoseg-demo/run", inputs=case, out="masks", force="true")
    """
    initialize()
    if command not in _COMMANDS:
        raise DiffosegError(f"a bundle cannot run {command!r}.", suggest(command, _COMMANDS))
    function = getattr(diffoseg, command)
    parameters = inspect.signature(function).parameters
    for name in arguments.keys() - parameters.keys():
        raise _unknown_key(name, parameters)
    return function(**{name: typed(_KEYS.get(name, name), v) for name, v in arguments.items()})
