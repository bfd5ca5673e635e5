import numpy as np
import pytest

from diffoseg import DiffosegError
from diffoseg.data import write_phantoms
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom


def dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


@pytest.mark.parametrize("shape", [(32, 32), (64, 48), (16, 32, 32)])
def test_each_synthetic_rater_keeps_its_style(shape):
    cases = [make_phantom(index, shape=shape) for index in range(60)]
    missed = 0
    for case in cases:
        tight, generous, forgetful, halo = (mask > 0 for mask in case.masks.values())
        assert tight.any() and (halo >= tight).all() and (generous >= forgetful).all()
        assert dice(tight, generous) < 0.6 and dice(halo, generous) < 0.9
        assert not forgetful.any() or tight.sum() < forgetful.sum() < generous.sum()
        glow, background = case.image[0][halo & ~generous], case.image[0][~halo & ~generous]
        assert glow.mean() > background.mean() + 0.05
        missed += not forgetful.any()
    assert 10 <= missed <= 30


def test_a_mask_depends_on_seed_and_index_alone():
    mask = make_phantom(3, seed=1).masks["halo"]
    np.testing.assert_array_equal(make_phantom(3, seed=1, raters=["halo"]).masks["halo"], mask)
    assert (make_phantom(3, seed=2).masks["halo"] != mask).any()


def test_written_phantoms_read_back_with_their_classes_and_splits(tmp_path):
    settings = {"shape": (12, 24, 20), "num_classes": 3, "seed": 4}
    cohort = open_data(write_phantoms(tmp_path, cases=7, **settings))
    case, made = cohort.entries[2].load(), make_phantom(2, **settings)
    assert [len(cohort.select(split)) for split in ("train", "val", "test")] == [5, 1, 1]
    assert np.unique(case.masks["generous"]).tolist() == [0, 1, 2]
    np.testing.assert_array_equal(case.image, made.image)
    np.testing.assert_equal(dict(case.masks), made.masks)
    with pytest.raises(DiffosegError, match="earlier results"):
        write_phantoms(tmp_path)
    assert len(open_data(write_phantoms(tmp_path, cases=2, force=True)).select("all")) == 2


@pytest.mark.parametrize(
    "request_", [{"shape": (64,)}, {"num_classes": 1}, {"raters": ["tigth"]}, {"cases": 0}]
)
def test_a_bad_request_writes_nothing(tmp_path, request_):
    with pytest.raises(DiffosegError):
        write_phantoms(tmp_path, **request_)
    assert not list(tmp_path.iterdir())


def test_the_halo_and_the_vessel_are_separate_styles():
    case = make_phantom(3, raters=("plain", "halo", "vessel", "halo-vessel"))
    plain, halo, vessel, both = (mask > 0 for mask in case.masks.values())
    assert min((halo & ~vessel).sum(), (vessel & ~halo).sum()) > 0.2 * plain.sum()
    assert (both ^ (halo | vessel)).sum() < 0.1 * both.sum()
    without = make_phantom(3).image[0]
    assert (case.image[0] - without)[vessel & ~plain].mean() > 0.15
