import pytest

import diffoseg
from tests.conftest import made_once


@pytest.fixture(scope="session")
def calibrated(trained, training_phantoms, tmp_path_factory):
    def make(folder):
        diffoseg.calibrate(trained, training_phantoms, out=folder, split="all")

    return diffoseg.load(made_once(tmp_path_factory, "calibrated", make), device="cpu")
