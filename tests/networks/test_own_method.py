"""A method from outside the package, with settings and rules of its own."""

import json
from typing import Literal

import pytest
import torch
from monai import bundle

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle.record import RECORD, read_record
from diffoseg.config import preset_config
from diffoseg.networks import (
    EncoderNetwork,
    TrainingOutput,
    build_network,
    register_method,
    setting,
)
from diffoseg.networks.methods import METHODS

SIZES = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0}


class Heads(EncoderNetwork):
    class Settings(EncoderNetwork.Settings):
        preset = {"consensus.draws": 2}  # noqa: RUF012
        rules = {"train.batch_size": lambda data, config: config.network.heads}  # noqa: RUF012
        heads: int = setting(1, "Heads", ge=1, auto=lambda data, _: len(data.fingerprint.raters))
        loss: Literal["mean", "sum"] = "mean"
        note: str = ""

    def __init__(self, options):
        super().__init__(options)
        self.heads = torch.nn.Conv2d(self.width, options.heads * self.num_classes, 1)

    def logits(self, features, prompt):
        return self.heads(self.prompted(features, prompt)).float().unflatten(1, (-1, 2))

    def training_output(self, features, targets, count):
        losses = -targets.mean[:, None] * self.logits(features, targets.prompt).log_softmax(2)
        return TrainingOutput(getattr(losses, self.options.loss)())

    def sample(self, features, prompt, noise):
        chosen = (noise.quantiles * self.options.heads).long()
        return self.logits(features, prompt)[:, chosen].flatten(0, 1).softmax(1)


@pytest.fixture(autouse=True)
def registered():
    register_method("heads")(Heads)
    yield
    METHODS.pop("heads", None)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return diffoseg.data.write_phantoms(tmp_path_factory.mktemp("data"), cases=3, shape=(16, 16))


def test_its_settings_are_derived_given_stored_and_restored(data, tmp_path):
    (tmp_path / "mine.yaml").write_text("preset: heads\nnetwork: {loss: sum, width: 4}")
    run = tmp_path / "run"
    diffoseg.train(data, run, config=tmp_path / "mine.yaml", iterations=2)
    stored = json.loads((run / RECORD).read_text())["config"]
    own = {"kind": "heads", "width": 4, "heads": 4, "loss": "sum", "note": ""}
    assert stored["network"] == own | dict.fromkeys(("backbone", "pretrained", "resnet")) | {
        "backbone_args": {},
        "stem_layers": 2,
        "local_contrast": False,
    }
    assert stored["prompts"] == {}
    assert (stored["train"]["batch_size"], stored["consensus"]["draws"]) == (4, 2)
    from_bundle = bundle.load(run.name, bundle_dir=run.parent, device="cpu")
    for network in (diffoseg.load(run).network, from_bundle):
        assert (network.heads.out_channels, network.options.loss) == (8, "sum")

    del METHODS["heads"]
    assert read_record(run).config.model_dump()["network"] == stored["network"]
    with pytest.raises(DiffosegError, match="import the file that registers it"):
        diffoseg.load(run)

    @register_method("heads")
    class Later(Heads):
        class Settings(Heads.Settings):
            dropout: float = setting(0.0, "Added since", auto=lambda *_: 0.5)

    assert diffoseg.load(run).network.options.dropout == 0


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("heads", {"network.haeds": 2}, "nearest known key is 'network.heads'"),
        ("heads", {"network.heads": 0}, "network.heads cannot be 0"),
        ("heads", {"network.loss": "max"}, "'mean' or 'sum'"),
        ("heads", {"network.note": "$1 + 1"}, "may not start with"),
        ("heads", {"network.readings": 4}, "no effect, because it needs network.kind=fast"),
        ("heads", {"diffusion.steps": 4}, "no effect, because it needs a method that diffuses"),
        ("unet", {"network.heads": 2}, "no effect, because it needs network.kind=heads"),
        ("unet", {"network.loss_weight": 10}, "network.loss_weight would have no effect"),
        ("ssn", {"network.latent": "local"}, "no effect, because it needs network.kind="),
    ],
)
def test_a_wrong_setting_is_refused(data, tmp_path, preset, overrides, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.train(data, tmp_path, preset=preset, iterations=2, overrides=overrides)


def test_build_network_checks_them_too():
    assert build_network(kind="heads", heads="3", **SIZES).options.heads == 3
    for kind, given, message in [
        ("heads", {"heads": 0}, "cannot take 0 as heads"),
        ("heads", {"haeds": 2}, "Did you mean 'heads'"),
        ("unet", {"heads": 2}, "unet has no setting heads"),
    ]:
        with pytest.raises(DiffosegError, match=message):
            build_network(kind=kind, **given, **SIZES)


def test_another_methods_setting_may_be_given_if_it_asks_for_nothing():
    plain = preset_config("ssn")
    idle = {"readings": "12", "spotter": "false", "latent": "global", "loss_weight": None}
    assert plain.updated({"network": idle, "prompts.given": "auto"}) == plain


def test_a_change_of_method_keeps_what_was_set_and_not_the_defaults():
    @register_method("heads")
    class Wide(Heads):
        class Settings(Heads.Settings):
            width: int = 32

    config = preset_config("fast").updated({"network.backbone": "SegResNet"})
    network = config.updated({"network.kind": "heads"}).network
    assert (network.width, network.backbone, network.model_extra) == (32, "SegResNet", {})


def test_settings_that_could_not_work_are_refused_at_registration():
    class Clashing(Heads):
        class Settings(Heads.Settings):
            seed: int = 0

    class Bare(Heads):
        class Settings:
            rank: int = 2

    with pytest.raises(DiffosegError, match="cannot have the setting seed"):
        register_method("heads")(Clashing)
    with pytest.raises(DiffosegError, match=r"class Settings\(EncoderNetwork.Settings\)"):
        register_method("heads")(Bare)
    with pytest.raises(DiffosegError, match="cannot be called 'unet'"):
        register_method("unet")
