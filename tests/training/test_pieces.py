import copy
from dataclasses import replace

import pytest
import torch

from diffoseg.config import preset_config
from diffoseg.config.training import TrainSettings
from diffoseg.training.budget import Budget, learning_rate, stage_budget
from diffoseg.training.objective import Objective
from diffoseg.training.optimiser import MovingAverage, Optimiser, orthogonalised
from diffoseg.transforms.augmentation import AugmentSettings, augment
from diffoseg.utils.devices import has_fast_bfloat16
from diffoseg.utils.rng import seeded

PLAIN = {"flips": False, "turns": False, "rotation": 0, "zoom": 0, "contrast": 0, "warped_share": 1}


def augmented(masks, **settings):
    inputs = masks[:, :2].float()
    settings = AugmentSettings(**PLAIN | settings)
    return augment(inputs, masks, settings, image_channels=1, generator=seeded(0))


@pytest.mark.parametrize(("shape", "ways"), [((8, 8), 8), ((8, 16), 4), ((3, 8, 8), 8)])
def test_flips_and_turns_are_lossless_and_move_image_and_masks_alike(shape, ways):
    masks = torch.randint(3, (1, 3, *shape), generator=seeded(1)).repeat(
        100, *[1] * (len(shape) + 1)
    )
    masks[:, 2] = -1
    inputs, moved = augmented(masks, flips=True, turns=True)
    torch.testing.assert_close(inputs, moved[:, :2].float(), atol=1e-4, rtol=0)
    exact = [m.rot90(k, (-2, -1)) for m in (masks[0], masks[0].flip(-1)) for k in range(4)]
    assert all(any(torch.equal(mask.long(), e) for e in exact) for mask in moved)
    assert len(moved.unique(dim=0)) == ways


def test_rotation_keeps_a_missing_rater_missing_and_noise_spares_the_position():
    masks = torch.ones(4, 3, 16, 16, dtype=torch.int8)
    masks[:, 2] = -1
    inputs, moved = augmented(masks, rotation=45, zoom=0.3, noise=0.1)
    assert torch.equal(moved, masks)
    assert float(inputs[:, 0].std()) == pytest.approx(0.1, rel=0.15)
    torch.testing.assert_close(inputs[:, 1], torch.ones(4, 16, 16))


def draw_targets(model, stage, raters, generator):
    network = copy.deepcopy(model.network)
    if stage == 1:
        network.prompt_block = None
    quantiles = torch.full(raters.shape[:2], 0.5)
    return Objective(network, model.spec, None, 0, stage).draw_targets(raters, generator, quantiles)


def test_stage_two_learns_the_prompted_raters_own_mask_and_never_a_missing_one(trained):
    raters = torch.randint(2, (64, 4, 8, 8), generator=seeded(2))
    raters[:, 1] = -1
    targets = draw_targets(trained, 2, raters, seeded(3))
    chosen = targets.prompt.argmax(1)
    assert set(chosen.tolist()) == {0, 2, 3}
    assert (targets.x_0 == raters[torch.arange(64), chosen].unsqueeze(1)).all()


def test_a_missed_lesion_does_not_shrink_the_shape_that_is_learnt(trained):
    raters = torch.zeros(32, 4, 1, 2, dtype=torch.long)
    raters[1:, 0], raters[1:, 1, 0, 0] = 1, 1
    panel = draw_targets(trained, 1, raters, seeded(4))
    assert panel.vote[:2, :, 0].tolist() == [[[1, 1], [0, 0]], [[0, 0.5], [1, 0.5]]]
    own = draw_targets(trained, 2, raters[1:], seeded(4))
    assert torch.equal(own.vote.flatten(1).any(1), own.prompt.argmax(1) < 2)


def test_misses_are_counted_among_the_raters_who_read_the_case(trained):
    raters = torch.zeros(32, 4, 1, 2, dtype=torch.long)
    raters[1:, 0], raters[2:, 3] = 1, -1
    panel = draw_targets(trained, 1, raters, seeded(4))
    assert panel.missed[:3].tolist() == pytest.approx([1, 3 / 4, 2 / 3])
    own = draw_targets(trained, 2, raters[1:], seeded(4))
    assert torch.equal(own.missed, 1 - own.prompt[:, 0])


def test_the_miss_weight_adds_the_cross_entropy_of_the_empty_share(trained):
    images = torch.randn(2, 1, 16, 16, generator=seeded(5))
    raters = torch.zeros(2, 4, 16, 16, dtype=torch.long)
    raters[:, 0, 4:9, 4:9] = 1
    network = copy.deepcopy(trained.network)
    network.prompt_block = None

    batch = {"image": images, "raters": raters, "undrawn": torch.zeros(2, 4, dtype=int)}

    def loss(weight):
        settings = {"train.miss_weight": weight, "train.precision": "float32", "augment": PLAIN}
        spec = replace(trained.spec, config=trained.config.updated(settings))
        return Objective(network, spec, None, 0, 1)(batch, seeded(6))

    empty = network.empty_probability(network.encode(images), None)
    entropy = -(0.75 * empty.log() + 0.25 * (1 - empty).log()).mean()
    torch.testing.assert_close(loss(3) - loss(0), 3 * entropy, atol=1e-3, rtol=1e-3)


def test_the_moving_average_forgets_the_start_of_a_short_run():
    layer = torch.nn.Linear(1, 1)
    layer.bias.data.fill_(100)
    average = MovingAverage(layer, decay=0.9999)
    for iteration in range(100):
        layer.bias.data.fill_(iteration % 2)
        average.update(iteration)
    assert average.network.bias.item() == pytest.approx(0.5, abs=0.05)


def test_the_stages_share_one_budget():
    counted = TrainSettings(iterations=1000, stage2_share=0.3)
    assert [stage_budget(counted, s, (1, 2), 0).iterations for s in (1, 2)] == [700, 300]
    assert stage_budget(counted, 2, (2,), 0).iterations == 1000
    timed = TrainSettings(minutes=2, stage2_share=0.25)
    assert [stage_budget(timed, s, (1, 2), 100).seconds for s in (1, 2)] == [75, 100]
    assert stage_budget(timed, 2, (1, 2), -5).seconds == 15


@pytest.mark.parametrize(("pace", "seconds"), [(0.01, 80), (0.2, 70), (2, 50)])
def test_a_slow_stage_one_leaves_time_for_stage_two_to_learn(pace, seconds):
    budget = stage_budget(TrainSettings(), 1, (1, 2), 100)
    while budget.progress < 1:
        budget.done += 1
        budget.agreed = pace * budget.done
    assert budget.agreed == pytest.approx(seconds, abs=2 * pace)


@pytest.mark.parametrize(("iterations", "late"), [(1, 1), (2, 1), (21, 4)])
def test_a_stage_of_any_length_has_a_last_part(iterations, late):
    marks = [Budget(iterations, 0, done).in_last(0.15) for done in range(iterations)]
    assert marks == [False] * (iterations - late) + [True] * late
    assert Budget(None, 100).in_last(1) and not Budget(None, 100).in_last(0.15)


def test_only_a_share_of_the_patches_is_warped():
    masks = torch.randint(2, (1, 2, 8, 8), generator=seeded(0)).expand(400, -1, -1, -1)
    moved = augmented(masks, rotation=180, zoom=0.3, warped_share=0.25)[1]
    assert (moved != masks).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(("elapsed", "expected"), [(200, 1.0), (750, 0.55), (1000, 0.1)])
def test_the_learning_rate_falls_to_its_end_with_the_clock(elapsed, expected):
    settings = TrainSettings(learning_rate=1, final_learning_rate=0.1, decay_share=0.5)
    budget = Budget(None, 1000, done=100)
    budget.started -= elapsed
    assert learning_rate(settings, budget) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("rank", [2, 32])
def test_orthogonalising_is_five_rounds_of_the_quintic_on_each_singular_value(rank):
    matrix = torch.randn(32, rank, generator=seeded(1)) @ torch.randn(rank, 99, generator=seeded(2))
    left, sizes, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    sizes = sizes / sizes.norm()
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    wanted = (left * sizes @ right).float()
    torch.testing.assert_close(orthogonalised(matrix), wanted, atol=1e-3, rtol=0)


def test_orthogonalising_keeps_the_directions_and_evens_their_sizes():
    matrix = torch.randn(8, 40, generator=seeded(4)) * torch.logspace(0, 1, 8)[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(sizes, torch.eye(8), atol=0.35, rtol=0)


@pytest.mark.parametrize(
    ("features", "fast"), [({"avx2": True}, False), ({"amx_bf16": True}, True)]
)
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, features, fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
    assert has_fast_bfloat16(torch.device("cpu")) is fast


def test_a_kernel_steps_along_its_orthogonalised_gradient():
    layers = torch.nn.Sequential(
        *(torch.nn.Conv2d(a, b, 3) for a, b in [(16, 32), (32, 32), (32, 16)])
    )
    settings = preset_config("fast").train.model_copy(update={"weight_decay": 0})
    before = [layer.weight.detach().clone() for layer in layers]
    layers(torch.randn(2, 16, 12, 12, generator=seeded(0))).square().sum().backward()
    Optimiser(layers, settings).step(0.2)
    for layer, old in zip(layers, before, strict=True):
        alone = orthogonalised(layer.weight.grad.flatten(1)).view(old.shape)
        torch.testing.assert_close(old - layer.weight, alone, atol=1e-3, rtol=0)
