import os
import sys
import unicodedata

import numpy as np
import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.options import DataOptions
from tests.data.builders import (
    blob,
    itk_image,
    load_one,
    noise,
    problems_of,
    save,
    save_case,
    save_cases,
    save_dicom,
    save_nifti,
)

PLANE = (12, 14)


def ids(path):
    return [entry.id for entry in open_data(path).entries]


def test_litter_and_earlier_results_are_not_cases(tmp_path):
    save_cases(tmp_path, 2)
    for litter in (
        ".DS_Store",
        "case00/._bob.nii.gz",
        "__MACOSX/case00/image.nii.gz",
        "case00/notes.txt",
    ):
        (tmp_path / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / litter).write_text("litter")
    save(tmp_path / "overview.png", noise(PLANE))
    save(tmp_path / "predictions/case00/sample_00.png", blob(PLANE))
    (tmp_path / "predictions/case00/summary.json").write_text("{}")
    (tmp_path / "case01/loop").symlink_to(tmp_path)
    assert ids(tmp_path) == ["case00", "case01"]
    assert problems_of(tmp_path) == []


def test_a_rater_keeps_one_name_across_spellings_and_may_be_missing(tmp_path):
    save_case(tmp_path / "cas é", raters=["Zoé", "bob"])
    save_case(tmp_path / "other", raters=[unicodedata.normalize("NFD", "other_zoé")], seed=1)
    cohort = open_data(tmp_path)
    assert cohort.raters == ("bob", "Zoé")
    assert [list(entry.load().masks) for entry in cohort.entries] == [["bob", "Zoé"], ["Zoé"]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_name_that_is_not_utf8(tmp_path):
    save(save_case(tmp_path / "case") / "carol.nrrd", blob(PLANE))
    (tmp_path / "case").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert load_one(tmp_path, raters="bob").id.isascii()
    with pytest.raises(DiffosegError, match="not UTF-8"):
        load_one(tmp_path)


def test_raters_numbered_like_the_cases(tmp_path):
    assert list(load_one(save_case(tmp_path / "1", raters=["1", "2"])).masks) == ["1", "2"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [("ct", "alice"), ("case7", "alice"), ("anything", "annotation_1"), ("x", "masks/alice")],
)
def test_the_image_is_told_from_the_masks_by_name(tmp_path, image, mask):
    save(tmp_path / f"case7/{image}.png", noise(PLANE))
    save(tmp_path / f"case7/{mask}.png", blob(PLANE))
    case = load_one(tmp_path)
    np.testing.assert_array_equal(case.image[0], noise(PLANE))
    assert list(case.masks) == [mask.removeprefix("masks/")]


def test_several_images_need_a_choice_and_can_be_channels(tmp_path):
    for seed, name in enumerate(("t1", "t2", "flair")):
        save(tmp_path / f"{name}.nii.gz", noise(PLANE, seed))
    save(tmp_path / "alice.nii.gz", blob(PLANE))
    with pytest.raises(DiffosegError, match=r"(?s)flair.nii.gz, t1.nii.gz, t2.nii.gz.*data\.image"):
        load_one(tmp_path)
    case = load_one(tmp_path, image="t2,t1.nii.gz")
    np.testing.assert_array_equal(case.image, [noise(PLANE, 1), noise(PLANE, 0)])
    assert list(case.masks) == ["alice"]


def test_several_tasks_need_a_choice(tmp_path):
    save_case(tmp_path, raters=["task01_seg01", "task02_seg01", "task02_seg02"])
    with pytest.raises(DiffosegError, match=r"(?s)tasks 1, 2.*data\.task"):
        open_data(tmp_path)
    assert list(load_one(tmp_path, task="task02").masks) == ["task02_seg01", "task02_seg02"]
    assert len(open_inputs(tmp_path)) == 1


@pytest.mark.parametrize("axis", [0, 2])
def test_channels_stored_as_slices_beside_plane_masks(tmp_path, axis):
    channels = noise((4, *PLANE))
    image = save_nifti(tmp_path / "case/image.nii.gz", np.moveaxis(channels, 0, axis))
    save_nifti(tmp_path / "case/task01_seg01.nii.gz", channels[2] // 100)
    case = load_one(tmp_path)
    assert case.image.shape == (4, 14, 12)
    np.testing.assert_array_equal(case.masks["task01_seg01"], case.image[2] // 100)
    alone = save_nifti(tmp_path / "alone.nii.gz", np.moveaxis(channels, 0, axis))
    for entry in (*open_inputs(image), *open_inputs(alone, DataOptions(channels=4))):
        np.testing.assert_array_equal(entry.load().image, case.image)


@pytest.mark.parametrize("where", ["", "DICOM", "scan 3", "study/1.2.3"])
def test_a_dicom_series_is_the_image(tmp_path, where):
    save_dicom(tmp_path / "case" / where, itk_image(noise((4, *PLANE))))
    save(tmp_path / "case/alice.nii.gz", blob((4, *PLANE)))
    case = load_one(tmp_path)
    assert case.id == "case"
    np.testing.assert_array_equal(case.masks["alice"], blob((4, *PLANE)))


def test_masks_may_be_dicom_series_too(tmp_path):
    save_dicom(tmp_path / "case/image", itk_image(noise((4, *PLANE))))
    assert [entry.id for entry in open_inputs(tmp_path)] == ["case"]
    save_dicom(tmp_path / "case/alice", itk_image(blob((4, *PLANE))), series="1.2.5")
    for path in (tmp_path, tmp_path / "case"):
        np.testing.assert_array_equal(load_one(path).masks["alice"], blob((4, *PLANE)))


def test_split_folders_are_obeyed_and_repeated_names_stay_apart(tmp_path):
    for seed, name in enumerate(("Training/a", "Training/b", "Validation/a", "Testing/c")):
        save_case(tmp_path / name, seed=seed)
    splits = {entry.id: entry.split for entry in open_data(tmp_path).entries}
    assert splits == {"Training_a": "train", "b": "train", "Validation_a": "val", "c": "test"}
    assert [entry.id for entry in open_inputs(tmp_path)] == list(splits)


def test_a_pattern_names_the_patient_of_nested_cases(tmp_path):
    for seed, name in enumerate(("p1/visit1", "p1/visit2", "p2/visit1")):
        save_case(tmp_path / name, seed=seed)
    entries = open_data(tmp_path, DataOptions(patient="^[^_]+")).entries
    assert [entry.patient for entry in entries] == ["p1", "p1", "p2"]
    assert entries[0].split == entries[1].split != entries[2].split


def test_choosing_raters_orders_them_and_skips_the_other_files(tmp_path):
    (save_case(tmp_path) / "broken.png").write_text("")
    assert list(load_one(tmp_path, raters="bob,alice").masks) == ["bob", "alice"]
    with pytest.raises(DiffosegError, match="Did you mean 'alice'"):
        load_one(tmp_path, raters="alise")


def test_kidney_as_published(real_data):
    cohort = open_data(real_data / "qubiq-kidney")
    case = cohort.entries[0].load()
    assert (len(cohort.select("train")), len(cohort.select("val")), len(cohort.raters)) == (
        18,
        2,
        3,
    )
    assert case.image.shape == (1, 497, 497)
    assert np.count_nonzero(sum(case.masks.values())) == 4803


@pytest.mark.parametrize("name", ["{case}_bob", "bob-{case}"])
def test_the_cases_name_is_no_part_of_a_raters(tmp_path, name):
    for case in ("MRN77", "MRN78"):
        save_case(tmp_path / case, raters=("alice", name.format(case=case)))
    assert open_data(tmp_path).raters == ("alice", "bob")
