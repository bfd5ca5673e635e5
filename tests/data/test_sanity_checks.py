import shutil

import diffoseg
from tests.data.builders import blob, problems_of, save, save_case, save_cases


def test_a_stray_rater_and_a_stray_label_are_named(tmp_path, caplog):
    for folder in save_cases(tmp_path, 8).iterdir():
        save(folder / "bob.nii.gz", blob((12, 14))[::-1].copy())
    diffoseg.check(tmp_path)
    assert "WARNING" not in caplog.text
    shutil.copy(tmp_path / "case03/bob.nii.gz", tmp_path / "case03/bob - Copy.nii.gz")
    save(tmp_path / "case05/alice.nii.gz", blob((12, 14), label=2))
    diffoseg.check(tmp_path)
    assert "very few cases: bob - Copy (case03)" in caplog.text
    assert "the label 2 is only in the masks of alice in case05" in caplog.text


def test_raters_who_number_one_structure_differently_are_refused(tmp_path):
    save(save_case(tmp_path / "case") / "bob.nii.gz", blob((12, 14), label=2))
    (problem,) = problems_of(tmp_path)
    assert "data.threshold=1" in problem
    assert not problems_of(tmp_path, threshold=1)


def test_a_class_numbered_255_is_never_read_as_class_1(tmp_path):
    both = blob((12, 14), label=128)
    both[-4:, -4:] = 255
    for folder in save_cases(tmp_path, 2).iterdir():
        for rater in ("alice", "bob"):
            save(folder / f"{rater}.nii.gz", both)
    assert not problems_of(tmp_path)
    save(tmp_path / "case01" / "bob.nii.gz", both * (both == 255))
    (problem,) = problems_of(tmp_path)
    assert "bob in case01" in problem
