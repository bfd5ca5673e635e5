import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of unpacked public data sets, named by DIFFOSEG_DATA."""
    folder = os.environ.get("DIFFOSEG_DATA")
    if not folder:
        pytest.skip("needs the public data sets: set DIFFOSEG_DATA (see docs/contributing.md)")
    return Path(folder)
