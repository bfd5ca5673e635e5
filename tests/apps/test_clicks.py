"""Where the app takes a click to be. This needs no server."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from tests.data.builders import itk_image, noise, save
from tests.data.structure_builders import OBLIQUE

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
