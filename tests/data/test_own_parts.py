"""A layout or a format is one file, and a user's layout gets the checks that the others do."""

import sys

import numpy as np
import pytest

from diffoseg import io
from diffoseg.data import CaseFiles, layouts, register_layout
from diffoseg.data.layouts import discovery
from diffoseg.data.opening import open_data
from diffoseg.io import formats
from tests.data.builders import blob, load_one, noise, problems_of, save_case, save_cases

FORMAT = """
import numpy as np
from diffoseg.io.raster import Format, bare_raster

FORMATS = [Format("NumPy", (".npy",), lambda path: bare_raster(np.load(path)[None]))]
"""
LAYOUT = """
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset

ORDER = 60

def find(search):
    case = CaseFiles("one", search.path / "image.nii.gz", {"ana": search.path / "bob.nii.gz"})
    return Dataset("mine", search.path, [case])
"""


@pytest.fixture
def add_file(tmp_path_factory, monkeypatch):
    def add(package, code):
        folder = tmp_path_factory.mktemp("package")
        (folder / "mine.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        forget()

    def forget():
        io._formats.cache_clear()
        discovery._built_in.cache_clear()
        for package in (formats, layouts):
            sys.modules.pop(f"{package.__name__}.mine", None)

    yield add
    forget()


def test_a_format_is_one_file(tmp_path, add_file):
    add_file(formats, FORMAT)
    np.save(tmp_path / "image.npy", noise((12, 14)))
    np.save(tmp_path / "ana.npy", blob((12, 14)))
    np.testing.assert_equal(load_one(tmp_path).masks, {"ana": blob((12, 14))})


def test_a_layout_is_one_file(tmp_path, add_file):
    save_case(tmp_path)
    add_file(layouts, LAYOUT)
    dataset = open_data(tmp_path)
    assert (dataset.layout, dataset.entries[0].load().raters) == ("mine", ["ana"])


def test_a_registered_layouts_raters_are_joined_across_spellings(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "LAYOUTS", [])
    save_cases(tmp_path, 2)
    names = {"case00": ["Ana"], "case01": ["ana"]}

    @register_layout
    def spelled(path):
        for case, raters in names.items():
            masks = dict.fromkeys(raters, path / case / "bob.nii.gz")
            yield CaseFiles(case, path / case / "image.nii.gz", masks, None, None)

    assert [entry.load().raters for entry in open_data(tmp_path).entries] == [["Ana"], ["Ana"]]
    names["case01"].append("ANA")
    (problem,) = problems_of(tmp_path)
    assert "second mask by Ana" in problem
