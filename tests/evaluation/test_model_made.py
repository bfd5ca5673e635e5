"""A model-made mask is read as its rater's, but is never the truth, wherever its file goes."""

import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import MultiRaterDataset
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from tests.data.builders import noise, save

SHAPE = (12, 14)
pytestmark = pytest.mark.usefixtures("no_pictures")


def rows(count):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:count] = 1
    return mask


def save_data(root, *cases):
    for index, masks in enumerate(cases):
        save(root / f"c{index}/image.png", noise(SHAPE, index))
        for name, count in masks.items():
            save(root / f"c{index}/{name}.png", rows(count))
    return root


def read(path, real_only=False, **options):
    """Each case's mask heights by rater, negative for a model-made mask."""
    entries = open_data(path, DataOptions(**options), real_only=real_only).select("all")
    return [
        {
            r: m[:, 0].sum().item() * (-1 if r in case.model_made else 1)
            for r, m in case.masks.items()
        }
        for case in (entry.load() for entry in entries)
    ]


@pytest.fixture
def data(tmp_path):
    return save_data(
        tmp_path / "data",
        {"ann": 4, "bob": 6, "cy.model-made": 2},
        {"ann.model-made": 3, "bob": 5, "bob.model-made": 9},
        {"cy.model-made": 7},
    )


READ = [{"ann": 4, "bob": 6, "cy": -2}, {"ann": -3, "bob": 5}, {"cy": -7}]
REAL = [{"ann": 4, "bob": 6}, {"bob": 5}]


def test_the_mark_survives_prepare_a_table_and_a_copy(data, tmp_path):
    table = tmp_path / "table.csv"
    masks = [path for path in sorted(data.glob("*/*")) if path.stem != "image"]
    lines = [f"{m.parent.name},{m.parent}/image.png,{m.name.split('.')[0]},{m}" for m in masks]
    table.write_text("\n".join(["case,image,rater,mask", *lines]))
    prepared = diffoseg.prepare(table, out=tmp_path / "prepared")
    for path in (data, table, prepared):
        assert (read(path), read(path, real_only=True)) == (READ, REAL)
    alone = shutil.copytree(prepared / "c1", tmp_path / "elsewhere/other")
    assert (read(alone), read(alone, real_only=True)) == ([READ[1]], [REAL[1]])


@pytest.mark.parametrize(
    "name", ["Ann_Model-Made", "c0_ann.model-made", "model_made-ann", "ann model made"]
)
def test_other_spellings_of_the_mark_count(tmp_path, name):
    (masks,) = read(save_data(tmp_path, {"bob": 5, name: 3}))
    assert {rater.lower(): height for rater, height in masks.items()} == {"ann": -3, "bob": 5}


def test_ranks_carry_the_mark_and_real_ranks_ignore_it(data, tmp_path):
    ranked = [{"rank1": -2, "rank2": 4, "rank3": 6}, {"rank1": -3, "rank2": 5}, {"rank1": -7}]
    prepared = diffoseg.prepare(data, out=tmp_path / "ranked", overrides={"data.rank": True})
    assert read(data, rank=True) == read(prepared) == ranked
    assert read(data, real_only=True, rank=True) == [{"rank1": 4, "rank2": 6}, {"rank1": 5}]
    assert read(prepared, real_only=True) == [{"rank2": 4, "rank3": 6}, {"rank2": 5}]
    entries = open_data(data, DataOptions(rank=True)).entries
    assert [list(e.real().load().masks) for e in entries] == [["rank2", "rank3"], ["rank2"], []]


def test_leaving_them_out_keeps_splits_and_chosen_raters(data):
    whole = {entry.id: entry.split for entry in open_data(data).entries}
    assert all(whole[e.id] == e.split for e in open_data(data, real_only=True).entries)
    assert read(data, real_only=True, raters="cy,ann") == [{"ann": 4}]
    assert MultiRaterDataset(data, real_only=True).raters == ("ann", "bob")
    assert "ann: 2 masks, 0 empty, 1 model-made, 1 missing" in str(diffoseg.check(data))


def test_score_and_raters_give_what_the_real_masks_alone_give(data, tmp_path, run):
    real = save_data(tmp_path / "real", *REAL)
    for case in ("c0", "c1"):
        save(tmp_path / f"masks/{case}.png", rows(3))
    said = "Left out: 4 model-made masks, and 1 case with no real mask."
    for words in (["score", tmp_path / "masks"], ["raters"]):
        mixed, plain = (tmp_path / f"{words[0]}-{kind}" for kind in ("mixed", "plain"))
        assert said in run(*words, data, "--out", mixed).stderr
        assert "model-made" not in run(*words, real, "--out", plain).stderr
        assert said in (mixed / "report.html").read_text(encoding="utf-8")
        assert (mixed / "cases.csv").read_bytes() == (plain / "cases.csv").read_bytes()


def test_with_nothing_real_scoring_is_refused(data, tmp_path):
    for path, overrides in ((data / "c2", {}), (data, {"data.raters": "cy"})):
        with pytest.raises(DiffosegError, match="only model-made masks"):
            diffoseg.raters(path, out=tmp_path / "out", overrides=overrides)
