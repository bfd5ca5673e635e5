import pytest
import torch
from monai.data import MetaTensor
from monai.metrics import CumulativeIterationMetric

from diffoseg import DiffosegError, metrics
from diffoseg.utils.labels import MISSING

SAMPLES, RATERS = torch.randint(3, (2, 5, 4, 6, 7), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("kind", "function", "options"),
    [
        (metrics.GEDMetric, metrics.ged, {"convention": "diffoseg", "unbiased": True}),
        (metrics.SoftDiceMetric, metrics.soft_dice, {"thresholds": [0.25]}),
        (metrics.HMIoUMetric, metrics.hm_iou, {"convention": "diffoseg"}),
        (metrics.RaterDiceMetric, metrics.rater_dice, {}),
    ],
)
def test_batches_lists_and_arrays_aggregate_to_the_functions_mean(kind, function, options):
    metric = kind(num_classes=4, **options)
    assert isinstance(metric, CumulativeIterationMetric)
    metric(MetaTensor(SAMPLES[:2]), MetaTensor(RATERS[:2]))
    metric(list(SAMPLES[2:4]), list(RATERS[2:4]))
    metric(SAMPLES[4:].numpy(), RATERS[4:].numpy())
    expected = function(SAMPLES, RATERS, num_classes=4, **options)
    assert metric.aggregate().item() == pytest.approx(expected.mean().item(), abs=1e-6)
    torch.testing.assert_close(metric.aggregate("none"), expected.reshape(5, -1))
    metric.reset()
    with pytest.raises(DiffosegError, match="nothing has been scored"):
        metric.aggregate()


def test_a_rater_who_read_nothing_scores_nan_and_not_zero():
    raters = RATERS.clone()
    raters[:, 0] = raters[0, 1] = MISSING
    metric = metrics.RaterDiceMetric(num_classes=3, reduction="mean_batch")
    metric(RATERS, raters)
    torch.testing.assert_close(
        metric.aggregate(), torch.tensor([torch.nan, 1, 1, 1]), equal_nan=True
    )


def test_lists_of_different_lengths_are_refused():
    with pytest.raises(DiffosegError, match="5 cases and raters has 4"):
        metrics.GEDMetric(3)(list(SAMPLES), list(RATERS[:4]))
