from collections import Counter

import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options


def table_of(folder, patients):
    rows = [f"{p:03d}{s},i.png,a,m.png,{p:03d}\n" for p in range(patients) for s in "ab"]
    (folder / "masks.csv").write_text("case,image,rater,mask,patient\n" + "".join(rows))
    return folder


def splits_of(path, **options):
    pairs = {(e.patient, e.split) for e in open_data(path, DataOptions(**options)).select("all")}
    assert len(pairs) == len(dict(pairs)), "a patient is in two splits"
    return dict(pairs)


@pytest.mark.parametrize(
    ("patients", "sizes"), [(1, (1, 0, 0)), (2, (1, 1, 0)), (5, (3, 1, 1)), (100, (81, 9, 10))]
)
def test_a_drawn_split_has_training_and_validation_patients(tmp_path, patients, sizes):
    counts = Counter(splits_of(table_of(tmp_path, patients)).values())
    assert (counts["train"], counts["val"], counts["test"]) == sizes


def test_the_seed_decides_the_split(tmp_path):
    table_of(tmp_path, 30)
    assert splits_of(tmp_path) == splits_of(tmp_path) != splits_of(tmp_path, split_seed=1)


def test_the_folds_test_every_patient_once(tmp_path):
    tested = Counter()
    for fold in range(3):
        splits = splits_of(table_of(tmp_path, 10), fold=fold, folds=3)
        assert set(splits.values()) == {"train", "val", "test"}
        tested.update(patient for patient, split in splits.items() if split == "test")
    assert list(tested.values()) == [1] * 10
    with pytest.raises(DiffosegError, match="no fold 3"):
        splits_of(tmp_path, fold=3, folds=3)


def test_a_splits_file_is_obeyed_even_after_a_spreadsheet_dropped_zeros(tmp_path):
    (table_of(tmp_path, 3) / "Splits.CSV").write_text(
        "Patient;Split\n0;Test\n1;training\n2;val\n9;val"
    )
    assert splits_of(tmp_path) == {"000": "test", "001": "train", "002": "val"}


def test_validation_is_taken_from_training_where_none_is_listed(tmp_path):
    (table_of(tmp_path, 3) / "splits.csv").write_text(
        "patient,split\n000,test\n001,train\n002,train"
    )
    splits = splits_of(tmp_path)
    assert (splits.pop("000"), sorted(splits.values())) == ("test", ["train", "val"])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("000,train\n001,val\n000,val", "000 is in two splits"), ("000,train", "no split for 001")],
)
def test_a_faulty_splits_file_stops_any_selection(tmp_path, rows, cause):
    (table_of(tmp_path, 2) / "splits.csv").write_text(f"patient,split\n{rows}")
    with pytest.raises(DiffosegError, match=cause):
        open_data(tmp_path).select("val")


def test_options_take_command_line_text_and_survive_json():
    overrides = {
        "data.task": "2",
        "data.fold": "1",
        "data.image": "t1, t2",
        "data.legend": {"a": 1},
    }
    options = data_options(overrides, DataOptions(folds=5))
    assert (options.task, options.fold, options.folds, options.image) == (2, 1, 5, ("t1", "t2"))
    assert DataOptions.model_validate_json(options.model_dump_json()) == options
    with pytest.raises(DiffosegError, match=r"data\.task"):
        data_options({"task": 1})
