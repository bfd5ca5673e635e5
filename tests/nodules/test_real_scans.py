"""The shipped model on two real scans. `benchmarks/clicks.py` reads them and chooses the points."""

from dataclasses import replace

import clicks
import numpy as np
import pytest
import SimpleITK as sitk
from nodule_data import reconstructed, vessel_points
from nodules import measured
from PIL import Image

import diffoseg
from diffoseg.nodules.growth import Comparison, Measured
from diffoseg.nodules.points import point_at
from diffoseg.nodules.visits import lung_at
from diffoseg.transforms.lesion_crops import Crops


@pytest.fixture(scope="module")
def nodules(real_data):
    return {nodule.name: nodule for nodule in clicks.scan_nodules(real_data)}


@pytest.mark.parametrize(
    ("name", "first", "centre"),
    [
        ("0002_nodule-0", 11, (363, 345)),
        ("0003_nodule-0", 2, (346, 368)),
        ("0003_nodule-1", 10, (349, 365)),
        ("0003_nodule-2", 21, (197, 307)),
        ("0003_nodule-3", 21, (219, 221)),
    ],
)
def test_crops_are_the_training_pictures_voxels_in_one_window(
    lidc, nodules, real_data, name, first, centre
):
    folder = real_data / "LIDC-IDRI-slices" / f"LIDC-IDRI-{name.replace('_', '/')}" / "images"
    count = len(list(folder.glob("*.png")))
    pictures = np.stack([Image.open(folder / f"slice-{number}.png") for number in range(count)])
    scan, (row, column) = nodules[f"LIDC-IDRI-{name}"].scan, centre
    densities = scan.image[0, first : first + count, row - 64 : row + 64, column - 64 : column + 64]
    # The training pictures are these very voxels, each slice scaled to its own range and rounded.
    low, high = (end(densities, (1, 2), keepdims=True).astype(float) for end in (np.min, np.max))
    np.testing.assert_allclose(
        pictures, 255 * (densities - low) / (high - low), atol=0.5 + 1e-9, rtol=0
    )
    (crop,) = Crops(scan, lidc.spec.fingerprint).cut(range(first, first + count), centre)
    np.testing.assert_allclose(crop, np.interp(densities, (-1024, 600), (0, 255)), atol=1e-4)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_click_gives_the_readers_nodule_and_so_does_one_beside_it(
    lidc, nodules, tmp_path, number
):
    nodule = nodules[f"LIDC-IDRI-0003_nodule-{number}"]
    scan = nodule.scan
    point = scan.geometry.affine[:3] @ [*nodule.centre, 1]
    (case,) = diffoseg.predict(lidc, scan.path, tmp_path, at=point)
    mask = sitk.GetArrayFromImage(sitk.ReadImage(case / "consensus.nii.gz")) > 0
    assert clicks.dice(mask, nodule.majority) >= 0.7
    assert (mask & ~clicks.at_home(nodule, nodules.values())).sum() <= 0.05 * mask.sum()
    for direction in ([1, 0, 0], [0, -1, 1], [-1, 1, 1]):
        drawn = clicks.with_rules(lidc, scan, clicks.shifted(nodule, np.array(direction)), 0)
        assert clicks.dice(mask, clicks.consensus(scan, *drawn)) >= 0.9


def test_each_nodules_lung_is_read_from_the_picture(nodules):
    sides = [lung_at(n.scan, point_at(n.scan, n.centre)) for n in nodules.values()]
    assert sides == ["left", "left", "left", "left", "right"]


def test_clear_lung_gives_an_empty_consensus(lidc, nodules):
    points = clicks.lung_points(list(nodules.values()), 20)
    votes = [clicks.with_rules(lidc, scan, index, 0)[1].mean(0).max() for scan, index in points]
    assert sum(vote < 0.5 for vote in votes) >= 18


def test_ground_glass_gets_a_volume_and_clicks_on_vessels_get_a_warning(lidc, nodules, monkeypatch):
    # That second search only ever adds to another warning.
    monkeypatch.setattr("diffoseg.nodules.measuring._if_ras", lambda *_: [])
    faint = nodules["LIDC-IDRI-0002_nodule-0"]
    found = measured(lidc, faint.scan, faint.centre)
    assert found.volume.low < faint.volumes.min() < found.volume.high
    assert [warning.split(",")[0] for warning in found.warnings] == ["ground glass"]
    clicked = [measured(lidc, *point) for point in vessel_points(list(nodules.values()), 10, 1)]
    assert sum(not each.warnings for each in clicked) <= 1
    for number in (1, 2, 3):
        solid = nodules[f"LIDC-IDRI-0003_nodule-{number}"]
        assert not measured(lidc, solid.scan, solid.centre).warnings


def test_a_click_in_ground_glass_under_a_solid_nodule_gives_the_ground_glass(lidc, nodules):
    faint = nodules["LIDC-IDRI-0003_nodule-0"]
    top = np.argwhere(faint.readers.any(0))[-50]
    central, high = (measured(lidc, faint.scan, index) for index in (faint.centre, top))
    assert high.summary() == central.summary()
    assert central.volume.low < faint.volumes[0] < central.volume.high
    # In slices of 5 mm the two are one.
    own = Measured(faint.scan, central.middle, central.diameter, central.volume)
    thick, centre = reconstructed(
        faint.scan, faint.centre, "Slices of 5 mm", np.random.default_rng(1)
    )
    assert Comparison(lidc, own, replace(own, scan=thick, middle=point_at(thick, centre))).merged
