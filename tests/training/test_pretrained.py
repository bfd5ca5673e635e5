"""`network.pretrained`: the Hub's ResNet-18, and files made from it."""

import os

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import write_phantoms
from diffoseg.networks.pretrained import ResNetFeatures, pretrained_weights, starting_weights
from diffoseg.utils.rng import seeded

NAME = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def weights():
    try:
        return pretrained_weights(NAME)
    except DiffosegError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")


@pytest.fixture
def train(scratch):
    write_phantoms("data", cases=4, shape=(24, 24))

    def train(source, settings=None, out="run", **options):
        overrides = {"network.pretrained": source, "train.batch_size": 2} | (settings or {})
        return diffoseg.train("data", out, iterations=3, overrides=overrides, **options)

    return train


def by_hand(weights, image):
    """The first three stages of ResNet-18, as He et al. define them."""

    def layer(maps, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        maps = functional.conv2d(maps, kernel, None, stride, kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(maps, *(weights[f"{norm}.{part}"] for part in parts))

    maps = functional.max_pool2d(layer(image, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{block}." for stage in (1, 2, 3) for block in (0, 1)):
        halves = f"{name}downsample.0.weight" in weights
        inner = layer(maps, f"{name}conv1", f"{name}bn1", 1 + halves).relu()
        skip = layer(maps, f"{name}downsample.0", f"{name}downsample.1", 2) if halves else maps
        maps = (layer(inner, f"{name}conv2", f"{name}bn2") + skip).relu()
    return maps


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_encoder_computes_what_the_resnet_does(weights, channels):
    encoder, seen = ResNetFeatures(18, channels + 1, (8, 8, 8)).eval(), []
    encoder.resnet.load_state_dict(starting_weights(NAME, encoder.resnet, channels), strict=False)
    encoder.resnet.layer3.register_forward_hook(lambda *given: seen.append(given[-1]))
    picture, position = torch.randn(2, 1, 3, 32, 48, generator=seeded(0))
    if channels != 3:
        picture = picture[:, :1].expand(-1, 3, -1, -1)
    image = picture if channels == 3 else picture[:, :1].expand(-1, channels, -1, -1)
    added = encoder(torch.cat([image, position[:, :1]], 1))
    assert [maps.shape[2] for maps in added] == [16, 8, 4] and not any(map(torch.any, added))
    torch.testing.assert_close(seen[0], by_hand(weights, picture), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_run_starts_from_a_file_and_needs_it_no_more(weights, train, scratch, suffix):
    path = scratch / "private" / f"resnet{suffix}"
    path.parent.mkdir()
    save_file(weights, path) if suffix == ".safetensors" else torch.save(weights, path)
    train(path)
    path.unlink()
    assert train(path, resume=True).config.network.pretrained == f"local:{path.name}"
    own = diffoseg.load("run").network.encoder.pretrained
    for name in ("layer2.0.conv1.weight", "layer2.0.bn1.running_var"):
        assert torch.equal(own.resnet.state_dict()[name], weights[name])
    assert all(narrow[1].weight.any() for narrow in own.narrow)
    assert not any(b"private" in file.read_bytes() for file in scratch.glob("run/*/*.*"))


def test_a_later_run_never_gets_other_weights_than_it_names(weights, train, scratch):
    (path := scratch / "elsewhere/model.safetensors").parent.mkdir()
    save_file(weights, path)
    save_file(weights | {"bn1.bias": weights["bn1.bias"] + 1}, "model.safetensors")
    train(path, stage=1)
    assert train(path, stage=2).raters
    assert "`local:model.safetensors`" in (scratch / "run/docs/README.md").read_text("utf-8")
    with pytest.raises(DiffosegError, match="not the file that run started from"):
        train("model.safetensors", out="other", init="run")
    with pytest.raises(DiffosegError, match="keeps only the name of its file"):
        diffoseg.train("data", "other", config="run")
    for resume in (False, True):
        plain = train(None, out="plain", config="run", resume=resume)
        assert plain.network.encoder.pretrained is None


def test_a_checkpoint_gives_the_weights_that_it_wraps(weights, scratch):
    wrapped = {f"module.{name}": each for name, each in weights.items()}
    torch.save({"epoch": 3, "state_dict": wrapped | {"loss.scale": torch.ones(1)}}, "last.ckpt")
    torch.testing.assert_close(pretrained_weights("last.ckpt"), weights, rtol=0, atol=0)


def test_a_resnet_of_grey_pictures_keeps_its_first_layer(weights, scratch):
    grey = weights["conv1.weight"][:, 1:2].contiguous()
    save_file(weights | {"conv1.weight": grey}, "grey.safetensors")
    resnet = ResNetFeatures(18, 1, (8, 8, 8)).resnet
    assert torch.equal(starting_weights("grey.safetensors", resnet, 1)["conv1.weight"], grey)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_what_is_no_such_resnet_is_refused(weights, train, scratch):
    torch.save({"conv1.weight": Runs()}, "code.pth")
    save_file(
        {name: each for name, each in weights.items() if "layer2" not in name}, "a.safetensors"
    )
    (scratch / "cut.safetensors").write_bytes(b"\1" * 100)
    save_file(weights | {"bn1.bias": weights["bn1.bias"] * torch.nan}, "nan.safetensors")
    torch.save({"model": weights, "average": weights}, "two.pth")
    torch.save({"bn1.bias": weights["bn1.bias"]}, "old.pth", _use_new_zipfile_serialization=False)
    for source, settings, message in [
        ("nan.safetensors", {}, "impossible values in bn1.bias"),
        ("two.pth", {}, "holds 2 ResNets"),
        ("old.pth", {}, "older format"),
        (None, {"network.resnet": 18}, "network.pretrained is not set"),
        ("code.pth", {}, "could run code"),
        ("a.safetensors", {}, "has no weight layer2"),
        ("cut.safetensors", {}, "cannot be loaded"),
        ("absent.pth", {}, "cannot be read"),
        (NAME, {"network.backbone": "SegResNet"}, "and no backbone"),
    ]:
        with pytest.raises(DiffosegError, match=message):
            train(source, settings)
    assert not (scratch / "ran").exists()
