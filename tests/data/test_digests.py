import shutil
from dataclasses import replace

import numpy as np
import pytest

from diffoseg.data.digests import case_digest, cases_digest, files_digest
from diffoseg.data.opening import open_data
from diffoseg.io.regions import Region, nothing
from tests.data.builders import blob, itk_image, load_one, noise, save, save_case, save_cases

SHAPE = (12, 14)


def test_a_case_has_one_digest_in_any_place_and_format(tmp_path):
    first = load_one(save_case(tmp_path / "a"))
    save_case(tmp_path / "b", suffix=".nrrd")
    save(tmp_path / "b/bob.nrrd", blob(SHAPE).astype(np.float32))
    assert case_digest(load_one(tmp_path / "b")) == case_digest(first)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("image", noise(SHAPE)[::-1]),
        ("bob", np.roll(blob(SHAPE), 1, axis=0)),
        ("bob", blob(SHAPE, label=2)),
        ("carol", np.zeros(SHAPE, np.uint8)),
    ],
)
def test_a_change_that_keeps_every_size_changes_the_digest(tmp_path, name, content):
    data = save_cases(tmp_path / "data", 3)
    before = cases_digest(open_data(data).entries)
    assert cases_digest(open_data(shutil.copytree(data, tmp_path / "copy")).entries) == before
    save(data / f"case01/{name}.nii.gz", content)
    assert cases_digest(open_data(data).entries) != before


def test_spacing_patients_and_splits_count(tmp_path):
    entries = open_data(save_cases(tmp_path, 1)).entries
    changed = [replace(entries[0], patient="other"), replace(entries[0], split="other")]
    digests = [cases_digest([entry]) for entry in (*entries, *changed)]
    for name, values in ("image", noise(SHAPE)), ("alice", blob(SHAPE)), ("bob", blob(SHAPE)):
        save(tmp_path / f"case00/{name}.nii.gz", itk_image(values, spacing=(0.7, 0.9)))
    assert len({*digests, cases_digest(open_data(tmp_path).entries)}) == 4


def test_a_missing_structure_an_empty_one_and_a_renamed_one_differ(tmp_path):
    region = Region.of(blob(SHAPE))
    drawn = {
        "whole": {"A": region, "B": region},
        "same": {"B": region, "A": region},
        "empty": {"A": region, "B": nothing(2)},
        "missing": {"A": region},
        "renamed": {"B": region},
    }
    case = load_one(save_case(tmp_path))
    digests = {
        name: case_digest(case.with_structures({"ana": own}, ("A", "B")))
        for name, own in drawn.items()
    }
    assert digests["whole"] == digests["same"]
    assert len(set(digests.values())) == 4


def test_files_count_by_their_bytes_and_their_names_inside_a_folder(tmp_path):
    folder = save_case(tmp_path / "a")
    before = files_digest([folder])
    moved = folder.rename(tmp_path / "b")
    (moved / ".DS_Store").write_text("x")
    assert files_digest([moved]) == before
    (moved / "bob.nii.gz").rename(moved / "carol.nii.gz")
    renamed = files_digest([moved])
    save(moved / "carol.nii.gz", noise(SHAPE))
    assert len({before, renamed, files_digest([moved])}) == 3
