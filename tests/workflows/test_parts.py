"""A bundle taken apart, and every part of it overridden."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import bundle, engines
from monai.networks.nets import SegResNet
from PIL import Image

import diffoseg
from diffoseg import DiffosegError
from scripts.ship_bundles import ship
from tests.training.test_backbones import Dilated
from tests.workflows.test_workflows import (
    LIDC,
    NPC,
    SMALL,
    command_line,
    contents,
    files,
    read,
    run,
)

HERE = __name__
SEEN = []


class Noting:
    def attach(self, engine):
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: SEEN.append(engine.state.output[0])
        )


def halved_loss(logits, label, noisy, timesteps):
    SEEN.append("loss")
    return torch.nn.functional.cross_entropy(logits, label[:, 0]) / 2


def area(samples, raters):
    return samples.float().mean((1, 2, 3))


def callable_named(name, module=HERE):
    return {"_target_": f"{module}.{name}", "_mode_": "callable"}


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


@pytest.fixture(scope="module")
def one(crops):
    return crops / "LIDC-IDRI-9000"


@pytest.fixture(scope="module")
def plain_masks(one, tmp_path_factory):
    diffoseg.predict(LIDC, one, out := tmp_path_factory.mktemp("plain"))
    return samples_in(out)


def workflow(root, name, kind):
    made = bundle.ConfigWorkflow(**files(root, name), workflow_type=kind)
    made.initialize()
    return made


def samples_in(folder):
    return np.stack([np.array(Image.open(path)) for path in sorted(folder.glob("*/sample_*"))])


@pytest.mark.parametrize("root", [LIDC, NPC], ids=["lidc", "npc"])
@pytest.mark.parametrize(
    ("name", "kind"), [("inference", "infer"), ("evaluate", "infer"), ("train", "train")]
)
def test_every_property_that_monai_asks_for_is_there_without_any_data(root, name, kind):
    made = workflow(root, name, kind)
    assert made.check_properties() == []
    assert (
        isinstance(made.trainer, engines.Trainer)
        if kind == "train"
        else isinstance(made.evaluator, engines.Evaluator)
    )
    assert made.channel_def["0"] == "background"


def test_the_parts_alone_draw_the_masks_that_predict_writes(one, tmp_path):
    (path,) = one.rglob("images/*.png")
    parts = workflow(LIDC, "inference", "infer")
    parts.network_def.load_state_dict(torch.load(LIDC / "models/model.pt"))
    item = parts.preprocessing({"image": str(path)})
    item["pred"] = parts.inferer(item["image"][None], parts.network_def)[0]
    diffoseg.predict(LIDC, path, tmp_path)
    assert samples_in(tmp_path).any()
    assert (parts.postprocessing(item)["pred"].numpy() != samples_in(tmp_path)).mean() < 1e-5


def test_the_parts_of_a_resampling_model_end_on_the_files_grid(few, tmp_path):
    settings = {"train.batch_size": 2, "input.spacing": [2, 2]}
    model = diffoseg.train(few, tmp_path, iterations=2, overrides=settings)
    parts = workflow(tmp_path, "inference", "infer")
    item = parts.preprocessing({"image": few / "phantom0000/image.nii.gz"})
    item["pred"] = parts.inferer(item["image"][None], model.network)[0]
    assert item["pred"].shape == (16, 16, 16)
    assert parts.postprocessing(item)["pred"].shape == (16, 32, 32)


@pytest.mark.parametrize(
    "override",
    [
        {"inferer#num_samples": 3},
        {"inferer#seed": 5},
        {"preprocessing#transforms#2#window": [0, 400]},
        {
            "postprocessing#transforms#0": {
                "_target_": "ScaleIntensityd",
                "keys": "pred",
                "minv": None,
                "maxv": None,
                "factor": -1,
            }
        },
    ],
    ids=lambda override: next(iter(override)),
)
def test_an_override_of_a_part_changes_the_masks(one, plain_masks, tmp_path, override):
    run(LIDC, "inference", one, tmp_path / "changed", **override)
    assert not np.array_equal(plain_masks, samples_in(tmp_path / "changed"))


def test_an_override_of_the_chain_changes_the_masks_where_the_denoiser_draws_them(one, tmp_path):
    ship(Path(__file__).parents[1] / "stored/release4/lidc", tmp_path)
    found = []
    for number, override in enumerate(({}, {"inferer#steps": 1}, {"scheduler#first_level": 0.4})):
        run(tmp_path / "diffoseg_lidc", "inference", one, tmp_path / str(number), **override)
        found.append(samples_in(tmp_path / str(number)).tobytes())
    assert len(set(found)) == 3


def test_masks_come_back_from_a_turned_image_and_the_consensus_follows_the_postprocessing(tmp_path):
    rows, columns = np.ogrid[-64:64, -64:64]
    image = 255 / (1 + np.exp(np.hypot(rows / 2, columns) - 6))
    Image.fromarray(image.astype(np.uint8)).save(tmp_path / "crop.png")
    config = read(LIDC / "configs/inference.json")
    turned = [*config["preprocessing"]["transforms"], {"_target_": "Rotate90d", "keys": "image"}]
    options = {"preprocessing#transforms": turned, "rater": "rank4"}
    run(LIDC, "inference", tmp_path / "crop.png", tmp_path / "turned", **options)
    tall, wide = np.ptp(
        np.argwhere(np.array(Image.open(tmp_path / "turned/crop/rater_rank4.png"))), axis=0
    )
    assert tall > 1.5 * wide > 0
    with pytest.raises(DiffosegError, match="RestoreGridd"):
        run(
            LIDC,
            "inference",
            tmp_path / "crop.png",
            tmp_path / "lost",
            **{"postprocessing#transforms": []},
            **options,
        )
    cleared = {"_target_": "ThresholdIntensityd", "keys": "pred", "threshold": 1}
    steps = [*config["postprocessing"]["transforms"], cleared]
    run(
        LIDC,
        "inference",
        tmp_path / "crop.png",
        tmp_path / "cleared",
        **{"postprocessing#transforms": steps},
    )
    assert not np.array(Image.open(tmp_path / "cleared/crop/consensus.png")).any()


def test_handlers_see_each_case_and_evaluation_takes_metrics(crops, tmp_path):
    handlers = [{"_target_": f"{HERE}.Noting"}]
    run(LIDC, "inference", crops, tmp_path / "masks", handlers=handlers, num_samples=1)
    assert [output["folder"] for output in SEEN] == sorted(tmp_path.glob("masks/[!.]*"))
    run(
        LIDC,
        "evaluate",
        crops,
        tmp_path / "scores",
        handlers=handlers,
        metrics={"area": callable_named("area")},
    )
    scores = read(tmp_path / "scores/scores.json")["metrics"]
    assert SEEN[3]["ged"] == pytest.approx(scores["ged"]["mean"])
    assert 0 < scores["area"]["mean"] < 0.1


def test_training_records_the_overrides_of_its_parts(crops, tmp_path):
    overrides = {
        "network_def#width": 8,
        "network_def#spotter": "false",
        "network_def#backbone": "SegResNet",
        "scheduler#first_level": 0.1,
        "loss#kind": "kl",
        "train#preprocessing#transforms#0#rotation": 30,
        "train#trainer#max_epochs": 1,
    }
    run(LIDC, "train", crops, tmp_path, **SMALL | overrides)
    model = diffoseg.load(tmp_path)
    network, diffusion = model.config.network, model.config.diffusion
    assert (network.width, network.spotter, type(model.network.encoder.net)) == (
        8,
        False,
        SegResNet,
    )
    assert (diffusion.first_level, diffusion.loss, model.config.augment.rotation) == (0.1, "kl", 30)
    assert model.raters == []


def test_training_takes_the_users_own_loss_transform_handler_and_backbone(crops, one, tmp_path):
    own = {"network_def#backbone": callable_named("Dilated", Dilated.__module__)}
    overrides = {
        "loss": callable_named("halved_loss"),
        "train#preprocessing#transforms": [{"_target_": "RandGaussianNoised", "keys": "image"}],
        "train#handlers": [{"_target_": f"{HERE}.Noting"}],
    }
    run(LIDC, "train", crops, tmp_path / "run", **SMALL | own | overrides)
    assert SEEN[0] == "loss" and sum(isinstance(each, dict) for each in SEEN) == 2
    record = read(tmp_path / "run/configs/diffoseg.json")
    assert record["stages"][0]["transform"] == "RandGaussianNoised"
    assert not record["config"]["augment"]["flips"]
    assert not (tmp_path / "run/curve.csv").exists()
    with pytest.raises(DiffosegError, match="network_def#backbone"):
        run(tmp_path / "run", "inference", one, tmp_path / "masks")
    run(tmp_path / "run", "inference", one, tmp_path / "masks", **own)
    assert len(samples_in(tmp_path / "masks")) == 16


def test_training_starts_from_init_and_follows_other_data_and_old_style_overrides(
    crops, few, tmp_path
):
    run(LIDC, "train", crops, tmp_path / "on", init="@bundle_root", **SMALL)
    start, end = (
        diffoseg.load(root).network.encoder.stem[0].weight for root in (LIDC, tmp_path / "on")
    )
    torch.testing.assert_close(end, start, atol=0.02, rtol=0)
    settings = {"train.batch_size": 2, "network.width": 4, "data.raters": "halo,tight"}
    run(LIDC, "train", few, tmp_path / "other", iterations=2, overrides=settings)
    model = diffoseg.load(tmp_path / "other")
    assert (model.raters, model.config.network.width) == (["halo", "tight"], 4)


SCHEDULER = {"_target_": "diffoseg.diffusion.CategoricalScheduler"}
UNET = {"_target_": "SegResNet", "spatial_dims": 2}


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("inference", {"network_def#width": 32}, "width=16, but network_def has 32"),
        ("inference", {"network_def#widht": 32}, "Did you mean 'width'"),
        ("inference", {"network_def": UNET}, "network_def is a SegResNet"),
        ("inference", {"inferer": {"_target_": "SimpleInferer"}}, "draws no samples"),
        ("inference", {"scheduler#num_classes": 3}, "3 classes"),
        ("inference", {"scheduler#num_train_timesteps": 9}, "250 timesteps"),
        (
            "inference",
            {"preprocessing#transforms#0": {"_target_": "LoadImaged", "keys": "image"}},
            "LoadCased",
        ),
        (
            "inference",
            {"postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True}},
            "each sample",
        ),
        ("inference", {"dataset": {"_target_": "Dataset", "data": []}}, "dataset_dir"),
        ("inference", {"loss": {"_target_": "DiceLoss"}}, "'loss' is not a key"),
        ("evaluate", {"network_def#readings": 4}, "readings=12"),
        ("train", {"network_def": UNET}, "network_def#backbone"),
        ("train", {"network_def#num_classes": 5}, "this data needs 2"),
        ("train", {"loss": {"_target_": "DiceLoss"}}, r"\(logits, label, noisy, timesteps\)"),
        ("train", {"loss#kind": "kl", "network_def#kind": "unet"}, "loss would have no effect"),
        ("train", {"loss#reduction": "mean", "network_def#kind": "unet"}, "no use for this loss"),
        ("train", {"network_def#readings": 4, "network_def#kind": "unet"}, "no effect"),
        ("train", {"network_def#field_rho": 0.5}, "field_rho would have no effect"),
        ("train", {"train#inferer#scheduler": SCHEDULER}, "a scheduler of its own"),
        ("train", {"network_def#seed": 1, "seed": 2}, "Give one"),
        ("inference", {"steps": 5, "inferer#steps": 7}, "steps would have no effect"),
        ("train", {"loss#kind": "kl", "init": str(LIDC)}, "diffusion.loss is kl, not cross"),
        ("train", {"train#trainer#preset": "unet"}, "trains the network that it shows"),
        ("train", {"train#dataset#transform": None}, "MONAI drops such an override"),
        ("train", {"train#dataset#transform": "null"}, "To have none"),
        ("inference", {"preprocessing": None}, "MONAI drops such an override"),
        ("train", {"handlers": []}, "nearest known key is 'train#handlers'"),
        ("train", {"train#postprocessing": {}}, "'train#postprocessing' is not a key"),
        ("train", {"train#trainer#amp": True}, "'amp' is not a key"),
        ("train", {"train#trainer#max_epochs": 50}, "an epoch is a stage"),
        ("train", {"network_def#width": 8, "overrides": {"network.width": 4}}, "Give one"),
    ],
)
def test_an_override_that_cannot_take_effect_is_an_error(crops, tmp_path, name, override, message):
    with pytest.raises(DiffosegError, match=message):
        run(LIDC, name, crops, tmp_path / "out", **override)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--inferer#num_sample", "3", "Did you mean 'num_samples'"),
        ("--preprocessing#transforms#1#keys", "imag", "Key `imag`"),
        ("--network_def#backbone", str(callable_named("Net", "absent")), "'absent.Net'"),
    ],
)
def test_a_slip_has_no_traceback_on_monais_command_line(
    one, tmp_path, monkeypatch, capsys, flag, value, message
):
    monkeypatch.setattr(
        sys, "argv", ["", *command_line(LIDC, "inference", one, tmp_path), flag, value]
    )
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(Exception) as error:
        runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
    with pytest.raises(SystemExit, match="2"):
        sys.excepthook(error.type, error.value, error.tb)
    said = capsys.readouterr().err
    assert message in said and "Traceback" not in said
