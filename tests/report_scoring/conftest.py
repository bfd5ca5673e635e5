import pytest


@pytest.fixture(scope="module", autouse=True)
def few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffoseg.report_scoring.statistics._RESAMPLES", 100)
        yield
