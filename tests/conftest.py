import csv
import gc
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


# Files of a few long tests. They go first, or one worker would end with them while the rest idle.
LONG = ("real_data", "notebooks", "docstrings", "bands", "adapt", "augment", "rivals", "exports")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG)
    # Or every collection of garbage would search the libraries' million lasting objects.
    gc.freeze()


@pytest.fixture(scope="session")
def read_csv():
    return lambda path: list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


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
def run():
    """The command line, in this process."""
    from diffoseg.cli.main import cli

    return lambda *words: CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


def made_once(tmp_path_factory, name, make):
    """The folder that `make` fills, shared by all of pytest-xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(folder.with_suffix(".lock")):
        if not (done := folder.with_suffix(".done")).exists():
            make(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def training_phantoms(tmp_path_factory):
    """Under a name that no folder of tests overrides, or `trained` would depend on their order."""
    from diffoseg.data import write_phantoms

    make = partial(write_phantoms, cases=140, shape=(32, 32))
    return made_once(tmp_path_factory, "phantoms", make)


@pytest.fixture(scope="session")
def phantoms(training_phantoms):
    """Small 2-D phantoms with four synthetic raters. Tests must not change them."""
    return training_phantoms


@pytest.fixture(scope="session")
def trained(training_phantoms, tmp_path_factory):
    """A model trained briefly on `phantoms`, through both stages. Tests must not change it."""
    import diffoseg

    def train(folder):
        run = partial(diffoseg.train, training_phantoms, folder, device="cpu")
        run(stage=1, iterations=325, overrides={"train.batch_size": 8})
        # Larger batches, or how often a rater misses a lesion would be learnt from too few draws.
        run(stage=2, iterations=125, overrides={"train.batch_size": 24})

    return diffoseg.load(made_once(tmp_path_factory, "trained", train), device="cpu")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder. What an example registers does not reach other tests."""
    from diffoseg.data.layouts import discovery
    from diffoseg.networks.methods import METHODS

    monkeypatch.chdir(tmp_path)
    layouts = list(discovery.LAYOUTS)
    with patch.dict(METHODS):
        yield tmp_path
    discovery.LAYOUTS[:] = layouts


@pytest.fixture
def after_the_demo(scratch, trained, training_phantoms):
    """The working folder of someone who has run `diffoseg demo`."""
    (scratch / "diffoseg-demo").mkdir()
    (scratch / "diffoseg-demo/run").symlink_to(trained.path)
    (scratch / "diffoseg-demo/phantoms").symlink_to(training_phantoms)
    return scratch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a missing tool or data set is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("optional"):
        report.outcome, report.longrepr = "failed", f"CI may not skip: {report.longrepr[-1]}"
    return report
