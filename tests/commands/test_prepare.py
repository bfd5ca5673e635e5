import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner

from diffoseg import DiffosegError, prepare
from diffoseg.cli.main import cli
from diffoseg.data import prepared
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.options import data_options
from diffoseg.io import dicom_headers
from tests.data.builders import (
    blob,
    noise,
    problems_of,
    roi,
    save,
    save_cases,
    save_lidc_scan,
    save_npc,
    square,
)


def table(root):
    save_cases(root, 2, suffix=".png")
    for index in range(2):
        save(root / f"case0{index}/image.png", noise((12, 14, 3), index))
    rows = [f"c{n},case0{n}/image.png,{r},case0{n}/bob.png,p,x{n}\n" for n in (0, 1) for r in "12"]
    (root / "masks.csv").write_text("case,image,rater,mask,patient,site\n" + "".join(rows))


SOURCES = {
    "folders": (
        lambda root: save_cases(root, 3, shape=(4, 6, 8), suffix=".mha"),
        {"data.raters": "bob,alice"},
    ),
    "table": (table, {}),
    "npc": (lambda root: [save_npc(root / f"training/Sample_{n}.h5", seed=n) for n in (0, 1)], {}),
    "lidc": (lambda root: [save_lidc_scan(root, n, patient="LIDC-IDRI-0001") for n in (1, 2)], {}),
    "some ranks": (save_lidc_scan, {"data.rank": True, "data.raters": "rank2,rank3"}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_prepared_data_reads_as_its_source(tmp_path, source):
    write, overrides = SOURCES[source]
    write(tmp_path / "data")
    before = open_data(tmp_path / "data", data_options(overrides))
    after = open_data(prepare(tmp_path / "data", out=tmp_path / "out", overrides=overrides))
    assert (after.raters, after.lidc, after.ranked) == (before.raters, before.lidc, before.ranked)
    for old, new in zip(before.select("all"), after.select("all"), strict=True):
        assert (new.id, new.patient, new.split, new.attributes) == (
            old.id,
            old.patient,
            old.split,
            old.attributes,
        )
        old, new = old.load(), new.load()
        np.testing.assert_array_equal(new.image, old.image, strict=True)
        np.testing.assert_equal(dict(new.masks), dict(old.masks))
        np.testing.assert_allclose(new.geometry.affine, old.geometry.affine, atol=1e-4)
        assert new.geometry.physical == old.geometry.physical


def test_a_nodule_keeps_its_place_and_characteristics(tmp_path):
    save_lidc_scan(tmp_path / "data")
    folder = prepare(tmp_path / "data", out=tmp_path / "out") / "LIDC-IDRI-0001_nodule-0"
    mask = sitk.ReadImage(folder / "session0.nii.gz")
    annotations = json.loads((folder / "characteristics.json").read_text())["annotations"]
    assert mask[mask.TransformPhysicalPointToIndex((-11 + 20 * 0.7, 23 + 10 * 0.8, 12.5))] == 1
    assert {a["rater"]: a["characteristics"] for a in annotations} == {
        "session0": {"malignancy": 1},
        "session2": {"malignancy": 3},
    }
    for path in (folder.parent, folder, folder / "image.nii.gz"):
        assert open_inputs(path)[0].load().centred_crop


def test_lidc_resumes_without_opening_finished_scans(tmp_path, monkeypatch):
    data, out = tmp_path / "data", tmp_path / "out"
    for number in (1, 2, 3):
        save_lidc_scan(data, number, patient="LIDC-IDRI-0001")
    read_header, opened, stop_at = dicom_headers.read_slice_header, set(), ["1.2.3.3"]

    def watched(path, **options):
        if path.parent.name in stop_at:
            raise KeyboardInterrupt
        opened.add(path.parent.name)
        return read_header(path, **options)

    monkeypatch.setattr(dicom_headers, "read_slice_header", watched)
    with pytest.raises(KeyboardInterrupt):
        prepare(data, out=out)
    assert len(list(out.glob("*/image.nii.gz"))) == 2
    assert "interrupted" in problems_of(out)[0]
    stop_at.clear()
    opened.clear()

    prepare(data, out=out)

    assert opened == {"1.2.3.3"}
    assert [e.id for e in open_data(out).select("all")] == [e.id for e in open_data(data).entries]


def test_an_interrupted_case_leaves_nothing_behind(tmp_path, monkeypatch):
    data, out, write = save_cases(tmp_path / "data", 2), tmp_path / "out", prepared.write_volume

    def interrupted(stem, *arguments):
        if stem.name == "bob" and "case01" in stem.parent.name:
            raise KeyboardInterrupt
        return write(stem, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prepared, "write_volume", interrupted)
        prepare(data, out=out)
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["case00"]
    assert len(open_data(prepare(data, out=out)).select("all")) == 2


def test_a_bad_scan_is_reported_and_the_rest_written(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    damaged = save_lidc_scan(data, 1)[5]
    damaged.write_bytes(damaged.read_bytes()[:200])
    save_lidc_scan(data, 2)
    command = ["prepare", str(data), "--out", str(out)]
    result = CliRunner().invoke(cli, command)
    assert (result.exit_code, f"{damaged.name}: is truncated" in result.stderr) == (2, True)
    assert [entry.patient for entry in open_data(out).entries] == ["LIDC-IDRI-0002"]
    save_lidc_scan(data, 1)
    assert CliRunner().invoke(cli, command).exit_code == 0
    assert len(open_data(out).select("all")) == 2


@pytest.mark.parametrize("source", ["folders", "lidc"])
def test_earlier_results_are_replaced_only_by_force(tmp_path, source):
    data, other, out = tmp_path / "data", save_cases(tmp_path / "other", 1), tmp_path / "out"
    SOURCES[source][0](data)
    (prepare(data, out=out) / "mine.md").write_text("kept")
    for again in (data, other):
        with pytest.raises(DiffosegError, match="--force"):
            prepare(again, out=out)
    prepare(other, out=out, force=True)
    assert [entry.id for entry in open_data(out).select("all")] == ["case00"]
    assert (out / "mine.md").read_text() == "kept"


def test_the_source_is_never_written_over(tmp_path):
    data = save_cases(tmp_path / "data", 1)
    for out in (data, data / "prepared", tmp_path):
        with pytest.raises(DiffosegError, match="overlaps"):
            prepare(data, out=out, force=True)


def test_a_resume_keeps_a_case_only_while_its_source_is_the_same(tmp_path):
    data, out = save_cases(tmp_path / "data", 3), tmp_path / "out"
    (data / "case02/bob.nii.gz").write_bytes(b"cut short")
    with pytest.raises(DiffosegError, match="case02"):
        prepare(data, out=out)
    save_cases(data, 3)
    corrected = blob((12, 14))[::-1].copy()
    save(data / "case00/bob.nii.gz", corrected)
    with pytest.raises(DiffosegError, match=r"(?s)case00.*changed since.*--force"):
        prepare(data, out=out)
    shutil.move(data / "case00", tmp_path)
    with pytest.raises(DiffosegError, match=r"(?s)case00.*no longer in the data"):
        prepare(data, out=out)
    shutil.move(tmp_path / "case00", data)
    first = open_data(prepare(data, out=out, force=True)).select("all")[0].load()
    np.testing.assert_array_equal(first.masks["bob"], corrected)


def test_a_lidc_scan_is_opened_again_if_its_reading_has_changed(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    save_lidc_scan(data, 1)
    prepare(data, out=out)
    save_lidc_scan(data, 2)
    save_lidc_scan(data, 1, sessions=[[roi(square(10, 20, side), 12.5)] for side in (5, 4, 6)])
    with pytest.raises(DiffosegError, match=r"0001_nodule-0.*changed since"):
        prepare(data, out=out)


def test_cases_that_an_earlier_release_wrote_are_written_again(tmp_path):
    data, out = save_cases(tmp_path / "data", 1), tmp_path / "out"
    (prepare(data, out=out) / "case00/.diffoseg-source.json").unlink()
    save_cases(data, 2)
    save(data / "case00/image.nii.gz", noise((12, 14), 9))
    first, _ = open_data(prepare(data, out=out)).select("all")
    np.testing.assert_array_equal(first.load().image[0], noise((12, 14), 9))
