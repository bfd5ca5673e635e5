import hashlib

import pytest

import diffoseg
from diffoseg.nodules.outlining import Outliner

_VOTES = {}


@pytest.fixture(scope="session")
def lidc():
    return diffoseg.load("lidc", device="cpu")


@pytest.fixture(scope="module", autouse=True)
def plain_votes():
    """Most tests show the network crops that it has seen in another, so its answers are kept.

    A test of the network's own calls puts this, the plain method, back.
    """
    plain = Outliner._votes

    def votes(self, crop):
        key = (
            self.model.path,
            *self._crops.spacing,
            crop.shape,
            hashlib.sha256(crop.tobytes()).digest(),
        )
        if key not in _VOTES:
            _VOTES[key] = plain(self, crop)
        return _VOTES[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outliner, "_votes", votes)
        yield plain
    _VOTES.clear()
