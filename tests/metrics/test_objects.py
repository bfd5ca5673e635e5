import numpy as np
import pytest
from scipy import ndimage

from diffoseg.metrics.functional import pack_checked
from diffoseg.metrics.shapes import object_scores


def scores(*masks):
    packed = pack_checked(np.stack(masks).astype(np.uint8), "masks", 2)
    names = ("object_f1", "count_error", "cl_dice")
    return dict(zip(names, object_scores(packed, 1)[:, 0, 1, 0], strict=True))


def objects(mask):
    labels, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return [labels == number for number in range(1, count + 1)]


@pytest.mark.parametrize("shape", [(30, 40), (9, 14, 16)])
@pytest.mark.parametrize("seed", range(5))
def test_object_f1_and_the_count_agree_with_brute_force(shape, seed):
    shared, own = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, *shape)), (0, *[1] * len(shape))
    )
    first, second = shared > shared.std(), shared + own / 3 > shared.std()
    ours, theirs = objects(first), objects(second)
    matches = sum((a & b).sum() / (a | b).sum() > 0.5 for a in ours for b in theirs)
    found = scores(first, second)
    assert 0 < found["object_f1"] == pytest.approx(2 * matches / (len(ours) + len(theirs)))
    assert found["count_error"] == abs(len(ours) - len(theirs))


def test_cl_dice_forgives_a_thicker_vessel_but_not_a_shorter_one():
    thin, thick, half, empty = np.zeros((4, 15, 100), bool)
    thin[7], thick[6:9], half[7, :50] = True, True, True
    assert scores(thin, thick)["cl_dice"] > 0.97
    assert scores(thin, half)["cl_dice"] == pytest.approx(2 * 0.5 / 1.5)
    assert scores(thin, empty) == {"object_f1": 0, "count_error": 1, "cl_dice": 0}
    assert scores(empty, empty) == {"object_f1": 1, "count_error": 0, "cl_dice": 1}
