import numpy as np
import pytest

from diffoseg import DiffosegError
from diffoseg.transforms.preprocessing import LoadCased
from tests.data.builders import blob, noise, save, save_case, save_cases

SHAPE = (4, 12, 14)


def test_a_case_folder_becomes_tensors_placed_in_ras(tmp_path):
    save(save_case(tmp_path / "c1", SHAPE) / "bob.nii.gz", blob(SHAPE, 3))
    item = LoadCased()({"case": str(tmp_path / "c1"), "other": 1})
    assert (item["id"], item["other"]) == ("c1", 1)
    np.testing.assert_array_equal(item["image"][0], noise(SHAPE))
    np.testing.assert_array_equal(item["raters"], [blob(SHAPE), blob(SHAPE, 3)])
    np.testing.assert_allclose(item["image"].affine.numpy() @ [1, 0, 0, 1], [11, -23, 7.5, 1])


def test_given_raters_and_labels_fix_the_stack(tmp_path):
    save(save_case(tmp_path, SHAPE) / "bob.nii.gz", blob(SHAPE, 3))
    item = LoadCased("path", raters=["carol", "bob"], labels=[0, 3])({"path": tmp_path})
    np.testing.assert_array_equal(item["raters"], [np.full(SHAPE, -1), blob(SHAPE)])


def test_a_whole_data_set_or_unknown_raters_are_refused(tmp_path):
    with pytest.raises(DiffosegError, match="MultiRaterDataset"):
        LoadCased()({"case": save_cases(tmp_path, 2)})
    with pytest.raises(DiffosegError, match="none by"):
        LoadCased(raters=["carol"])({"case": tmp_path / "case00"})
