"""The causal model of the attributes, against simulations whose noise is known."""

import numpy as np
import pytest
from scipy import special

from diffoseg import DiffosegError
from diffoseg.counterfactuals.editing import redrawn
from diffoseg.counterfactuals.mechanisms import conditioned, fitted
from diffoseg.counterfactuals.requests import outside_the_data, to_balance
from diffoseg.counterfactuals.variables import Graph, Variable


def brightness(size, noise):
    return 64 + 191 * special.expit(2 * size - 5 + 0.5 * noise)


@pytest.fixture(scope="module")
def world():
    """size -> brightness -> margin, and size -> kind."""
    rng = np.random.default_rng(0)
    size, noise = rng.uniform(1, 4, 3000), rng.normal(size=(2, 3000))
    light = brightness(size, noise[0])
    kind = (np.outer(size - 2.5, [-1, 0, 1]) + rng.gumbel(size=(3000, 3))).argmax(1)
    values = np.stack([size, light, light / 50 + 0.1 * noise[1], kind], 1)
    variables = [
        Variable(name="size"),
        Variable(name="brightness", causes=("size",)),
        Variable(name="margin", causes=("brightness",)),
        Variable(name="kind", causes=("size",), categories=tuple("abc")),
    ]
    variables = [each.scaled_to(own) for each, own in zip(variables, values.T, strict=True)]
    return fitted(variables, values, np.ones(values.shape, bool)), values, noise


def after(world, settings, conditioning, count=400):
    (variables, values, _), rng = world, np.random.default_rng(1)
    rows = values[:count]
    return np.array([conditioned(variables, r, settings, conditioning, values, rng) for r in rows])


def test_effects_follow_a_cause_with_each_cases_own_noise(world):
    new, noise = after(world, {0: 2.5}, "causal"), world[2][:, :400]
    truth = brightness(2.5, noise[0])
    assert np.abs(new[:, 1] - truth).mean() < 0.2 * truth.std()
    assert np.abs(new[:, 2] - (new[:, 1] / 50 + 0.1 * noise[1])).mean() < 0.02


def test_a_category_gets_its_new_frequencies_and_changes_only_as_it_must(world):
    old, new = world[1][:3000], after(world, {0: 4}, "causal", 3000)
    shares = np.bincount(new[:, 3].astype(int)) / len(new)
    assert shares == pytest.approx(special.softmax([-1.5, 0, 1.5]), abs=0.04)
    assert (new[:, 3] < old[:, 3]).mean() < 0.01


def test_only_undirected_conditioning_moves_a_cause_and_deterministic_moves_nothing(world):
    old = world[1][:400]
    assert (after(world, {1: 230}, "causal")[:, [0, 3]] == old[:, [0, 3]]).all()
    assert (after(world, {0: 3}, "deterministic")[:, 1:] == old[:, 1:]).all()
    like = world[1][np.abs(world[1][:, 1] - 230) < 3, 0]
    sizes = after(world, {1: 230}, "undirected")[:, 0]
    assert (sizes.mean(), sizes.std()) == pytest.approx((like.mean(), like.std()), abs=0.06)


@pytest.mark.parametrize(("before", "after"), [(0.9, 0.3), (0.2, 0.7), (0.5, 0.5)])
def test_a_rater_marks_as_often_as_the_new_attributes_say(before, after):
    rng = np.random.default_rng(0)
    was = rng.random(20_000) < before
    now = redrawn(was, before, after, rng.random(20_000))
    assert (now.mean(), (now != was).mean()) == pytest.approx(
        (after, abs(after - before)), abs=0.01
    )


@pytest.mark.parametrize(("count", "sizes"), [(None, [30] * 4), (14, [30, 8, 8, 8])])
def test_balancing_fills_the_smallest_groups_first_from_the_others(count, sizes):
    variables = [Variable(name=name, categories=("no", "yes")) for name in "ab"]
    cohort = np.repeat([[0.0, 0], [1, 1], [0, 1]], [30, 8, 2], axis=0)
    made = list(to_balance(variables, cohort, [0, 1], count, np.random.default_rng(0)))
    rows = np.array([[own[0], own[1]] for _, own in made])
    assert sorted(np.unique([*cohort, *rows], axis=0, return_counts=True)[1])[::-1] == sizes
    assert (cohort[[source for source, _ in made]] != rows).any(1).all()


def test_a_request_is_outside_by_its_range_or_its_combination(world):
    variables, values, _ = world
    asked = np.array([[2.5, 160, 3.2, 1], [4.2, 250, 5, 2], [1.2, 240, 4.8, 0]])
    assert outside_the_data(variables, values, list(map(str, range(3000))), asked) == [
        "",
        "size is not within 1.001 to 3.999",
        "no training case has attributes like these",
    ]


@pytest.mark.parametrize(
    ("arrows", "words"),
    [
        (["a:b", "B:c", "c:a"], "cycle: . causes . causes . causes"),
        (["a:a"], "cycle: a causes a"),
        (["a>b"], "not CAUSE:EFFECT"),
    ],
)
def test_causes_that_make_no_graph_are_refused(arrows, words):
    with pytest.raises(DiffosegError, match=words):
        Graph.of(arrows, (), ())
