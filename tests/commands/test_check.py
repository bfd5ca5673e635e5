import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import diffoseg
from diffoseg.cli.main import cli
from diffoseg.data.opening import open_data
from diffoseg.data.validation.survey import Survey
from tests.data.builders import blob, noise, problems_of, save, save_case, save_cases

PLANE = (12, 14)


def test_check_summarises_clean_data(tmp_path):
    save_cases(tmp_path, 2)
    save_case(tmp_path / "large", shape=(20, 14), raters=["bob"], seed=9)
    save(tmp_path / "case00/bob.nii.gz", blob(PLANE, 0))
    save(tmp_path / "case01/bob.nii.gz", blob(PLANE, 7))
    result = CliRunner().invoke(cli, ["check", str(tmp_path)])
    assert result.exit_code == 0
    for fact in (
        "Cases        3",
        "alice: 2 masks, 0 empty, 1 missing",
        "bob: 3 masks, 1 empty",
        "labels 0, 1, 7",
        "12 x 14 to 20 x 14",
        "0.8 x 0.7 mm",
    ):
        assert fact in result.stdout
    assert str(diffoseg.check(tmp_path)) in result.stdout


def test_check_lists_every_problem_at_once(tmp_path):
    save_cases(tmp_path, 8)
    (tmp_path / "case00/image.nii.gz").write_bytes(b"\x1f\x8b")
    save(tmp_path / "case00/bob.nii.gz", blob(PLANE) / 2)
    save(tmp_path / "case01/image.nii.gz", np.full(PLANE, np.nan))
    save(tmp_path / "case01/alice.nii.gz", blob((13, 14)))
    save_case(tmp_path / "case03", seed=2)
    save_case(tmp_path / "case04", shape=(3, *PLANE))
    save(tmp_path / "case05/bob.png", blob(PLANE))
    for rater in ("alice", "bob"):
        (tmp_path / f"case06/{rater}.nii.gz").unlink()
    rows = "".join(f"case{index:02d},train\n" for index in range(8))
    (tmp_path / "splits.csv").write_text(f"patient,split\n{rows}case07,test")

    result = CliRunner().invoke(cli, ["check", str(tmp_path)])

    assert result.exit_code == 2
    for problem in (
        "has 9 problems",
        "case07 is in two splits",
        "case00/image.nii.gz: is truncated",
        "case00/bob.nii.gz: holds fractions",
        "case01/image.nii.gz: holds 168 NaN",
        "case01/alice.nii.gz: is 14 x 13 but the image is 14 x 12",
        "case03 is a duplicate of case02",
        "case04/image.nii.gz: is 3-D",
        "second mask by bob",
        "case06/image.nii.gz: has no mask",
    ):
        assert problem in result.stderr
    with pytest.raises(diffoseg.DiffosegError, match="9 problems"):
        diffoseg.check(tmp_path)


def test_duplicates_can_be_allowed(tmp_path):
    for name in "ab":
        save_case(tmp_path / name)
    assert len(problems_of(tmp_path)) == 1
    assert problems_of(tmp_path, allow_duplicates=True) == []


def test_survey_measures_each_case(tmp_path):
    image, masks = noise((4, 6, 8)), np.zeros((2, 4, 6, 8), np.uint8)
    masks[:, 1:3, 2:4, 1:5] = 2
    masks[1, 1, 2, 1:4] = 5
    masks[1, 2, 4, 1] = 2
    for name, array in zip(("image", "a", "b"), (image, *masks), strict=True):
        save(tmp_path / f"{name}.nii.gz", array)
    result = Survey(open_data(tmp_path))
    (stats,) = result.cases
    inside = image[masks.any(axis=0)]
    assert (result.labels, result.channels, result.spatial_dims) == ((0, 2, 5), 1, 3)
    assert stats.box == (slice(1, 3), slice(2, 5), slice(1, 5))
    assert (stats.union_size, stats.disputed_size, stats.largest_disputed_slice) == (17, 4, 3)
    assert stats.foreground_range == ((inside.min(), inside.max()),)
    assert (*stats.minimum, *stats.std, *stats.maximum) == pytest.approx(
        (image.min(), image.std(), image.max())
    )


def test_checking_pictures_imports_neither_torch_nor_itk(tmp_path):
    save_case(tmp_path, suffix=".png")
    code = "import diffoseg, sys; diffoseg.check(sys.argv[1]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert {"PIL", "torch", "SimpleITK"} & set(result.stdout.split()) == {"PIL"}
