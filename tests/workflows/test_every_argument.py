"""Every argument of every part in a bundle's configs takes effect, or is an error."""

import inspect
from pydoc import locate

import pytest
from ignite.engine import Events

from diffoseg import DiffosegError, transforms
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.training.trainer import Trainer, TrainerEvents
from diffoseg.utils.settings import Settings
from tests.workflows.test_workflows import LIDC, read, run

# For the arguments whose other value does not follow from their type.
OTHERS = {
    "kind": "unet",
    "loss#kind": "kl",
    "backbone": "SegResNet",
    "backbone_args": {"init_filters": 8},
    "pretrained": "absent.pth",
    "resnet": 18,
    "channel_windows": [[0, 99]],
    "latent": "local",
    "edits": "join",
    "first_level": 0.6,
    "conditioning": "both",
    "schedule": "cosine",
    "reduction": "mean",
    "keys": "other",
    "overrides": {"data.channels": 2},
    "normalisation": "ct",
    "position": "axes",
    "preset": "unet",
    "raters": ["rank1"],
    "labels": [0, 1],
    "image_key": "other",
    "steps": 3,
    "seed": 3,
    "patch_size": [32, 32],
    "image_channels": 2,
    "centred": False,
}
QUICK = {
    "train": {"iterations": 2, "overrides": {"train.batch_size": 2, "train.patch_size": [16, 16]}},
    "inference": {"num_samples": 1},
    "evaluate": {"num_samples": 2},
}
WATCHED = [(CategoricalDiffusionInferer, "__call__"), (CategoricalScheduler, "step")]
WATCHED += [(getattr(transforms, n), "__call__") for n in transforms.__all__ if n.endswith("d")]


def arguments(config, path=()):
    """Each one's path and value, the defaults that a part of diffoseg's is left with included."""
    given = dict(enumerate(config)) if isinstance(config, list) else config
    if (target := given.get("_target_", "")).startswith("diffoseg."):
        defaults = inspect.signature(locate(target)).parameters.values()
        given = {
            each.name: each.default for each in defaults if each.default is not each.empty
        } | given
    for name, value in given.items():
        if "'_target_'" in repr(value):
            yield from arguments(value, (*path, str(name)))
        elif target and name != "_target_" and not str(value).startswith("@"):
            yield "#".join((*path, name)), value


def other(key, value):
    for name in (key, key.rpartition("#")[2]):
        if name in OTHERS:
            return OTHERS[name]
    if isinstance(value, list):
        return [other(key, each) for each in value]
    assert isinstance(value, int | float), f"Give {key} a value in OTHERS."
    return (
        not value if isinstance(value, bool) else type(value)(value / 2) or type(value)(value + 1)
    )


class Stopped(BaseException):
    pass


class Stopping:
    """Ends a run after its first case, or its first validation, with what it has done by then."""

    def attach(self, engine):
        is_trainer = isinstance(engine, Trainer)
        event = TrainerEvents.REPORT if is_trainer else Events.ITERATION_COMPLETED
        engine.add_event_handler(event, self.stop)

    def stop(self, engine):
        if run := getattr(engine, "training_run", None):
            raise Stopped(run.record.config, run.stages, engine.loss)
        raise Stopped


def outcome(name, data, out, override):
    """What was trained, and the arguments of every part that really ran."""
    ran, plain = set(), (int, float, str, tuple, list, Settings, type(None))

    def watching(method):
        def watched(part, *values, **named):
            own = {key: value for key, value in vars(part).items() if isinstance(value, plain)}
            ran.add(repr((type(part), own)))
            return method(part, *values, **named)

        return watched

    stopping = {"_target_": f"{__name__}.Stopping"}
    handler = {"train#handlers#1": stopping} if name == "train" else {"handlers": [stopping]}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped) as stopped:
        for owner, method in WATCHED:
            patch.setattr(owner, method, watching(getattr(owner, method)))
        run(LIDC, name, data, out, **QUICK[name] | handler | override)
    return stopped.value.args, ran


@pytest.mark.parametrize(
    ("override", "centred"), [({}, True), ({"train#inferer#centred": "false"}, False)]
)
def test_a_centred_run_validates_as_centred_unless_told_not_to(crops, tmp_path, override, centred):
    _, ran = outcome("train", crops, tmp_path, override)
    (inferer,) = (part for part in ran if "CategoricalDiffusionInferer" in part)
    assert f"'centred': {centred}" in inferer


@pytest.mark.parametrize("name", QUICK)
def test_no_override_is_dropped(name, crops, tmp_path):
    data = crops / "LIDC-IDRI-9000" if name == "inference" else crops
    plain, dropped = outcome(name, data, tmp_path / "plain", {}), []
    assert plain == outcome(name, data, tmp_path / "again", {})
    found = dict(arguments(read(LIDC / f"configs/{name}.json")))
    assert {"network_def#field_sigma", "network_def#seed", "scheduler#schedule"} <= found.keys()
    for key, value in found.items():
        override = {key: other(key, value)}
        try:
            if outcome(name, data, tmp_path / key, override) == plain:
                dropped.append(key)
        except DiffosegError:
            assert not (tmp_path / key).exists()
        except KeyError as error:  # MONAI's own, for a transform of a key that is not there.
            assert key.endswith("#keys") and "was missing in the data" in str(error)
    assert not dropped
