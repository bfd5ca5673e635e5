import pytest
import torch

from diffoseg import DiffosegError
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.losses import CategoricalDiffusionLoss
from diffoseg.utils.rng import seeded
from tests.diffusion.test_process import bayes

SCHEDULER = CategoricalScheduler(3, 10)
TIMESTEPS = torch.tensor([0, 4, 8])
LABEL = torch.randint(3, (3, 1, 2, 2), generator=seeded(0))
NOISY = SCHEDULER.add_noise(LABEL, TIMESTEPS, seeded(1))
LOGITS = torch.randn(3, 3, 2, 2, generator=seeded(2))


def test_the_default_is_the_cross_entropy_of_the_clean_mask():
    found = CategoricalDiffusionLoss(SCHEDULER)(LOGITS, LABEL, NOISY, TIMESTEPS)
    torch.testing.assert_close(found, torch.nn.functional.cross_entropy(LOGITS, LABEL[:, 0]))


def test_the_kl_loss_is_between_neighbouring_timesteps_by_brute_force():
    levels = SCHEDULER.alpha_bar(torch.arange(-1, 10)).tolist()
    expected = torch.zeros(3)
    for image, row, column in torch.ones(3, 2, 2).nonzero().tolist():
        step, x_t = int(TIMESTEPS[image]), int(NOISY[image, :, row, column].argmax())
        each = [bayes(x_t, k, levels[step + 1], levels[step], 3) for k in range(3)]
        true = each[LABEL[image, 0, row, column]]
        predicted = sum(
            p * q for p, q in zip(LOGITS[image, :, row, column].softmax(0), each, strict=True)
        )
        expected[image] += torch.xlogy(true, true / predicted).sum() / 4
    loss = CategoricalDiffusionLoss(SCHEDULER, "kl", reduction="none")
    torch.testing.assert_close(
        loss(LOGITS, LABEL, NOISY, TIMESTEPS), expected, atol=1e-4, rtol=1e-4
    )


def test_logits_without_a_background_channel_are_refused():
    with pytest.raises(DiffosegError, match=r"must be \(3, 3, 2, 2\)"):
        CategoricalDiffusionLoss(SCHEDULER)(LOGITS[:, 1:], LABEL, NOISY, TIMESTEPS)
