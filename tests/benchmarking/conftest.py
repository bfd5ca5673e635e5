import pytest


@pytest.fixture(scope="module", autouse=True)
def no_reports():
    """Each row's own report.html takes most of a small benchmark's time, and has its own tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffoseg.scoring.results.scores_page", lambda *_: "")
        yield
