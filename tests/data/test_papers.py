import os
import pickle

import numpy as np
import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from tests.data.builders import blob, noise, save_hdf5

PLANE = (10, 12)
MASKS = [
    blob(PLANE),
    np.zeros(PLANE, np.uint8),
    np.ones(PLANE, np.uint8),
    np.eye(*PLANE, dtype="u1"),
]
BY_AREA = [MASKS[index] for index in (1, 3, 0, 2)]


def save_pickle(path, uids, protocol=4, masks=MASKS):
    content = {
        index: {"image": noise(PLANE, index) / 255, "masks": masks, "series_uid": np.str_(uid)}
        for index, uid in enumerate(uids)
    }
    path.write_bytes(pickle.dumps(content, protocol))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_lidc_pickles_give_ranks_and_patients(tmp_path, protocol):
    masks = [np.asfortranarray(mask).astype(">i2") for mask in MASKS]
    path = save_pickle(tmp_path / "a.pkl", ["7_slice1", "7_slice12", "8_slice1"], protocol, masks)
    cohort = open_data(path)
    case = cohort.entries[1].load()
    assert [entry.patient for entry in cohort.entries] == ["7", "7", "8"]
    assert cohort.raters == ("rank1", "rank2", "rank3", "rank4")
    assert case.centred_crop
    np.testing.assert_array_equal(list(case.masks.values()), BY_AREA)
    np.testing.assert_array_equal(case.image[0], noise(PLANE, 1) / 255)


def test_other_data_keeps_its_raters_unless_declared_lidc(tmp_path, caplog):
    path = save_pickle(tmp_path / "ours.pickle", ["case_1", "case_2"])
    cohort = open_data(tmp_path)
    assert "data.lidc=true" in caplog.text
    assert [entry.patient for entry in cohort.entries] == ["case_1", "case_2"]
    np.testing.assert_array_equal(list(cohort.entries[0].load().masks.values()), MASKS)
    assert open_data(path, DataOptions(lidc=True)).ranked


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (Trap(), np.array([Trap()], dtype=object), np.zeros(1, [("a", object)])):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps({0: content}))
        with pytest.raises(DiffosegError, match="only plain arrays"):
            open_data(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_a_changed_pickle_is_read_again(tmp_path):
    (entry,) = open_data(save_pickle(tmp_path / "a.pkl", ["a"])).entries
    assert len(entry.load().masks) == 4
    save_pickle(tmp_path / "a.pkl", ["a"], masks=MASKS[:2])
    assert len(entry.load().masks) == 2


def test_dpersona_folds_are_consecutive_parts_of_its_shuffle(tmp_path):
    patients = [f"s{number}" for number in (5, 3, 9, 1, 7, 2, 8, 4, 6, 0)]
    path = save_pickle(tmp_path / "a.pkl", [f"{p}_slice{n}" for p in patients for n in (1, 2)])
    np.random.RandomState(1337).shuffle(patients)
    for fold, part in enumerate((patients[:3], patients[3:6], patients[6:8], patients[8:])):
        test = open_data(path, DataOptions(fold=f"dpersona-{fold}")).select("test")
        assert {entry.patient for entry in test} == set(part)


@pytest.mark.parametrize("axis", [0, 2])
def test_both_hdf5_label_layouts(tmp_path, axis):
    arrays = {}
    for seed, group in enumerate(("train", "val", "test")):
        arrays[f"{group}/images"] = noise((2, *PLANE), seed) / 255 - 0.5
        arrays[f"{group}/labels"] = [np.stack(MASKS, axis)] * 2
        arrays[f"{group}/uids"] = [seed, seed]
    cohort = open_data(save_hdf5(tmp_path / "data_lidc.hdf5", arrays))
    case = cohort.select("val")[1].load()
    assert (len(cohort.entries), case.patient, case.centred_crop) == (6, "1", True)
    np.testing.assert_array_equal(case.image[0], arrays["val/images"][1])
    np.testing.assert_array_equal(list(case.masks.values()), BY_AREA)


def test_brain_growth_has_seven_real_raters(real_data):
    cohort = open_data(real_data / "brain_growth_alpha.pkl")
    assert (len(cohort.entries), len(cohort.raters), cohort.ranked, cohort.lidc) == (
        39,
        7,
        False,
        False,
    )
    assert cohort.entries[0].load().image.shape == (1, 128, 128)
