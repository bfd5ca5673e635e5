import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from diffoseg.utils.resampling import resample, resample_axis
from diffoseg.utils.rng import seeded

sides = st.tuples(st.integers(1, 300), st.integers(1, 20))


@given(sides, sides)
def test_it_equals_pytorchs_antialiased_interpolation(shape, wanted):
    image = torch.rand(2, *shape, generator=seeded(0))
    expected = functional.interpolate(image[None], wanted, mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(resample(image, wanted), expected, atol=1e-4, rtol=0)


def test_places_beyond_the_ends_repeat_the_edge():
    places = torch.tensor([-5, 0.25, 1.5, 9], dtype=torch.float64)
    found = resample_axis(torch.tensor([[4, 8, 0]]), 1, places)
    assert found[0].tolist() == pytest.approx([4, 5, 4, 0])
