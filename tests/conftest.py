import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def quick_digests():
    """The digests of patients' ids are slow on purpose. A model stores how slow."""
    from diffoseg.bundle import patients

    cost, patients.COST = patients.COST, 4
    return cost


@pytest.fixture(scope="session")
def real_data():
    """The folder of unpacked public data sets, named by DIFFOSEG_DATA."""
    folder = os.environ.get("DIFFOSEG_DATA")
    if not folder:
        pytest.skip("needs the public data sets: set DIFFOSEG_DATA (see docs/contributing.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Small 2-D phantoms with four synthetic raters. Tests must not change them."""
    from diffoseg.data import write_phantoms

    return write_phantoms(tmp_path_factory.mktemp("phantoms"), cases=140, shape=(32, 32))


@pytest.fixture(scope="session")
def trained(phantoms, tmp_path_factory):
    """A model trained briefly on `phantoms`, through both stages."""
    import diffoseg

    run = partial(diffoseg.train, phantoms, tmp_path_factory.mktemp("trained"), device="cpu")
    run(stage=1, iterations=325, overrides={"train.batch_size": 8})
    # Larger batches, or how often a rater misses a lesion would be learnt from too few draws.
    return run(stage=2, iterations=125, overrides={"train.batch_size": 24})
