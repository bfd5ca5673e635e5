import shutil

import diffoseg
from tests.data.builders import blob, save, save_cases


def test_a_stray_rater_and_a_stray_label_are_named(tmp_path, caplog):
    diffoseg.check(save_cases(tmp_path, 8))
    assert "WARNING" not in caplog.text
    shutil.copy(tmp_path / "case03/bob.nii.gz", tmp_path / "case03/bob - Copy.nii.gz")
    save(tmp_path / "case05/alice.nii.gz", blob((12, 14), label=2))
    diffoseg.check(tmp_path)
    assert "very few cases: bob - Copy (case03)" in caplog.text
    assert "the label 2 is only in the masks of alice in case05" in caplog.text
