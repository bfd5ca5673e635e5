"""The shipped bundles and run folders, as MONAI runs them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import bundle

import diffoseg
from diffoseg import DiffosegError
from diffoseg.utils.installed import shipped_bundles
from tests.data.builders import itk_image, save, save_npc

LIDC, NPC = shipped_bundles()["lidc"], shipped_bundles()["npc"]
CONFIGS = ("inference", "evaluate", "train", "multi_gpu_train")
SMALL = {"iterations": 2, "overrides": {"train.batch_size": 2}}
# From MONAI's bundle specification, whose schema would have to be downloaded.
REQUIRED = """version monai_version pytorch_version numpy_version required_packages_version
    task description authors copyright network_data_format"""
REQUIRED_OF_TENSORS = """type format modality num_channels spatial_shape dtype value_range
    is_patch_data channel_def"""


def files(root, workflow):
    return {
        "meta_file": str(root / "configs/metadata.json"),
        "config_file": str(root / f"configs/{workflow}.json"),
    }


def arguments(root, workflow, data, out):
    folders = {"bundle_root": str(root), "dataset_dir": str(data), "output_dir": str(out)}
    return files(root, workflow) | folders


def run(root, workflow, data, out, /, **overrides):
    try:
        bundle.run(**arguments(root, workflow, data, out) | overrides)
    except RuntimeError as error:
        cause = error
        while isinstance(cause, RuntimeError):
            cause = cause.__cause__
        raise cause or error from None


def command_line(root, workflow, data, out):
    return ["run", *(f"--{k}={value}" for k, value in arguments(root, workflow, data, out).items())]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(params=["lidc", "npc", "run"])
def root(request):
    return shipped_bundles().get(request.param) or request.getfixturevalue("trained").path


@pytest.fixture(params=["lidc", "run"])
def with_data(request, crops, few):
    """A bundle that has weights, and data that suits it."""
    is_lidc = request.param == "lidc"
    return (LIDC, crops) if is_lidc else (request.getfixturevalue("trained").path, few)


def test_a_bundle_holds_what_the_specification_requires(root):
    metadata = read(root / "configs/metadata.json")
    assert set(REQUIRED.split()) <= set(metadata)
    formats = metadata["network_data_format"]
    for tensor in (formats["inputs"]["image"], formats["outputs"]["pred"]):
        assert set(REQUIRED_OF_TENSORS.split()) <= set(tensor)
        assert len(tensor["channel_def"]) == tensor["num_channels"]
    assert "licen" in (root / "LICENSE").read_text()
    card = " ".join((root / "docs/README.md").read_text().lower().split())
    for words in ("## data", "## scores", "## limits", "not for clinical decisions"):
        assert words in card


def test_every_config_holds_no_logic_and_a_network_that_fits_the_metadata(root):
    for workflow in CONFIGS:
        expressions = re.findall(r'"\$.*"', (root / f"configs/{workflow}.json").read_text())
        assert expressions in (['"$@evaluator.run()"'], ['"$@train#trainer.run()"'])
        bundle.verify_net_in_out("network_def", **files(root, workflow), device="cpu")


def test_monai_loads_the_weights(with_data):
    root, _ = with_data
    network = bundle.load(root.name, bundle_dir=root.parent, device="cpu")
    expected = diffoseg.load(root, device="cpu").network.state_dict()
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)


def test_a_bundle_and_the_api_write_the_same_files_for_a_seed(with_data, tmp_path):
    root, data = with_data
    options = {"num_samples": 4, "rater": "all"}
    run(root, "inference", data, tmp_path / "bundle", seed=3, **options)
    diffoseg.predict(root, data, tmp_path / "3", seed=3, **options)
    diffoseg.predict(root, data, tmp_path / "4", seed=4, **options)
    ours, same, other = (contents(tmp_path / name) for name in ("bundle", "3", "4"))
    assert ours == same
    assert any(ours[name] != other[name] for name in ours if name.name.startswith("sample_"))


def test_a_bundle_and_the_api_give_the_same_scores(with_data, tmp_path):
    root, data = with_data
    run(root, "evaluate", data, tmp_path / "bundle", seed=3)
    scores = diffoseg.evaluate(root, data, out=tmp_path / "api", seed=3)
    assert read(tmp_path / "bundle/scores.json")["metrics"] == scores["metrics"]


def test_a_bundle_trains_a_new_bundle_with_its_own_settings(with_data, tmp_path):
    root, data = with_data
    run(root, "train", data, tmp_path, **SMALL)
    new, own = diffoseg.load(tmp_path).config, diffoseg.load(root).config
    assert (new.preset, new.input, new.network) == (own.preset, own.input, own.network)
    assert new.train.patch_size == own.train.patch_size
    assert ("Armato" in (tmp_path / "docs/README.md").read_text()) == (root == LIDC)


def test_a_bundle_takes_a_point_and_representative_sets_as_the_api_does(tmp_path):
    slices, rows, columns = np.ogrid[-4:5, -80:80, -80:80]
    nodule = (2 * slices) ** 2 + rows**2 + columns**2 < 36
    scan = np.where(nodule, 30, -850) + np.random.default_rng(0).normal(0, 20, nodule.shape)
    save(tmp_path / "ct.nii.gz", itk_image(scan.astype(np.int16), (0.8, 0.8, 1.6), (-70, 0, 0)))
    data = tmp_path / "ct.nii.gz"
    # The point is as MONAI's command line hands over --at -6,64,6.4.
    run(LIDC, "inference", data, tmp_path / "bundle", at=(-6, 64, 6.4), representative="true")
    diffoseg.predict("lidc", data, tmp_path / "api", at="-6,64,6.4", representative=True)
    assert contents(tmp_path / "bundle") == contents(tmp_path / "api")


def test_the_npc_bundle_trains_the_network_that_it_describes(tmp_path):
    for seed, name in enumerate(("training/Sample_0", "training/Sample_1", "validation/Sample_0")):
        save_npc(tmp_path / f"data/{name}.h5", seed=seed)
    run(NPC, "train", tmp_path / "data", tmp_path / "run", **SMALL)
    assert diffoseg.load(tmp_path / "run").config.preset == "npc"
    trained, shipped = (read(root / "configs/train.json") for root in (tmp_path / "run", NPC))
    assert trained["scheduler"].pop("lowest_level") and not shipped["scheduler"].pop("lowest_level")
    assert (
        trained["train"]["trainer"].pop("preset"),
        shipped["train"]["trainer"].pop("preset"),
    ) == (None, "npc")
    assert trained == shipped


@pytest.mark.parametrize("workflow", ["inference", "evaluate"])
def test_the_npc_bundle_says_that_it_has_no_weights(few, tmp_path, workflow):
    with pytest.raises(DiffosegError, match=r"(?s)no weights.*train\.json"):
        run(NPC, workflow, few, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("workflow", "override", "message"),
    [
        ("inference", {"num_sample": 4}, "nearest known key is 'num_samples'"),
        ("inference", {"out": "masks"}, "'out' is not a key"),
        ("inference", {"inferer#sead": 1}, "Did you mean 'seed'"),
        ("inference", {"force": "maybe"}, "true or false"),
        ("inference", {"output_dir": 2024_01_05}, r"Start the path with \./"),
        ("inference", {"rater": 7}, "no rater '7'"),
        ("evaluate", {"spilt": "val"}, "nearest known key is 'split'"),
        ("train", {"iteration": 2}, "nearest known key is 'iterations'"),
        ("train", {"overrides": "seed=1"}, "Write it as"),
        ("multi_gpu_train", {"minute": 2}, "nearest known key is 'minutes'"),
    ],
)
def test_a_bad_override_is_an_error(crops, tmp_path, workflow, override, message):
    with pytest.raises(DiffosegError, match=message):
        run(LIDC, workflow, crops, tmp_path / "out", **override)
    assert not (tmp_path / "out").exists()


def test_a_key_of_the_users_own_is_accepted_if_it_is_used(crops, tmp_path):
    run(LIDC, "inference", crops, tmp_path, mine=2, num_samples="@mine", steps="null")
    assert {len(list(case.glob("sample_*"))) for case in tmp_path.glob("[!.]*")} == {2}


def test_force_false_on_monais_command_line_replaces_nothing(crops, tmp_path):
    diffoseg.predict(LIDC, crops, tmp_path, num_samples=1)
    before = contents(tmp_path)
    words = [*command_line(LIDC, "inference", crops, tmp_path), "--force", "false"]
    command = [sys.executable, "-m", "monai.bundle", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "earlier results" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents(tmp_path) == before
    run(LIDC, "inference", crops, tmp_path, num_samples=2, force="true")
    assert contents(tmp_path) != before


def test_a_bundle_of_the_first_release_still_runs(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format1"
    run(stored / "run", "inference", stored / "prepared", tmp_path, num_samples=2)
    assert (tmp_path / "unseen/sample_01.nii.gz").is_file()


@pytest.mark.parametrize("name", ["run", "prob-unet"])
def test_the_parts_of_a_stored_bundle_still_train_and_refuse_a_slip(name, few, tmp_path):
    stored = Path(__file__).parents[1] / "stored/release4" / name
    run(stored, "train", few, tmp_path, **SMALL | {"network_def#width": 6})
    new, own = diffoseg.load(tmp_path).config, diffoseg.load(stored).config
    assert new.network == own.network.updated({"width": 6})
    run(stored, "inference", few / "phantom0000", tmp_path / "masks", num_samples=1)
    with pytest.raises(DiffosegError, match="nearest known key is 'iterations'"):
        run(stored, "train", few, tmp_path / "other", iteration=2)


def test_training_keeps_a_card_and_a_licence_that_the_user_wrote(trained, few, tmp_path):
    folder = shutil.copytree(trained.path, tmp_path / "run")
    card, licence = folder / "docs/README.md", folder / "LICENSE"
    licence.write_text("Mine.")
    assert "98 train" in card.read_text()
    diffoseg.train(few, folder, force=True, **SMALL)
    assert "2 train" in card.read_text()
    card.write_text("Mine too.")
    diffoseg.train(few, folder, force=True, **SMALL)
    assert (licence.read_text(), card.read_text()) == ("Mine.", "Mine too.")
