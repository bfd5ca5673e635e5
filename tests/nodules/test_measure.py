"""`measure` on synthetic scans, whose nodules have known volumes."""

import copy
import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.special import expit

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.digests import files_digest
from diffoseg.nodules import measure as command
from diffoseg.nodules import scans
from diffoseg.nodules.outlining import Outliner
from tests.data.builders import itk_image, save_dicom

AT = "56,56,16"


def lung(radius=6.0):
    """A ball at AT in a (z, y, x) block beside a chest wall."""
    z, y, x = np.ogrid[-8:9, -80:80, -80:80]
    distance = np.sqrt((2.0 * z) ** 2 + (0.7 * y) ** 2 + (0.7 * x) ** 2)
    values = -850 + 890 * np.maximum(expit(2.5 * (radius - distance)), x >= 50)
    return values + np.random.default_rng(int(100 * radius)).normal(0, 20, values.shape)


def save(path, values, step=2.0, origin=(0, 0, 0)):
    image = sitk.GetImageFromArray(values.astype(np.int16))
    image.SetSpacing((0.7, 0.7, step))
    image.SetOrigin(origin)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def table(folder, *rows, header="id,scan,x,y,z"):
    (folder / "points.csv").write_text("\n".join([header, *rows]))
    return folder / "points.csv"


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_table_the_mask_and_the_report_agree_whatever_the_seed(
    lidc, tmp_path, plain_votes, monkeypatch
):
    monkeypatch.setattr(Outliner, "_votes", plain_votes)
    save(tmp_path / "a.nii", lung())
    points = table(tmp_path, f"=<b>1,a.nii,{AT}")
    (row,) = diffoseg.measure(lidc, points, tmp_path / "out")
    assert diffoseg.measure(lidc, points, tmp_path / "other", seed=5, num_samples=2) == [row]
    assert len(list((tmp_path / "other" / row["folder"]).glob("sample_*"))) == 2
    assert row["volume_low"] < row["volume_mm3"] < row["volume_high"]
    assert row["volume_mm3"] == pytest.approx(4 / 3 * np.pi * 6**3, rel=0.35)
    assert row["diameter_mm"] == pytest.approx(12, abs=2)
    assert not row["warning"]
    mask = sitk.ReadImage(tmp_path / "out" / row["folder"] / "outline.nii.gz")
    assert 0.98 * sitk.GetArrayFromImage(mask).sum() == pytest.approx(row["volume_mm3"], abs=1)
    (saved,) = rows_of(tmp_path / "out/measurements.csv")
    assert (saved["id"], float(saved["volume_mm3"])) == ("'=<b>1", row["volume_mm3"])
    report = (tmp_path / "out/report.html").read_text()
    assert f"{row['volume_mm3']:,.1f}" in report
    assert "<b>" not in report
    assert report.count("data:image/jpeg") == 1


def test_dense_things_nearby_leave_the_volume_alone_and_doubts_are_named(lidc, tmp_path):
    cts = {name: lung() for name in ("clean", "metal", "bone", "clip")}
    cts["metal"][:, 120:123, 40:43] = 30000
    cts["bone"][:, 20:50, 40:50] = 1200
    cts["clip"][8, 80, 94] = 3071
    for name, values in (cts | {"cut": lung()[:9]}).items():
        save(tmp_path / f"{name}.nii", values)
    save(tmp_path / "thick.nii", lung()[::2], step=4)
    save(tmp_path / "ras.nii", lung(), origin=(-46, -46, 0))
    lines = [f"{name},{name}.nii,{AT}" for name in (*cts, "cut", "thick")]
    points = table(tmp_path, *lines, "ras,ras.nii,-10,-10,16")
    rows = {row["id"]: row for row in diffoseg.measure(lidc, points, tmp_path / "out")}
    for name in ("metal", "bone"):
        assert rows[name]["volume_mm3"] == pytest.approx(rows["clean"]["volume_mm3"], rel=0.01)
        assert not rows[name]["warning"]
    for name, words in {"clip": "metal", "cut": "cut", "thick": "4 mm", "ras": "RAS"}.items():
        assert words in rows[name]["warning"]
    assert rows["ras"]["volume_mm3"] is None


def test_growth_is_between_successive_dates_in_any_order(lidc, tmp_path):
    for name, times in {"a": 1, "b": 1.01, "c": 2}.items():
        save(tmp_path / f"{name}.nii", lung(6 * times ** (1 / 3)))
    visits = {"c": "n1,2021-01-01", "a": "N1,2020-01-01", "b": "n1,2020-07-01"}
    lines = (f"{name}.nii,{AT},{visit}" for name, visit in visits.items())
    diffoseg.measure(lidc, table(tmp_path, *lines, header="scan,x,y,z,lesion,date"), tmp_path / "o")
    still, grown = rows_of(tmp_path / "o/growth.csv")
    assert float(still["ratio_low"]) < 1 < float(still["ratio_high"])
    assert float(grown["ratio"]) == pytest.approx(2, rel=0.12)
    assert float(grown["ratio_low"]) > 1
    assert float(grown["ratio"]) ** (float(grown["doubling_days"]) / 184) == pytest.approx(2, 1e-3)
    for ratio, days in (("ratio_high", "doubling_days_low"), ("ratio_low", "doubling_days_high")):
        assert float(grown[ratio]) ** (float(grown[days]) / 184) == pytest.approx(2, 1e-3)
    assert "inf" in still["doubling_days_low"] + still["doubling_days_high"]
    assert "never" in (tmp_path / "o/report.html").read_text()


def test_thick_slices_and_a_smooth_kernel_are_not_growth(lidc, tmp_path):
    save(tmp_path / "thin.nii", lung(3.5))
    coarse = ndimage.gaussian_filter(lung(3.5)[1:].reshape(8, 2, 160, 160).mean(1), (0, 1.8, 1.8))
    save(tmp_path / "thick.nii", coarse, step=4, origin=(0, 0, 3))
    lines = f"thin.nii,{AT},n,2020-01-01", f"thick.nii,{AT},n,2021-01-01"
    points = table(tmp_path, *lines, header="scan,x,y,z,lesion,date")
    thin, thick = diffoseg.measure(lidc, points, tmp_path / "o")
    assert thick["volume_mm3"] > 1.25 * thin["volume_mm3"]
    assert (thin["calibrated"], thick["calibrated"]) == ("yes", "no")
    (row,) = rows_of(tmp_path / "o/growth.csv")
    assert float(row["ratio"]) == pytest.approx(1, abs=0.1)
    assert float(row["ratio_low"]) < 1 < float(row["ratio_high"])
    assert float(row["second_mm3"]) == thick["volume_mm3"]


def test_half_a_nodule_has_no_growth(lidc, tmp_path):
    save(tmp_path / "whole.nii", lung(4))
    save(tmp_path / "half.nii", lung(4)[:9])
    lines = f"whole.nii,{AT},n,2020-01-01", f"half.nii,{AT},n,2021-01-01"
    diffoseg.measure(lidc, table(tmp_path, *lines, header="scan,x,y,z,lesion,date"), tmp_path / "o")
    (row,) = rows_of(tmp_path / "o/growth.csv")
    assert not row["ratio"]
    assert "ends in the middle" in row["warning"]


def test_a_nodule_with_slices_missing_has_no_growth_but_a_gap_elsewhere_is_harmless(lidc, tmp_path):
    image = sitk.GetImageFromArray(lung(3)[2:13])
    image.SetSpacing((0.7, 0.7, 2))
    for name, lost in {"through": 6, "below": 1}.items():
        save_dicom(tmp_path / name, image)[lost].unlink()
    lines = "below,56,56,12,n,2020-01-01", "through,56,56,12,n,2021-01-01"
    points = table(tmp_path, *lines, header="scan,x,y,z,lesion,date")
    rows = diffoseg.measure(lidc, points, tmp_path / "o", overrides={"data.fill_gaps": True})
    assert [(row["calibrated"], row["warning"]) for row in rows] == [
        ("yes", ""),
        ("no", "slices are missing here (a step of 4 mm)"),
    ]
    assert not rows_of(tmp_path / "o/growth.csv")[0]["ratio"]


def test_nodules_in_different_lungs_have_no_growth(lidc, tmp_path):
    lungs = np.concatenate([lung(3)[5:12], lung(3)[5:12, :, ::-1]], 2)
    save(tmp_path / "a.nii", lungs)
    save(tmp_path / "b.nii", lungs, origin=(-111.3, 0, 0))  # Its left nodule is where a's right is.
    lines = "a.nii,56,56,6,n,2020-01-01", "b.nii,56,56,6,n,2021-01-01"
    points = table(tmp_path, *lines, header="scan,x,y,z,lesion,date")
    with pytest.raises(DiffosegError, match=r"a-1 and b-1 .* in the right and the left lung"):
        diffoseg.measure(lidc, points, tmp_path / "o")
    assert not rows_of(tmp_path / "o/growth.csv")[0]["ratio"]


def test_rows_without_ids_keep_their_results_as_others_come_and_go(lidc, tmp_path):
    save(tmp_path / "a.nii", lung(3)[5:12])

    def ids(*rows):
        found = diffoseg.measure(lidc, table(tmp_path, *rows), tmp_path / "o")
        return [row["id"] for row in found]

    one, two, clear = ",a.nii,56,56,6", ",a.nii,57,56,6", ",a.nii,20,20,6"
    assert ids(one, two) == ["a-1", "a-2"]
    folders = [tmp_path / "o/a-1", tmp_path / "o/a-2"]
    before = files_digest(folders)
    assert ids(two) == ["a-2"]
    assert ids(clear, two, one) == ["a-3", "a-2", "a-1"]
    with pytest.raises(DiffosegError, match="give line 2 a new name in a column `id`"):
        ids(",a.nii,21,20,6")
    assert ids("moved,a.nii,21,20,6") == ["moved"]
    assert files_digest(folders) == before


def test_the_fix_for_a_ras_point_is_for_the_table(lidc, tmp_path):
    save(tmp_path / "a.nii", lung()[:5])
    with pytest.raises(DiffosegError, match=r"as LPS: x,y,z = 56,50,4$"):
        diffoseg.measure(lidc, table(tmp_path, "one,a.nii,-56,-50,4"), tmp_path / "o")


def test_a_download_from_tcia_is_read_by_its_headers(lidc, tmp_path):
    def series(folder, uid, patient, day, values):
        for file in save_dicom(tmp_path / folder, itk_image(values, (0.7, 0.7, 2)), uid, patient):
            content = pydicom.dcmread(file)
            content.StudyDate, content.FrameOfReferenceUID = day, f"{uid}.9"
            content.save_as(file)

    uids = [f"1.3.6.1.4.1.14519.{n}" for n in "123"]
    small = lung(3)[4:13]
    series("tcia/ANA/03-04-2020-CT/1-NA", uids[0], "ANA", "20200304", small)
    series("tcia/ANA/09-04-2020-CT/2-NA", uids[1], "ANA", "20200904", lung(4)[4:13])
    series("tcia/BO/01-01-2021-CT/3-NA", uids[2], "BO", "20210101", small)
    series("tcia/BO/01-01-2021-DX/4-NA", "1.2.3.4", "BO", "20210101", small[:2])
    rows = [f"{uids[0]},56,56,8,n,03-04-2020", f"{uids[1]},56,56,8,n,09-04-2020"]
    rows = [f"{row},{'x' * 64}{n}" for n, row in enumerate([*rows, "BO,56,56,8,n,2021-01-01"])]
    points = table(tmp_path, *rows, header="Series UID,x,y,z,Lesion ID,Study Date,id")
    found = diffoseg.measure(
        lidc, points, tmp_path / "o", scans=tmp_path / "tcia", format="rtstruct"
    )
    assert [row["patient"] for row in found] == ["ANA", "ANA", "BO"]
    assert found[2]["volume_mm3"] == found[0]["volume_mm3"]
    assert "another PatientID" in found[2]["warning"]
    (growth,) = rows_of(tmp_path / "o/growth.csv")
    assert (growth["patient"], growth["days"]) == ("ANA", "184")


def test_what_is_kept_depends_on_content_and_not_on_a_files_time(lidc, tmp_path):
    scan, points = tmp_path / "a.mhd", table(tmp_path, f"one,a.mhd,{AT}")
    save(scan, lung(3))
    first = diffoseg.measure(lidc, points, tmp_path / "o")
    os.utime(scan.with_suffix(".raw"), (0, 0))
    (tmp_path / "o/one/outline.nii.gz").unlink()
    assert diffoseg.measure(lidc, points, tmp_path / "o") == first
    assert (tmp_path / "o/one/outline.nii.gz").exists()
    other = copy.copy(lidc)
    other.calibration = None
    with pytest.raises(DiffosegError, match="another point, scan, model"):
        diffoseg.measure(other, points, tmp_path / "o")
    save(scan, lung(4))
    os.utime(scan.with_suffix(".raw"), (0, 0))
    with pytest.raises(DiffosegError, match="another point, scan"):
        diffoseg.measure(lidc, points, tmp_path / "o")


def test_force_keeps_everything_if_an_earlier_point_cannot_be_measured_again(lidc, tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.nii", lung(3))
    out, points = tmp_path / "o", table(tmp_path, f"a,a.nii,{AT}", f"b,b.nii,{AT}")
    diffoseg.measure(lidc, points, out, num_samples=1)
    before = files_digest([out])
    (tmp_path / "b.nii").write_text("damaged")
    with pytest.raises(DiffosegError, match=r"b\.nii"):
        diffoseg.measure(lidc, points, out, force=True)
    assert files_digest([out]) == before
    diffoseg.measure(lidc, table(tmp_path, f"a,a.nii,{AT}"), out, force=True)
    left = sorted(path.name for path in out.glob("*/*"))
    assert left == ["measurement.json", "outline.nii.gz", "overlay.png"]


def test_a_folder_of_format_1_is_checked_by_measuring_again(tmp_path):
    stored = Path(__file__).parents[1] / "stored/release4/measurements"
    lidc = diffoseg.load(stored.with_name("lidc"), device="cpu")
    out = shutil.copytree(stored, tmp_path / "o")
    save(tmp_path / "a.nii", lung(4)[5:12])
    save(tmp_path / "b.nii", lung(3)[5:12])  # It was made from lung(5), of the same size.
    rows = diffoseg.measure(lidc, table(tmp_path, "one,a.nii,56,56,6", "one,b.nii,56,56,6"), out)
    earlier = [float(row["volume_mm3"]) for row in rows_of(stored / "measurements.csv")]
    assert rows[0]["volume_mm3"] == earlier[0]
    assert files_digest([out / "one"]) == files_digest([stored / "one"])
    assert rows[1]["volume_mm3"] < earlier[1] / 2
    (kept,) = out.glob(".diffoseg-earlier-*/*")
    assert files_digest([kept]) == files_digest([stored / "one_2"])


def test_it_goes_on_past_bad_rows_reads_a_scan_once_and_resumes(lidc, tmp_path, run, monkeypatch):
    save(tmp_path / "a.nii", lung())
    (tmp_path / "broken.nii").write_text("no scan")
    bad = [f"gone,gone.nii,{AT}", "far,a.nii,900,0,0", "text,a.nii,1,two,3", f"x,broken.nii,{AT}"]
    points = table(tmp_path, f"one,a.nii,{AT}", *bad, "two,a.nii,57,56,16")
    opened, plain = [], scans.open_scan
    monkeypatch.setattr(
        scans, "open_scan", lambda p, *a, **k: opened.append(p.name) or plain(p, *a, **k)
    )
    result = run("measure", "lidc", points, "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert all(f"line {line} " in result.output for line in (3, 4, 5, 6))
    assert opened == ["a.nii", "broken.nii"]
    rows = rows_of(tmp_path / "out/measurements.csv")
    assert [bool(row["volume_mm3"]) for row in rows] == [True, *[False] * 4, True]
    assert all("not measured" in row["warning"] for row in rows[1:5])
    assert rows[4]["warning"].startswith("not measured: broken.nii: is truncated")

    table(tmp_path, f"one,a.nii,{AT}", "two,a.nii,57,56,16")
    monkeypatch.delattr(command, "Measurement")
    assert len(diffoseg.measure(lidc, points, tmp_path / "out")) == 2
    assert rows_of(tmp_path / "out/measurements.csv") == [rows[0], rows[5]]


def test_a_point_that_missed_may_be_corrected_and_rows_may_be_taken_out(lidc, tmp_path):
    save(tmp_path / "a.nii", lung())
    first = diffoseg.measure(
        lidc, table(tmp_path, f"one,a.nii,{AT}", "two,a.nii,20,20,16"), tmp_path / "o"
    )
    assert first[1]["volume_mm3"] is None
    for rows in ([f"one,a.nii,{AT}", f"two,a.nii,{AT}"], [f"two,a.nii,{AT}"]):
        found = diffoseg.measure(lidc, table(tmp_path, *rows), tmp_path / "o")
        assert [row["volume_mm3"] for row in found] == [first[0]["volume_mm3"]] * len(rows)
    assert (tmp_path / "o/one/outline.nii.gz").exists()


def test_other_points_or_another_scan_need_force_and_an_edited_mask_stays(lidc, tmp_path):
    save(tmp_path / "a.nii", lung())
    out, points = tmp_path / "out", table(tmp_path, f"one,a.nii,{AT}")
    diffoseg.measure(lidc, points, out)
    save(tmp_path / "a.nii", lung(5)[:-1])
    with pytest.raises(DiffosegError, match="another point, scan"):
        diffoseg.measure(lidc, points, out)
    table(tmp_path, f"new,a.nii,{AT}")
    with pytest.raises(DiffosegError, match="another point, scan"):
        diffoseg.measure(lidc, points, out)
    diffoseg.measure(lidc, points, out, force=True)
    assert not list(out.glob("one/*"))
    assert json.loads((out / "new/measurement.json").read_text())["format"] == 2
    (out / "new/outline.nii.gz").write_text("corrected")
    with pytest.raises(DiffosegError, match="has been changed"):
        diffoseg.measure(lidc, points, out, force=True)
    assert (out / "new/outline.nii.gz").read_text() == "corrected"


def test_a_model_is_fine_tuned_on_whole_scans_and_then_takes_points(lidc, tmp_path):
    for number in range(3):
        values = np.maximum(lung(5 + number), np.roll(lung(4), -40, 1))
        save(tmp_path / f"site/p{number}/image.nii", values)
        for rater, level in {"ana": -300, "ben": -600}.items():
            save(
                tmp_path / f"site/p{number}/mask_{rater}.nii",
                (values > level) & (np.arange(160) < 120),
            )
    settings = {"train.batch_size": 4}
    model = diffoseg.train(
        tmp_path / "site", tmp_path / "run", init="lidc", iterations=6, overrides=settings
    )
    assert len(model.raters) == 2
    card = (tmp_path / "run/docs/README.md").read_text()
    assert "started from the model `diffoseg_lidc`" in card and "site" not in card
    assert "LIDC-IDRI" in card
    (row,) = diffoseg.measure(model, table(tmp_path, f"a,site/p1/image.nii,{AT}"), tmp_path / "out")
    assert row["volume_mm3"] == pytest.approx(4 / 3 * np.pi * 6**3, rel=0.5)
    assert "not been calibrated" in (tmp_path / "out/report.html").read_text()
    diffoseg.evaluate(model, tmp_path / "site", out=tmp_path / "scores", split="all", num_samples=2)
    assert len(rows_of(tmp_path / "scores/cases.csv")) == 6


@pytest.mark.parametrize("setting", ["--set=data.structures=a", "--set=data.exif=true", "--resume"])
def test_a_setting_without_effect_is_an_error(run, tmp_path, setting):
    points = table(tmp_path, f"one,a.nii,{AT}")
    result = run("measure", "lidc", points, "--out", tmp_path / "o", "--force", setting)
    assert result.exit_code == 2
    assert "no effect" in result.output or "Give one" in result.output
