from itertools import permutations

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import diffoseg
from diffoseg.agreement.fusing import nested_labels, nested_structures
from diffoseg.io.regions import Region
from diffoseg.metrics.fusion import majority
from diffoseg.metrics.packing import pack
from tests.data.structure_builders import box, save_structures

same = np.testing.assert_array_equal


@given(st.integers(0, 2**31))
def test_structures_grow_by_what_every_observer_drew_in_them_and_no_more(seed):
    random, names, shape = np.random.default_rng(seed), "abcd", (5, 6)
    observers = []
    for _ in range(3):
        depth = random.random(shape)
        own = {"a": depth < 0.2, "b": depth < 0.5, "c": depth < 0.8, "d": depth > 0.6}
        observers.append({name: mask for name, mask in own.items() if random.random() < 0.6})
    fused = {name: random.random(shape) < 0.3 for name in names}
    expected = dict(fused)
    for inner, outer in [*permutations(names, 2)] * len(names):
        both = [(own[inner], own[outer]) for own in observers if {inner, outer} <= set(own)]
        if any(a.any() for a, _ in both) and all((a <= b).all() for a, b in both):
            expected[outer] = expected[outer] | expected[inner]
    fused, *observers = ({n: Region.of(m) for n, m in own.items()} for own in (fused, *observers))
    for name, region in nested_structures(fused, observers).items():
        same(region.whole(shape), expected[name])


def test_written_sets_keep_the_nesting_and_ignore_the_candidates(tmp_path):
    def strip(start, stop):
        return box((1, 5), (4, 12), (start, stop))

    drawn = {
        "a": {"GTV": strip(4, 16), "CTV": strip(3, 17)},
        "b": {"GTV": strip(4, 8), "CTV": strip(3, 9)},
        "c": {"CTV": strip(3, 9)},
        "tool": {"GTV": strip(4, 20), "CTV": strip(3, 9)},
    }
    save_structures(tmp_path / "data" / "p", drawn)
    kinds = ["majority", "staple"]
    diffoseg.raters(tmp_path / "data", out=tmp_path / "out", write=kinds, candidate="tool")
    for kind in kinds:
        for name, expected in {"GTV": strip(4, 16), "CTV": strip(3, 16)}.items():
            written = sitk.ReadImage(tmp_path / "out" / kind / "p" / f"{name}.nii.gz")
            same(sitk.GetArrayFromImage(written), expected)


@pytest.mark.parametrize("shape", [(20, 20), (2, 20, 20)])
@pytest.mark.parametrize(("ring", "core"), [(1, 2), (2, 1)])
def test_no_gap_opens_between_a_label_and_the_one_around_it(shape, ring, core):
    masks = np.zeros((3, *shape), int)
    for mask, (outer, inner) in zip(masks, [(1, 2), (1, 8), (6, 8)], strict=True):
        mask[..., outer:-outer, outer:-outer] = ring
        mask[..., inner:-inner, inner:-inner] = core
    same(nested_labels(pack(masks, 3), majority).labels(0), masks[1])
    # With the ring open for one rater, the classes are only neighbours.
    masks[0, ..., 1, 10] = 0
    packed = pack(masks, 3)
    same(nested_labels(packed, majority).labels(0), majority(packed).labels(0))
