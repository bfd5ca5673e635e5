import pytest

from diffoseg.data import write_phantoms


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The first 14 of those that `trained` has learnt from."""
    return write_phantoms(tmp_path_factory.mktemp("data") / "phantoms", cases=14, shape=(32, 32))
