"""`train.balance`."""

import numpy as np
import pytest

import diffoseg
from diffoseg.data import write_phantoms
from diffoseg.training.balance import balanced
from diffoseg.training.readings import Readings


@pytest.mark.parametrize(("blank", "share"), [(0, 0), (10, 1 / 11), (900, 1 / 3)])
def test_groups_share_equally_what_cases_without_one_leave(blank, share):
    groups = np.array(["a"] * 95 + ["b"] * 5 + [""] * blank)
    weights = balanced(np.ones(len(groups)), groups)
    found = [weights[groups == name].sum() for name in ("a", "b", "")]
    assert found == pytest.approx([(1 - share) / 2, (1 - share) / 2, share])


def test_groups_are_drawn_equally_though_raters_read_different_cases():
    present = np.arange(40)[:, None] % [1, 3, 7] == 0
    groups = ["rare"] * 4 + ["common"] * 36
    readings = Readings(present, np.zeros((40, 3), int), [1] * 40, groups)
    drawn = np.array(readings.cases(20_000, np.random.default_rng(0)))
    assert (drawn < 4).mean() == pytest.approx(0.5, abs=0.015)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=10, shape=(16, 16))


def train(data, folder, sites, balance="Site", **more):
    rows = "".join(f"phantom{number},{site}\n" for number, site in enumerate(sites))
    (folder / "secret.csv").write_text(f"case,site\n{rows}")
    settings = {"data.attributes": folder / "secret.csv", "train.balance": balance}
    return diffoseg.train(data, folder / "run", iterations=3, overrides=settings, **more)


def test_training_draws_the_rare_group_and_keeps_no_path(data, tmp_path, monkeypatch):
    drawn, cases = [], Readings.cases
    monkeypatch.setattr(Readings, "cases", lambda *a: drawn.extend(own := cases(*a)) or own)
    run = train(data, tmp_path, "baaaaaaaaa").path
    assert 0.35 < drawn.count(0) / len(drawn) < 0.65
    assert not any(b"secret" in file.read_bytes() for file in run.rglob("*.*") if file.is_file())
    with pytest.raises(diffoseg.DiffosegError, match="finished run on other"):
        train(data, tmp_path, "abaaaaaaaa", resume=True)


@pytest.mark.parametrize(
    ("sites", "balance", "words"),
    [
        ("ababababab", "sites", "no attribute 'sites'.\nDid you mean 'site'"),
        ("ababababac", "site", "no training case whose site is 'c'"),
        ("aaaaaaaaaa", "site", "site is a in every training case"),
        ("         a", "site", "no training case has a value of site"),
    ],
)
def test_a_group_that_cannot_be_balanced_is_refused(data, tmp_path, sites, balance, words):
    with pytest.raises(diffoseg.DiffosegError, match=words):
        train(data, tmp_path, sites, balance)
    assert not (tmp_path / "run").exists()
