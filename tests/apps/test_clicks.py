"""Where the app takes a click to be. This needs no server."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import diffoseg
from tests.data.builders import itk_image, noise, save
from tests.data.structure_builders import OBLIQUE
from tests.nodules.test_points import NODULE, read, synthetic_ct

WORKER = Path(__file__).parents[2] / "apps/monailabel/worker.py"


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, -1, 1), (1, -1, 1), (1, 1, -1)])
def test_a_click_lands_where_it_was_made(tmp_path, signs, suffix):
    scan = itk_image(noise((9, 8, 7)), direction=OBLIQUE * signs)
    clicked = scan.TransformIndexToPhysicalPoint((1, 5, 2))
    in_slicer = sitk.Flip(scan, [False, False, bool(np.prod(signs) < 0)])
    sent = in_slicer.TransformPhysicalPointToIndex(clicked)
    in_millimetres = runpy.run_path(str(WORKER))["in_millimetres"]
    path = str(save(tmp_path / f"scan{suffix}", scan))
    assert in_millimetres(path, sent) == pytest.approx(clicked, abs=1e-3)


def test_points_near_the_last_one_correct_its_nodule_and_the_others_are_left_alone(tmp_path):
    scan = synthetic_ct()[0]
    sitk.WriteImage(scan, path := str(tmp_path / "scan.nii.gz"))
    other, middle, added, removed = (
        scan.TransformPhysicalPointToIndex((NODULE + np.array([step, 0, 0])).tolist())
        for step in (55, 0, 9.5, -5.5)
    )
    request = {"image": path, "label": None, "all_segments": False}
    request |= {"foreground": [other, middle, added], "background": [removed]}
    answer = runpy.run_path(str(WORKER))["outline"](
        diffoseg.load("lidc"), request, tmp_path / "out"
    )
    mask = read(answer["file"]).T
    Path(answer["file"]).unlink()
    assert [mask[voxel] for voxel in (other, middle, added, removed)] == [0, 1, 1, 0]
