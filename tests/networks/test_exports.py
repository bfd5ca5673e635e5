"""MONAI's exports give what PyTorch does, at other sizes than they were exported with."""

import json

import onnxruntime
import pytest
import torch
from monai import bundle
from monai.networks.nets import DiffusionModelUNet

import diffoseg
from diffoseg.networks import build_network, paper
from diffoseg.utils.rng import seeded
from tests.networks.test_networks import disturb

NETWORKS = {
    "local": {"kind": "fast", "latent": "local", "width": 4, "readings": 4},
    "prob-unet": {"kind": "prob-unet", "width": 4},
    "paper": {"kind": "paper"},
    "SegResNet in 3-D": {"kind": "unet", "backbone": "SegResNet", "spatial_dims": 3, "width": 4}
    | {"backbone_args": {"blocks_down": [1, 1], "blocks_up": [1]}},
}
SIZES = {2: [(1, 48, 48), (3, 21, 37), (2, 5, 8)], 3: [(1, 8, 8, 8), (2, 9, 21, 5)]}


def stored(name, folder):
    """A network, and the arguments that name its files."""
    if name == "lidc":
        model = diffoseg.load("lidc", device="cpu")
        files = {"ckpt_file": "models/model.pt", "meta_file": "configs/metadata.json"}
        files["config_file"] = "configs/inference.json"
        return model.network, {key: str(model.path / file) for key, file in files.items()}
    arguments = {"spatial_dims": 2, "in_channels": 2, "num_classes": 3, "num_raters": 0}
    arguments |= NETWORKS[name]
    disturb(network := build_network(**arguments).eval())
    torch.save(network.state_dict(), folder / "model.pt")
    config = {"network_def": {"_target_": "diffoseg.networks.build_network", **arguments}}
    (folder / "config.json").write_text(json.dumps(config))
    files = {"ckpt_file": folder / "model.pt", "config_file": folder / "config.json"}
    return network, {key: str(file) for key, file in files.items()}


def with_one_block_a_level(dims, **arguments):
    return DiffusionModelUNet(dims, **arguments | {"num_res_blocks": 1})


def nodules(count, *sides):
    """Discs of several sizes, on which the shipped model's typical masks differ."""
    axes = torch.meshgrid([torch.arange(side) - (side - 1) / 2 for side in sides], indexing="ij")
    distance = torch.stack(axes).norm(dim=0)
    images = [
        torch.stack([torch.tanh(radius - distance), 2 * torch.exp(-distance / 12)])
        for radius in (11, 0, 5)[:count]
    ]
    return torch.stack(images) + torch.randn(count, 2, *sides, generator=seeded(0)) / 20


@pytest.mark.parametrize("name", ["lidc", *NETWORKS])
def test_both_exports_take_any_batch_and_image_size(name, tmp_path, monkeypatch):
    # An export takes time for each layer, and a level's second block has no new kind of layer.
    monkeypatch.setattr(paper, "DiffusionModelUNet", with_one_block_a_level)
    network, given = stored(name, tmp_path)
    # From an example of one image, PyTorch may conclude that there is always one.
    given["input_shape"] = (2, 2, 32, 32) if network.dims == 2 else (2, 2, 16, 16, 16)
    bundle.ckpt_export("network_def", tmp_path / "model.ts", **given)
    scripted = torch.jit.load(tmp_path / "model.ts")
    axes = {"input_names": ["image"], "dynamic_axes": {"image": [0, *range(2, 2 + network.dims)]}}
    if name == "paper":  # PyTorch's newer exporter takes over a minute for it.
        given["use_trace"], axes["dynamo"] = True, False
    bundle.onnx_export("network_def", str(tmp_path / "model.onnx"), converter_kwargs=axes, **given)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for size in SIZES[network.dims]:
        batch = nodules(*size)
        with torch.no_grad():
            expected = torch.cat([network(image[None]) for image in batch])
            assert expected.shape == (size[0], network.num_classes, *size[1:])
            torch.testing.assert_close(scripted(batch), expected, atol=1e-3, rtol=1e-4)
        (found,) = session.run(None, {"image": batch.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-3, rtol=1e-4)
