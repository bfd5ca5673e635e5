from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffoseg.diffusion.process import add_noise, noisy_marginal, one_hot, posterior, step_back
from diffoseg.losses import cross_entropy, kl_divergence
from diffoseg.utils.rng import seeded

classes = st.integers(2, 5)


def rising_levels(count):
    return st.lists(st.integers(0, 100), min_size=count, max_size=count, unique=True).map(
        lambda levels: [level / 100 for level in sorted(levels)]
    )


def chance(to, start, kept, num_classes):
    return kept * (to == start) + (1 - kept) / num_classes


def bayes(x_a, x_0, a, b, num_classes):
    joint = torch.tensor(
        [
            chance(x_b, x_0, b, num_classes) * chance(x_a, x_b, a / b, num_classes)
            for x_b in range(num_classes)
        ]
    )
    return joint / joint.sum()


def pixel(label, num_classes):
    return one_hot(torch.tensor([[[label]]]), num_classes)


@given(classes, rising_levels(2))
def test_posterior_equals_bayes_rule(num_classes, levels):
    a, b = levels
    for x_a, x_0 in product(range(num_classes), repeat=2):
        found = posterior(pixel(x_a, num_classes), pixel(x_0, num_classes), a=a, b=b)
        torch.testing.assert_close(found.flatten(), bayes(x_a, x_0, a, b, num_classes))


@given(classes, rising_levels(2))
def test_posterior_of_a_soft_prediction_is_the_mixture_of_posteriors(num_classes, levels):
    a, b = levels
    p_0 = torch.randn(num_classes, generator=seeded(0)).softmax(0)
    expected = sum(p_0[k] * bayes(1, k, a, b, num_classes) for k in range(num_classes))
    torch.testing.assert_close(
        posterior(pixel(1, num_classes), p_0.view(1, -1, 1, 1), a=a, b=b).flatten(), expected
    )


@given(classes, rising_levels(2))
def test_a_step_draws_each_label_as_often_as_bayes_rule_says(num_classes, levels):
    a, b = levels
    logits, uniforms = (
        torch.randn(num_classes, generator=seeded(0)),
        (torch.arange(500) + 0.5) / 500,
    )
    for x_a in range(num_classes):
        drawn = step_back(
            one_hot(torch.full((1, 500), x_a), num_classes),
            logits.view(1, -1, 1).expand(-1, -1, 500),
            uniforms[None],
            a=a,
            b=b,
        )
        expected = sum(
            p * bayes(x_a, k, a, b, num_classes) for k, p in enumerate(logits.softmax(0))
        )
        found = drawn[0].mean(1)
        torch.testing.assert_close(found, expected, atol=1.01 / 500, rtol=0)


@given(classes, rising_levels(3))
def test_two_reverse_strides_equal_one(num_classes, levels):
    a, b, c = levels
    for x_a, x_0 in product(range(num_classes), repeat=2):
        clean = pixel(x_0, num_classes)
        first = posterior(pixel(x_a, num_classes), clean, a=a, b=b).flatten()
        twice = sum(
            first[x] * posterior(pixel(x, num_classes), clean, a=b, b=c) for x in range(num_classes)
        )
        torch.testing.assert_close(twice, posterior(pixel(x_a, num_classes), clean, a=a, b=c))


def test_two_forward_strides_equal_one():
    p_0 = torch.randn(2, 3, 2, 4, 5, generator=seeded(1)).softmax(1)
    twice = noisy_marginal(noisy_marginal(p_0, alpha_bar=0.7), alpha_bar=0.2)
    torch.testing.assert_close(twice, noisy_marginal(p_0, alpha_bar=0.14))


def test_noise_follows_the_marginal_at_each_images_own_level():
    x_0, levels = torch.full((3, 30, 30, 30), 2), torch.tensor([0.0, 0.4, 1.0])
    x_a = add_noise(x_0, alpha_bar=levels, num_classes=3, generator=seeded(2))
    expected = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [0.2, 0.2, 0.6], [0, 0, 1]])
    torch.testing.assert_close(x_a.mean((2, 3, 4)), expected, atol=0.01, rtol=0)


def test_kl_loss_equals_its_definition():
    logits, a, b = torch.tensor([0.3, -1.0, 2.0]), 0.2, 0.5
    true = bayes(0, 1, a, b, 3)
    predicted = sum(logits.softmax(0)[k] * bayes(0, k, a, b, 3) for k in range(3))
    found = kl_divergence(logits.view(1, 3, 1, 1), pixel(1, 3), pixel(0, 3), a=a, b=b)
    torch.testing.assert_close(found, (true * (true / predicted).log()).sum()[None])


@pytest.mark.parametrize("b", [0.5, 1.0])
def test_kl_loss_is_zero_with_a_finite_gradient_for_a_perfect_prediction(b):
    x_0, x_a = torch.randint(3, (2, 2, 4, 4), generator=seeded(3))
    logits = (200 * one_hot(x_0, 3)).requires_grad_()
    loss = kl_divergence(logits, one_hot(x_0, 3), one_hot(x_a, 3), a=0.3, b=b).sum()
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert logits.grad.isfinite().all()


def test_cross_entropy_equals_pytorchs_in_float32_for_bfloat16_logits():
    logits = torch.randn(2, 3, 4, 4, generator=seeded(4)).bfloat16()
    x_0 = torch.randint(3, (2, 4, 4), generator=seeded(5))
    expected = torch.nn.functional.cross_entropy(logits.float(), x_0)
    torch.testing.assert_close(cross_entropy(logits, one_hot(x_0, 3)).mean(), expected)
