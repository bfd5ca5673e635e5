import csv

import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions


def kept(data, table):
    return [entry.id for entry in open_data(data, DataOptions(cases=table)).select(None)]


@pytest.mark.parametrize("column", ["case", "Patient"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_only_the_listed_cases_are_read_however_they_are_typed(
    phantoms, tmp_path, column, encoding
):
    first, _, third = (entry.id for entry in open_data(phantoms).entries[:3])
    text = f"{column}\r\n {third.upper()} \r\n{first}\r\n{first}\r\n"
    (tmp_path / "list.csv").write_text(text, encoding=encoding)
    assert kept(phantoms, tmp_path / "list.csv") == [first, third]


@pytest.mark.parametrize(
    ("text", "message"),
    [("case\nnobody", "'nobody' .line 2."), ("case\n", "lists no case"), ("id\n1", "no column")],
)
def test_a_list_that_does_not_fit_is_refused(phantoms, tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(DiffosegError, match=f"list.csv: .*{message}"):
        kept(phantoms, tmp_path / "list.csv")


def test_lidc_slices_are_listed_by_patient_nodule_and_slice(real_data):
    cases = kept(real_data / "LIDC-IDRI-slices", real_data / "lidc-paper-slices.csv")
    with (real_data / "lidc-paper-slices.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 1000
    assert sorted(cases) == sorted("{patient}_{nodule}_slice-{slice}".format(**row) for row in rows)
