"""Training with one of MONAI's networks, or the user's own, in place of the encoder."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
from click.testing import CliRunner
from monai.networks import nets
from torch import nn

import diffoseg
from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms
from diffoseg.networks import build_network
from tests.training.handlers import before

SMALL = {"iterations": 4, "overrides": {"train.batch_size": 2}}
IMAGE = torch.rand(1, 1, 21, 35, generator=torch.Generator().manual_seed(0))


class Dilated(nn.Sequential):
    def __init__(self, spatial_dims, in_channels, out_channels, hidden=16, last=8):
        layers = []
        for dilation, inputs in zip((1, 2, 4, last), (in_channels, *[hidden] * 3), strict=True):
            convolution = nn.Conv2d(inputs, hidden, 3, padding=dilation, dilation=dilation)
            layers += [convolution, nn.BatchNorm2d(hidden), nn.ReLU(), nn.Dropout(0.02)]
        super().__init__(*layers, nn.Conv2d(hidden, out_channels, 1))


def leaky(**sizes):
    net = Dilated(**sizes)
    net[2] = nn.LeakyReLU(0.3)
    return net


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), cases=5, shape=(24, 24))


@pytest.fixture(scope="module")
def own(few, tmp_path_factory):
    return diffoseg.train(few, tmp_path_factory.mktemp("own"), backbone=Dilated, **SMALL)


def assert_same(first, second):
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), atol=0, rtol=0
    )
    assert torch.equal(first.sample(IMAGE, 2), second.sample(IMAGE, 2))


def test_monais_network_is_stored_by_name_and_the_flags_give_the_same_model(few, tmp_path):
    backbone = partial(nets.SegResNet, init_filters=8, blocks_down=(1, 1), blocks_up=(1,))
    model = diffoseg.train(few, tmp_path / "api", backbone=backbone, **SMALL)
    assert isinstance(model.network.encoder.net, nets.SegResNet)
    assert_same(model, diffoseg.load(tmp_path / "api"))
    settings = (
        "network.backbone=SegResNet",
        "network.backbone_args={init_filters: 8, blocks_down: [1, 1], blocks_up: [1]}",
        "train.batch_size=2",
    )
    words = ["train", str(few), f"--out={tmp_path / 'cli'}", "--iterations=4"]
    assert CliRunner().invoke(cli, [*words, *(f"--set={s}" for s in settings)]).exit_code == 0
    assert_same(model, diffoseg.load(tmp_path / "cli"))


def test_the_users_own_must_be_passed_to_load_and_must_fit(own):
    assert_same(own, diffoseg.load(own.path, backbone=Dilated))
    with pytest.raises(DiffosegError, match=r"(?s)own, Dilated.*load\(RUN, backbone=Dilated\)"):
        diffoseg.load(own.path)
    for other in (partial(Dilated, hidden=8), partial(Dilated, last=7), leaky):
        with pytest.raises(DiffosegError, match=r"model\.pt.*weights of this backbone"):
            diffoseg.load(own.path, backbone=other)
    assert_same(own, diffoseg.load(own.path, backbone=lambda **sizes: Dilated(**sizes)))
    with pytest.raises(DiffosegError, match="trained with the default encoder"):
        diffoseg.load("lidc", backbone=Dilated)


def test_a_model_carries_its_own_backbone_into_every_command(own, few, tmp_path):
    assert diffoseg.evaluate(own, few, out=tmp_path / "scores", device="cpu")["cases"] == 1
    assert diffoseg.train(few, tmp_path / "run", init=own, stage=2, **SMALL).raters == own.raters
    options = {"rater": "new", "iterations": 1, "overrides": {"data.raters": "halo"}}
    assert "new" in diffoseg.adapt(own, few, out=tmp_path / "adapted", **options).raters


def test_a_run_with_dropout_resumes_exactly_but_not_without_its_backbone(own, few, tmp_path):
    options = SMALL | {"overrides": SMALL["overrides"] | {"train.checkpoint_seconds": 0}}
    with pytest.raises(SystemExit):
        diffoseg.train(
            few, tmp_path, backbone=Dilated, handlers=[before(1, 2, sys.exit)], **options
        )
    with pytest.raises(DiffosegError, match="backbone=Dilated"):
        diffoseg.train(few, tmp_path, resume=True)
    with pytest.raises(DiffosegError, match="computes something else"):
        diffoseg.train(few, tmp_path, resume=True, backbone=partial(Dilated, last=7))
    assert_same(own, diffoseg.train(few, tmp_path, resume=True, backbone=Dilated))


@pytest.mark.parametrize("name", ["this", "this.s", "user:this", "../this"])
def test_loading_imports_nothing_that_the_file_names(own, tmp_path, name):
    record = shutil.copytree(own.path, tmp_path / "run") / "configs/diffoseg.json"
    content = json.loads(record.read_text())
    content["config"]["network"]["backbone"] = name
    record.write_text(json.dumps(content))
    with pytest.raises(DiffosegError, match="backbone"):
        diffoseg.load(tmp_path / "run")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("dims", "name", "arguments"),
    [
        (2, "BasicUNet", {"features": [4] * 6}),
        (2, "UNet", {"channels": [4] * 6, "strides": [2] * 5}),
        (2, "AttentionUnet", {"channels": [4, 8], "strides": [2]}),
        (2, "HighResNet", {}),
        (3, "SegResNet", {}),
    ],
)
def test_a_backbone_takes_every_size_however_often_it_halves(dims, name, arguments):
    sizes = {"spatial_dims": dims, "in_channels": 2, "num_classes": 2, "num_raters": 0, "width": 5}
    backbone = build_network(kind="unet", backbone=name, backbone_args=arguments, **sizes).encoder
    for side in (8, 24, 40):
        assert backbone(torch.zeros(2, 2, *[side] * dims)).shape == (2, 5, *[side] * dims)


def conv(**changes):
    def make(spatial_dims, in_channels, out_channels):
        return nn.Conv2d(
            **{"in_channels": in_channels, "out_channels": out_channels, "kernel_size": 1} | changes
        )

    return make


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"backbone": conv(stride=2)},
            r"returned \(1, 16, 64, 64\).*\(1, 16, 128, 128\) was expected",
        ),
        ({"backbone": conv(out_channels=3)}, r"returned \(1, 3, .*\(1, 16, .* was expected"),
        ({"backbone": conv(in_channels=3)}, "fails on images of every size"),
        ({"backbone": nets.BasicUNetPlusPlus}, "returned list"),
        ({"backbone": nets.UNet}, "cannot be built.*channels"),
        ({"backbone": nn.Identity()}, "Pass the class"),
        ({"backbone": lambda **_: None}, "not a module"),
        ({"backbone": Dilated, "preset": "paper"}, "no encoder"),
        ({"overrides": {"network.backbone": "SegResnet"}}, "Did you mean 'SegResNet'"),
        ({"overrides": {"network.backbone_args": {"act": "$print()"}}}, "may not start with"),
        ({"overrides": {"network.backbone_args": {"init_filters": 8}}}, "no backbone"),
    ],
)
def test_a_bad_backbone_is_explained_and_leaves_nothing(few, tmp_path, options, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.train(few, tmp_path / "run", iterations=2, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("backbone", [nets.SegResNet, Dilated])
def test_a_backbone_learns_qubiqs_kidneys(real_data, tmp_path, backbone):
    data, small = real_data / "qubiq-kidney", {"input.size": [64, 64], "train.batch_size": 3}
    diffoseg.train(data, tmp_path / "run", backbone=backbone, iterations=120, overrides=small)
    model = diffoseg.load(tmp_path / "run", backbone=backbone if backbone is Dilated else None)
    scores = diffoseg.evaluate(model, data, out=tmp_path / "scores", split="val")
    assert scores["metrics"]["soft_dice"]["mean"] > 0.6
