from itertools import combinations, product

import numpy as np
import pytest

from diffoseg.metrics import packing
from diffoseg.metrics.agreement import disagreement
from diffoseg.metrics.packing import pack


def iou(a, b):
    return (a & b).sum() / (a | b).sum() if (a | b).any() else 1


@pytest.mark.parametrize(("shape", "classes"), [((19, 23), 2), ((5, 9, 11), 3)])
def test_maps_and_figures_equal_brute_force(shape, classes, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK", 512)
    panel, *raters = masks = np.random.default_rng(0).integers(classes, size=(4, 5, *shape))
    masks[:, :, : shape[0] // 2] = 0
    masks[1:3, 0] = 0
    packed = {name: pack(own, classes) for name, own in zip("abc", raters, strict=True)}
    found = disagreement(pack(panel, classes), packed)

    pairs = [pair for a, b in combinations(raters, 2) for pair in product(a, b)]
    between = np.mean([a != b for a, b in pairs], axis=0)
    apart = [
        sum(np.abs((own == k).mean(0) - (panel == k).mean(0)) for k in range(classes)) / 2
        for own in raters
    ]
    overlap = np.mean([iou(a == k, b == k) for a, b in pairs for k in range(1, classes)])
    np.testing.assert_allclose(found.between_raters, between, atol=1e-6)
    np.testing.assert_allclose(found.against_panel, np.mean(apart, axis=0), atol=1e-6)
    assert (found.pixels, found.relative) == pytest.approx((between.sum(), 1 - overlap))
    assert found.size == np.count_nonzero(panel) / len(panel)
    assert list(found.departures.values()) == pytest.approx([own.sum() for own in apart])


def test_where_nobody_marks_anything_there_is_no_disagreement():
    nothing = pack(np.zeros((3, 8, 9), np.uint8), 2)
    found = disagreement(nothing, {"a": nothing, "b": nothing})
    assert (found.pixels, found.relative, found.size) == (0, 0, 0)
    assert found.between_raters.shape == (8, 9)
    assert not found.between_raters.any()
