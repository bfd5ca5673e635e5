import shutil

import pytest

from diffoseg.data.opening import open_data


@pytest.fixture
def unseen(phantoms, tmp_path):
    """A copy of six phantoms that `trained` has not seen."""
    for entry in open_data(phantoms).select("test")[:6]:
        shutil.copytree(phantoms / entry.id, tmp_path / "data" / entry.id)
    return tmp_path / "data"
