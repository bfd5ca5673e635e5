import numpy as np
import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_data, open_inputs
from tests.data.builders import blob, noise, problems_of, save_case

TABLE = """case,image,rater,mask,patient,split,site
é1,é 1/image.png,Zoé,é 1/a.png,p1,train,Köln
é1,é 1/image.png,bob,é 1/b.png,p1,train,Köln
c2,c2/image.png,Zoé,c2/a.png,p2,val,Oslo
"""
SAVED = {
    "clean": TABLE.encode(),
    "semicolons": TABLE.replace(",", ";").encode("cp1252"),
    "unicode text": TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "byte-order mark": TABLE.encode("utf-8-sig"),
    "backslashes": TABLE.replace("/", "\\").encode(),
    "no-break space": TABLE.replace("é 1/a", "é\xa01/a").replace("p2", "p2\xa0").encode(),
    "other case": TABLE.replace("case,image", " Case , IMAGE").replace(".png", ".PNG").encode(),
    "title and gaps": ("Our study, 2024\n\n" + TABLE.replace("\n", "\n,,,\n\n")).encode(),
    "spaces": TABLE.replace(",", ", ").replace("val", "Validation").encode(),
    "rater who did not read": (TABLE + "c2,c2/image.png,bob,,p2,val,Oslo\n").encode(),
}


@pytest.fixture
def table(tmp_path):
    save_case(tmp_path / "é 1", suffix=".png", raters="ab")
    save_case(tmp_path / "c2", suffix=".png", raters="ab", seed=1)
    return tmp_path / "masks.csv"


@pytest.mark.parametrize("kind", SAVED)
def test_every_way_of_saving_a_table_reads_alike(table, kind):
    table.write_bytes(SAVED[kind])
    for path in (table, table.parent):
        cohort = open_data(path)
        described = [(e.id, e.patient, e.split, e.attributes) for e in cohort.select("all")]
        assert described == [
            ("c2", "p2", "val", {"site": "Oslo"}),
            ("é1", "p1", "train", {"site": "Köln"}),
        ]
        assert [list(e.load().masks) for e in cohort.entries] == [["Zoé"], ["bob", "Zoé"]]
        np.testing.assert_array_equal(cohort.entries[1].load().masks["bob"], blob((12, 14)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("c2,c2/image.png,Zoé,c2/b.png,p2,val", "line 5 is a duplicate"),
        ("c2,é 1/image.png,bob,c2/b.png,p2,val", "more than one image"),
        ("c2,c2/image.png,bob,c2/b.png,p3,val", "more than one patient"),
        ("c2,c2/image.png,bob,c2/b.png,p2,test", "p2 is in two splits"),
        ("c2,c2/image.png,bob,c2/b.png,p2,holdout", "line 5 has the split 'holdout'"),
        ("c2,c2/image.png,,c2/b.png,p2,val", "line 5 has no rater"),
        ("c2,c2/image.png,bob,c2/lost.png,p2,val", "lost.png: no such file"),
        ("c2x,c2/image.png,bob,c2/b.png,p2,val", "c2x is a duplicate of c2"),
        ("c3,c2/image.png,bob,c2/b.png,p1,test", "p1 is in two splits"),
    ],
)
def test_a_faulty_line_is_named(table, line, cause):
    table.write_text(TABLE + line, encoding="utf-8")
    assert cause in problems_of(table)[0]


def test_a_missing_column_is_named(table, caplog):
    table.write_text(TABLE.replace("rater", "reader"), encoding="utf-8")
    with pytest.raises(DiffosegError, match="no column named rater"):
        open_data(table)
    assert open_data(table.parent).layout == "a folder per case"
    assert "no column named rater" in caplog.text


def test_a_case_name_cannot_leave_the_output_folder(table):
    table.write_text("case,image\n../up,c2/image.png\n")
    (entry,) = open_inputs(table)
    assert "/" not in entry.id and not entry.id.startswith(".")
    np.testing.assert_array_equal(entry.load().image[0], noise((12, 14), 1))


@pytest.mark.parametrize(
    ("extra", "rows", "message"),
    [
        (",Patient ID", ["alice.nii.gz,p1", "bob.nii.gz,p1"], "'patient id' looks like one"),
        (",Set", ["alice.nii.gz,Train", "bob.nii.gz,Train"], "no column named split"),
        ("", ["alice.nii.gz", "NA"], "leave the cell empty"),
    ],
)
def test_slips_that_would_read_cleanly_are_problems(tmp_path, extra, rows, message):
    save_case(tmp_path)
    lines = [f"c,image.nii.gz,{rater},{row}" for rater, row in zip("ab", rows, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join([f"case,image,rater,mask{extra}", *lines]))
    (problem,) = problems_of(tmp_path / "t.csv")
    assert message in problem


def test_one_file_for_two_raters_draws_a_warning(tmp_path, caplog):
    rows = [f"c,image.nii.gz,{rater},alice.nii.gz" for rater in "ab"]
    (save_case(tmp_path) / "t.csv").write_text("\n".join(["case,image,rater,mask", *rows]))
    assert problems_of(tmp_path / "t.csv") == []
    assert "line 3 gives b the mask file that a has" in caplog.text
