"""Telling two nodules apart, whatever the scans' origins and orientations."""

import numpy as np
import pytest
import SimpleITK as sitk

from diffoseg.data.opening import open_scan
from diffoseg.data.options import DataOptions
from diffoseg.nodules.visits import lies_elsewhere, lung_at

RIGHT, LEFT, BEHIND = np.array([(-60, -20, 0), (50, -20, 0), (-60, 25, 0)])


@pytest.fixture
def chest(tmp_path):
    """A body in air, with three nodules of different sizes. Its middle is at `shift`."""
    z, y, x = np.ogrid[-21:22:3, -120:121:3, -180:181:3]
    values = np.where(np.hypot(x / 140, y / 95) < 1, 30, -1000) + 0 * z
    values[:, (np.hypot((abs(x) - 65) / 50, y / 70) < 1)[0]] = -850
    for (a, b, _), radius in zip((RIGHT, LEFT, BEHIND), (6, 8, 10), strict=True):
        values[(x - a) ** 2 + (y - b) ** 2 + z**2 < radius**2] = 30

    def chest(shift=(0, 0, 0), orientation="LPS", columns=slice(None)):
        image = sitk.GetImageFromArray(values.astype(np.int16))
        image.SetSpacing((3, 3, 3))
        image.SetOrigin(np.add(shift, (-180.0, -120, -21)))
        sitk.WriteImage(sitk.DICOMOrient(image[columns], orientation), tmp_path / "a.nii.gz")
        return open_scan(tmp_path / "a.nii.gz", DataOptions()).load()

    return chest


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "RPI", "PIL"])
def test_the_side_is_the_patients_wherever_the_origin_is(chest, orientation):
    for shift in [(0, 0, 0), (200, -50, 900), (-200, 0, 0)]:
        scan = chest(shift, orientation)
        assert [lung_at(scan, point + shift) for point in (RIGHT, LEFT)] == ["right", "left"]


def test_one_lung_and_the_air_beside_the_body_give_no_side(chest):
    assert lung_at(chest(columns=slice(60)), RIGHT) is None
    assert lung_at(chest(columns=slice(60, None)), LEFT) is None


def test_a_shared_frame_counts_only_if_the_pictures_bear_it_out(chest):
    first = chest()
    assert lies_elsewhere(first, RIGHT, chest(orientation="RAS"), BEHIND)
    for shift in (RIGHT - BEHIND, (0, 0, 300), (4, 4, 4)):
        assert not lies_elsewhere(first, RIGHT, chest(shift), RIGHT + shift)
