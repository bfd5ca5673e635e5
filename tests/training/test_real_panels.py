"""Uneven panels, partial readings, paired organs, mixed channels and frozen layers."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import diffoseg
from diffoseg import DiffosegError
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.networks import build_network
from diffoseg.networks.methods import METHODS, is_built_in
from diffoseg.training.readings import MOST_WEIGHT, Readings, imputed, vote_of
from diffoseg.transforms import NormaliseIntensityd
from diffoseg.utils.rng import seeded

SIDE = 32
QUICK = {"train.batch_size": 4, "network.width": 8}


def disc(radius, row=16, column=16):
    rows, columns = np.ogrid[:SIDE, :SIDE]
    return np.hypot(rows - row, columns - column) <= radius


def save(folder, files):
    for name, pixels in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.float32 if name.endswith("tif") else np.uint8)).save(path)


def picture(number, *shapes):
    noise = np.random.default_rng(number).integers(0, 30, (SIDE, SIDE))
    return noise + sum(shapes)


def train(folder, iterations=1, stage=1, **options):
    options["overrides"] = QUICK | options.get("overrides", {})
    data = options.pop("data", folder / "data")
    return diffoseg.train(data, folder / "run", iterations=iterations, stage=stage, **options)


def shares(present, repeats, draws=4000):
    """Of the targets, where a method weighs the raters that it is shown alike."""
    readings, rng = Readings(present, 0 * present, repeats), np.random.default_rng(0)
    total = np.zeros(present.shape)
    cases = readings.cases(draws, rng)
    for case, shown in zip(cases, readings.shown(cases, rng), strict=True):
        total[case] += shown / shown.sum() / draws
    return total


@pytest.mark.parametrize("seed", range(4))
def test_each_rater_teaches_equally_and_each_of_their_readings_too(seed):
    rng = np.random.default_rng(seed)
    present = rng.random((10, 3)) < [0.9, 0.5, 0.2]
    present[:, 0] |= ~present.any(1)
    present[0] = True
    repeats = rng.integers(1, 3, 10)
    wanted = present * repeats[:, None] / (repeats @ present) / 3
    np.testing.assert_allclose(shares(present, repeats), wanted, atol=0.025)
    np.testing.assert_allclose(shares(present, repeats).sum(0), 1 / 3, atol=0.025)


def test_a_whole_panel_is_shown_whole_and_a_single_reading_does_not_take_over():
    readings = Readings(np.ones((3, 4), bool), np.zeros((3, 4), int), [1, 1, 1])
    assert readings.shown([0] * 50, np.random.default_rng(0)).all()
    present = np.arange(400)[:, None] < [400, 1]
    share = shares(present, [1] * 400)[:, 1].sum()
    assert share == pytest.approx(MOST_WEIGHT / (400 + MOST_WEIGHT), abs=0.012)


def test_a_rater_who_read_a_tenth_of_the_cases_is_half_of_the_panel(tmp_path):
    for number in range(44):
        masks = {"ana.png": disc(4)} | ({"bo.png": disc(10)} if number % 11 == 0 else {})
        save(tmp_path / f"data/c{number}", {"image.png": picture(number, 150 * disc(7)), **masks})
    rows = "".join(f"c{number},train\n" for number in range(44))
    (tmp_path / "data/splits.csv").write_text("patient,split\n" + rows)
    # Long enough to learn bo's four images by heart.
    model = train(tmp_path, 300)
    assert model.raters == []
    vote = model.sample(picture(99, 150 * disc(7))[None, None], 200)[0].float().mean(0)
    assert 0.35 < vote[disc(9) & ~disc(5)].mean() < 0.65


def test_repeated_cases_are_seen_as_often_and_a_resume_notices(tmp_path):
    for number in range(3):
        image = picture(number, 100 * (number == 0) * disc(99) + 100 * disc(5))
        save(tmp_path / f"data/c{number}", {"image.png": image, "ana.png": disc(5)})
    (tmp_path / "data/splits.csv").write_text("patient,split\nc0,train\nc1,train\nc2,val\n")
    cases, bright = diffoseg.data.MultiRaterDataset(tmp_path / "data"), []

    def look(patch):
        bright.append(bool(patch["image"].min() > -0.5))
        return patch

    many = {"train.batch_size": 100}
    train(tmp_path, 2, data=cases[[0] * 9 + [1]], transform=look, overrides=many)
    assert np.mean(bright) == pytest.approx(0.9, abs=0.06)
    with pytest.raises(DiffosegError, match="Only train, evaluate and score"):
        diffoseg.predict(tmp_path / "run", cases, out=tmp_path / "masks")
    with pytest.raises(DiffosegError, match="on other patients, images or masks"):
        train(tmp_path, 2, data=cases[[0, 1]], transform=look, overrides=many, resume=True)


def test_imputing_keeps_what_was_drawn_and_follows_the_vote_for_the_rest():
    labels, vote, count = torch.tensor([0, 1, 3, 4]), torch.tensor([0.4, 0.1, 0.3, 0.2]), 4000
    raters = torch.tensor([0, 1, 2, 3, -1], dtype=torch.int8).expand(count, -1)
    votes = vote.view(1, 4, 1).expand(count, -1, 5)
    drawn = imputed(raters, torch.full((count,), 2), labels, votes, seeded(0))
    assert (drawn[:, [0, 3, 4]] == raters[:, [0, 3, 4]]).all()
    assert set(drawn[:, 1:3].unique().tolist()) == {1, 2}
    assert (drawn[:, 1:3] == 2).float().mean() == pytest.approx(0.3 / 0.4, abs=0.025)
    assert (
        imputed(raters, torch.zeros(count, dtype=int), labels, votes, seeded(0)) == raters
    ).all()


@pytest.mark.parametrize("kind", list(filter(is_built_in, METHODS)))
def test_every_method_has_a_vote_to_impute_from(kind):
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 3, "num_raters": 2}
    network = build_network(kind=kind, **sizes)
    features = network.encode(torch.rand(2, 1, 32, 32, generator=seeded(0)))
    for prompt in (None, torch.eye(2)):
        vote = vote_of(network, features, prompt, CategoricalScheduler(num_classes=3))
        torch.testing.assert_close(vote.sum(1), torch.ones(2, 32, 32))


def test_a_structure_is_learnt_though_most_cases_lack_it_and_nobody_drew_all(tmp_path, caplog):
    def shapes(number):
        shift = number % 5 - 2
        return disc(9, 12 + shift, 12), disc(4, 12 + shift, 12), disc(4, 25, 25 + shift)

    def image(number):
        organ, core, node = shapes(number)
        return picture(number, 70 * organ, 140 * core, 140 * node)

    for number in range(16):
        organ, core, node = shapes(number)
        masks = {"ana/organ.png": organ, "bo/node.png": node}
        masks |= {"ana/core.png": core} if number % 4 == 0 else {}
        save(tmp_path / f"data/c{number}", {"image.png": image(number), **masks})
    model = train(tmp_path, 500, "both")
    assert model.raters == ["ana", "bo"]
    assert "is a copy" not in caplog.text
    for rater in (None, "ana", "bo"):
        drawn = model.unpack(model.segment(image(99)[None, None], rater)[0])
        for name, truth in zip(("organ", "core", "node"), shapes(99), strict=True):
            own = drawn[name].numpy()
            assert 2 * (own & truth).sum() / (own.sum() + truth.sum()) > 0.8, (rater, name)


@pytest.mark.parametrize(
    ("second", "position"),
    [
        (lambda number: disc(4, 16, 24), "axes"),
        (lambda number: disc(2, 16, 14), "none"),
        (lambda number: disc(4, 16, 24 if number % 2 else 4), "none"),
    ],
    ids=["paired", "nested", "either side"],
)
def test_structures_that_keep_their_sides_are_not_mirrored(tmp_path, second, position):
    for number in range(8):
        labels = np.where(second(number), 2, disc(4, 16, 14))
        files = {"image.png": picture(number, 150 * (labels > 0)), "ana.png": labels}
        save(tmp_path / f"data/c{number}", files)
    config = train(tmp_path).config
    assert (config.input.position, config.augment.flips) == (position, position == "none")


@pytest.mark.parametrize(
    ("first", "second", "windows"),
    [
        ((0, 1), 1.0, ((0, 255), (0, 1))),
        ((0, 1), 0.002, ((0, 255), (0, pytest.approx(0.002)))),
        ((0, 1), 200, None),
        ((0, 9), 1.0, (None, (0, 1))),
        ((-1000, 7), 8.0, ((pytest.approx(-50, abs=1), pytest.approx(353, abs=1)), None)),
    ],
    ids=["probability", "faint", "colour", "mr", "ct and pet"],
)
def test_each_channel_gets_the_scale_of_its_kind(tmp_path, first, second, windows):
    for number in range(4):
        image = first[0] + first[1] * picture(number, 150 * disc(7))
        files = {"image.tif": image, "extra.tif": second * disc(6), "ana.png": disc(7)}
        save(tmp_path / f"data/c{number}", files)
    train(tmp_path, overrides={"data.image": "image,extra"})
    model = diffoseg.load(tmp_path / "run")
    assert model.config.input.channel_windows == windows
    inputs = model.preprocessing({"image": _item(tmp_path)})
    assert (inputs["image"][:2].flatten(1).std(1) > 0.3).all()


def test_a_pair_is_known_though_each_case_has_one_of_it(tmp_path):
    for number in range(12):
        image, side = picture(number, 150 * (disc(4, 16, 8) | disc(4, 16, 24))), number % 2
        files = {"image.png": image, f"ana/gland_{'LR'[side]}.png": disc(4, 16, 8 + 16 * side)}
        save(tmp_path / f"data/c{number}", files)
    assert train(tmp_path).config.input.position == "axes"


def test_settings_from_other_data_that_would_spoil_these_are_derived_anew(tmp_path, phantoms):
    for number in range(4):
        labels = disc(4, 16, 8) + 2 * disc(4, 16, 24)
        files = {"image.tif": picture(number, 700 * (labels > 0)) - 1000, "ana.png": labels}
        save(tmp_path / f"data/c{number}", files)
    eight_bit = {"input.normalisation": "8-bit", "input.window": [0, 255]}
    earlier = diffoseg.train(
        phantoms, tmp_path / "earlier", iterations=1, overrides=QUICK | eight_bit
    )
    assert earlier.config.augment.flips
    config = train(tmp_path, config=earlier.path).config
    assert (config.input.normalisation, config.input.position) == ("ct", "axes")
    assert not (config.augment.flips or config.augment.turns)
    asked = {"augment.flips": True, "input.window": [0, 9]}
    config = train(tmp_path, config=earlier.path, overrides=asked, force=True).config
    assert (config.augment.flips, config.input.window) == (True, (0, 9))


def _item(folder):
    overrides = {"data.image": "image,extra"}
    return diffoseg.data.MultiRaterDataset(folder / "data", overrides=overrides)[0]["image"]


def test_a_probability_on_another_scale_is_refused():
    normalise = NormaliseIntensityd("image", "mr", channel_windows=((0, 255), (0, 1)))
    image = torch.tensor([[[0, 255.0]], [[0.25, 1]]])
    assert normalise({"image": image})["image"].tolist() == [[[-1, 1]], [[-0.5, 1]]]
    with pytest.raises(DiffosegError, match="channel 2 runs from 0 to 255"):
        normalise({"image": image.flip(0)})


class PartlyFrozen(nn.Sequential):
    def __init__(self, spatial_dims, in_channels, out_channels):
        frozen = nn.Sequential(nn.Conv2d(in_channels, 16, 1), nn.Conv2d(16, 16, 3, padding=1))
        frozen.append(nn.BatchNorm2d(16))
        for weight in frozen.parameters():
            nn.init.constant_(weight, 0.1)
        super().__init__(frozen.requires_grad_(False), nn.Conv2d(16, out_channels, 1))
        nn.init.zeros_(self[1].weight)


def test_frozen_layers_and_their_statistics_stay_as_they_are(tmp_path):
    diffoseg.data.write_phantoms(tmp_path / "data", cases=4, shape=(16, 16))
    free = {"train.freeze_stage1": False}
    trained = train(tmp_path, 6, "both", backbone=PartlyFrozen, overrides=free).network.encoder.net
    for name, weight in PartlyFrozen(2, 1, 8)[0].state_dict().items():
        assert torch.equal(trained[0].state_dict()[name], weight), name
    assert trained[1].weight.any()
