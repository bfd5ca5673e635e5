import h5py
import numpy as np
import pytest
import SimpleITK as sitk

from diffoseg.data.opening import open_data, open_inputs
from diffoseg.io.writing import write_mask
from tests.data.builders import load_one, problems_of, save_hdf5, save_npc


@pytest.fixture
def download(tmp_path):
    arrays = save_npc(tmp_path / "training/Sample_0.h5", shape=(11, 10, 12))
    for index in range(11):
        planes = {key: array[index] for key, array in arrays.items()}
        save_hdf5(tmp_path / f"training_2d/Sample_0_slice_{index}.h5", planes)
    save_npc(tmp_path / "validation/Sample_0.h5", shape=(3, 9, 8), seed=1)
    return arrays


def test_a_download_without_testing_counts_each_volume_once(tmp_path, download):
    cohort = open_data(tmp_path)
    case = cohort.entries[0].load()
    assert [(e.id, e.split) for e in cohort.entries] == [
        ("training_Sample_0", "train"),
        ("validation_Sample_0", "val"),
    ]
    assert case.geometry.spacing == (3.0, 0.6, 0.5)
    np.testing.assert_array_equal(case.image, [download[key] for key in ("t1", "t1c", "t2")])
    for rater in cohort.raters:
        np.testing.assert_array_equal(case.masks[rater], download[rater])
    assert problems_of(tmp_path) == []


def test_slice_files_alone_are_stacked_in_order(tmp_path, download):
    np.testing.assert_array_equal(load_one(tmp_path / "training_2d").image[2], download["t2"])
    (tmp_path / "training_2d/Sample_0_slice_4.h5").unlink()
    assert "lacks the slices 4" in problems_of(tmp_path / "training_2d")[0]


def test_one_file_is_predicted_on_and_written_with_its_spacing(tmp_path, download):
    (entry,) = open_inputs(tmp_path / "training/Sample_0.h5")
    written = sitk.ReadImage(
        write_mask(tmp_path / "m", download["label_a2"], entry.load().geometry)
    )
    assert entry.id == "training_Sample_0"
    assert written.GetSpacing() == pytest.approx((0.5, 0.6, 3.0))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), download["label_a2"])


def test_a_missing_channel_and_a_truncated_file_are_both_listed(tmp_path, download):
    with h5py.File(tmp_path / "training/Sample_0.h5", "a") as file:
        del file["t1c"]
    cut = tmp_path / "validation/Sample_0.h5"
    cut.write_bytes(cut.read_bytes()[:3000])
    first, second = problems_of(tmp_path)
    assert "no array 't1c'" in first
    assert "truncated" in second
