import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import diffoseg
from diffoseg import DiffosegError
from diffoseg.agreement import pages
from diffoseg.agreement.dose.grid import DoseGrid
from diffoseg.agreement.dose.metrics import Constraint, Metric
from tests.agreement.dose_builders import (
    GRADIENT,
    POSITIONS,
    block,
    contour,
    linear,
    rows_of,
    save_dose,
    save_plan,
    save_sets,
)
from tests.data.structure_builders import OBLIQUE, Scan, box

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

TWO = {"ana": {"PTV": block()}, "bo": {"PTV": block(x=(-2, 8))}}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(pages, "picture", lambda *_: {"source": "", "titles": []})
    for name in ("spread_figure", "histograms"):
        monkeypatch.setattr(pages, name, lambda *_: "")


def doses(data, **options):
    out = data.parent / "out"
    diffoseg.raters(data, out=out, force=True, **options)
    return {(row["structure"], row["rater"]): row for row in rows_of(out / "dose.csv")}


def brute_force(*sides):
    """The doses in a box, at points 0.1 mm apart."""
    axes = [np.arange(low + 0.05, high, 0.1) for low, high in sides]
    return linear(np.stack(np.meshgrid(*axes), -1)).ravel()


def test_every_metric_of_each_outline_equals_brute_force(tmp_path):
    data = save_sets(tmp_path / "data", TWO | {"tool": {"PTV": block(y=(-4, 0.3))}})
    save_dose(data / "RD.dcm")
    extra = ["d0.1 cc", "V40Gy", "V41[cc]", "Dmax", "min", "D5cc"]
    found = doses(data, candidate="tool", dose_metrics=extra)
    for rater, (x, y) in {
        "ana": ((-5, 5), (-4, 4)),
        "bo": ((-2, 8), (-4, 4)),
        "consensus": ((-5, 8), (-4, 4)),
        "tool": ((-5, 5), (-4, 0.3)),
    }.items():
        row, true = found["PTV", rater], brute_force(x, y, (-7.5, 7.5))
        wanted = {f"D{p}": np.percentile(true, 100 - p) for p in (99, 98, 95, 50, 2)}
        wanted |= {"volume_cc": len(true) / 1e6, "mean": true.mean()}
        wanted |= {"D0.1cc": np.sort(true)[-100_000], "V40": 100 * np.mean(true >= 40)}
        wanted |= {"V41[cc]": np.sum(true >= 41) / 1e6}
        for name, value in wanted.items():
            assert float(row[name]) == pytest.approx(value, rel=0.01 if "V" in name else 0.002)
        ends = [float(row["min"]), float(row["max"])]
        assert ends == pytest.approx([true.min(), true.max()], abs=0.15)
        assert row["D5cc"] == ""
    curve = [r for r in rows_of(tmp_path / "out/dvh.csv") if r["rater"] == "tool"]
    shares = [100 * np.mean(true >= float(row["dose_gy"])) for row in curve[::5]]
    assert [float(row["volume_percent"]) for row in curve[::5]] == pytest.approx(shares, abs=0.5)


TILTED = Rotation.from_euler("xyz", (25, -10, 40), degrees=True).as_matrix()[:2].ravel()
GRIDS = [
    *({"cosines": cosines} for cosines in (*POSITIONS, TILTED, (0, 1, 0, 0, 0, -1))),
    *({"cosines": cosines, "absolute": True} for cosines in POSITIONS[:2]),
    {"heights": range(30, -31, -3)},
    {"heights": range(30, -31, -3), "absolute": True},
    {"heights": [-30, -12, -7, -6, -1, 4, 5, 15, 30]},
]


@pytest.mark.parametrize("grid", GRIDS)
def test_a_dose_lies_in_its_place_however_it_is_stored(tmp_path, grid):
    points = np.random.default_rng(0).uniform(-12, 12, (50, 3))
    gray, inside = DoseGrid.read(save_dose(tmp_path / "RD", centre=(1, 2, 3), **grid)).at(points)
    assert inside.all()
    assert gray == pytest.approx(linear(points), abs=1e-3)


def test_a_hole_a_gap_and_a_structure_smaller_than_a_voxel_have_their_own_volumes(tmp_path):
    ring = [*block(), *block(x=(0, 4), y=(-2, 2))]
    drawn = {
        "ring": ring,
        "two": block(z=[-12, -9, 9, 12, 15]),
        "speck": block((3.3, 3.9), (1.3, 1.8), [3]),
        "twice": [*block(), *block()],
    }
    save_dose(save_sets(tmp_path / "data", {"ana": drawn}) / "RD.dcm")
    found = doses(tmp_path / "data")
    wanted = {"ring": (0.96, (-0.5, 0, 0)), "two": (1.2, (0, 0, 3)), "twice": (1.2, (0, 0, 0))}
    for name, (volume, centre) in (wanted | {"speck": (0.0009, (3.6, 1.55, 3))}).items():
        assert float(found[name, "ana"]["volume_cc"]) == pytest.approx(volume, rel=0.01)
        assert float(found[name, "ana"]["mean"]) == pytest.approx(
            linear(np.array(centre)), abs=0.01
        )


def test_a_ball_in_a_dose_that_follows_it_gets_its_true_d99(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    ball = [contour(z, np.sqrt(20**2 - z**2) * circle) for z in np.arange(-18.75, 19, 2.5)]
    data = save_sets(tmp_path / "data", {"ana": {"PTV": ball}})
    save_dose(data / "RD.dcm", lambda p: 60 * np.exp(-((np.linalg.norm(p, axis=-1) / 30) ** 4)))
    edge = 60 * np.exp(-((20 * 0.99 ** (1 / 3) / 30) ** 4))
    assert float(doses(data)["PTV", "ana"]["D99"]) == pytest.approx(edge, rel=0.015)


@pytest.mark.parametrize("direction", [None, OBLIQUE])
def test_contours_and_masks_on_a_scan_give_the_same_dose(tmp_path, direction):
    scan, sides = Scan(tmp_path / "data/p1", direction=direction), ((1, 5), (3, 12), (4, 20))
    scan.rtstruct("ana.dcm", {"PTV": scan.box(*sides)})
    scan.rtstruct("skips.dcm", {"PTV": scan.box((0, 5), *sides[1:])[::2]})
    scan.seg("bo.dcm", [("PTV", box(*sides))])
    centre = np.array(scan.image.TransformContinuousIndexToPhysicalPoint((11.5, 7, 2.5)))
    save_dose(scan.folder / "plan/RD.dcm", lambda p: linear(p - centre), centre=centre)
    found, voxel = doses(tmp_path / "data"), np.prod(scan.image.GetSpacing()) / 1000
    for rater in ("ana", "bo"):
        assert float(found["PTV", rater]["volume_cc"]) == pytest.approx(576 * voxel, rel=0.005)
        assert float(found["PTV", rater]["mean"]) == pytest.approx(40, abs=0.01)
    assert float(found["PTV", "bo"]["D98"]) == pytest.approx(
        float(found["PTV", "ana"]["D98"]), 1e-3
    )
    assert float(found["PTV", "skips"]["volume_cc"]) == pytest.approx(720 * voxel, rel=0.005)


@pytest.mark.parametrize("order", [1, -1])
def test_each_slice_of_an_uneven_series_has_its_real_thickness(tmp_path, order):
    scan, heights = Scan(tmp_path / "data/p1"), np.array([-12, -7, -2, 0, 2, 7])[::order]
    for header, file, height in zip(scan.headers, scan.files, heights.tolist(), strict=True):
        header.ImagePositionPatient = [-8, -8, height]
        header.save_as(file)
    drawn = {"ana": [-12], "bo": [-7], "cy": [-2, 0, 2, 7]}
    for rater, own in drawn.items():
        scan.rtstruct(f"{rater}.dcm", {"PTV": block(z=own)})
    scan.seg("di.dcm", [("PTV", box((0, 6), (0, 10), (0, 10)) & (heights == -7)[:, None, None])])
    save_dose(scan.folder / "RD.dcm", lambda points: 40 + points[..., 2])
    found, (cases,) = doses(tmp_path / "data"), rows_of(tmp_path / "out/cases.csv")
    for rater, (area, low, high) in {
        "ana": (80, -14.5, -9.5),
        "bo": (80, -9.5, -4.5),
        "cy": (80, -4.5, 9.5),
        "di": (56, -9.5, -4.5),
    }.items():
        figures = [float(found["PTV", rater][key]) for key in ("volume_cc", "D98", "D2")]
        wanted = [area * (high - low) / 1000, *(40 + np.quantile([low, high], [0.02, 0.98]))]
        assert figures == pytest.approx(wanted, rel=0.003)
    volumes = [float(cases[f"structures/PTV/by_rater/{r}/volume"]) for r in ("ana", "bo", "di")]
    assert volumes == pytest.approx([volumes[1], volumes[0], 280])


def test_the_gap_between_two_lesions_is_no_slices_thickness(tmp_path):
    save_dose(save_sets(tmp_path / "data", {"ana": {"Mets": block(z=[-10, 10])}}) / "RD.dcm")
    with pytest.raises(DiffosegError, match="no scan to give their thickness"):
        doses(tmp_path / "data")


def test_contours_that_only_fall_on_the_same_voxels_are_no_copy(tmp_path):
    drawn = {"ana": block(), "bo": block((-5.1, 5.2)), "cy": block()}
    data = save_sets(tmp_path / "data", {name: {"PTV": own} for name, own in drawn.items()})
    warnings = diffoseg.raters(data, out=tmp_path / "out")["warnings"]
    assert [text[:10] for text in warnings if "copy" in text] == ["ana and cy"]


def test_a_tables_doses_are_found_and_a_patients_own_limit_replaces_the_general(tmp_path):
    lines = ["case,rater,mask"]
    for n in range(2):
        save_sets(tmp_path / f"data/sets/{n}", TWO, f"P{n}", series=f"1.{n}")
        save_dose(tmp_path / f"data/doses/{n}.dcm", PatientID=f"P{n}")
        lines += [f"c{n},{rater},sets/{n}/{rater}.dcm" for rater in TWO]
    (tmp_path / "data/cases.csv").write_text("\n".join(lines))
    (limits := tmp_path / "limits.csv").write_text(
        "structure,constraint,patient\nPTV,D50 > 30,\nPTV,D50 >= 60,c1\n"
    )
    diffoseg.raters(tmp_path / "data/cases.csv", out=tmp_path / "out", constraints=limits)
    rows = [row for row in rows_of(tmp_path / "out/constraints.csv") if row["rater"] == "ana"]
    assert [(row["case"], row["met"]) for row in rows] == [("c0", "yes"), ("c1", "no")]


def test_what_depends_on_the_dose_outside_the_grid_is_blank(tmp_path, caplog):
    cord = {"Cord": block(z=range(-60, 13, 3))}
    data = save_sets(tmp_path / "data", {"ana": cord})
    save_dose(data / "RD.dcm")
    row = doses(data)["Cord", "ana"]
    assert [row[name] for name in ("mean", "D99", "D50", "D2")] == [""] * 4
    assert [float(row["volume_cc"]), float(row["outside_cc"])] == pytest.approx([6, 2.4], 0.01)
    assert "partly outside the dose grid" in caplog.text
    # Where the dose has fallen off, the hottest part is known all the same.
    save_dose(data / "RD.dcm", lambda p: np.where(p[..., 2] > -15, 50.0, 2.0))
    row = doses(data, dose_metrics=["V50"])["Cord", "ana"]
    assert (row["D2"], row["mean"]) == ("50.0", "")
    assert float(row["V50"]) == pytest.approx(100 * 25.5 / 75, abs=0.2)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"DoseSummationType": "BEAM"}, "dose of one beam"),
        ({"DoseSummationType": "FRACTION_SESSION"}, "one fraction session"),
        ({"DoseUnits": "RELATIVE"}, "relative units"),
        ({"DoseType": "ERROR"}, "difference between two doses"),
        ({"FrameOfReferenceUID": "1.2.9"}, "another frame of reference"),
        ({"PatientID": "P7"}, "is of the patient P7"),
        ({"GridFrameOffsetVector": list(range(5, 66, 3))}, "offsets start at 5"),
        ({"GridFrameOffsetVector": [0, 3]}, "position of each of its frames"),
        ({"DoseGridScaling": None}, "no DoseGridScaling"),
        ({"PixelData": bytes(20)}, "truncated"),
        ({"centre": (0, 200, 0), "gray": lambda p: p[..., 0] ** 2}, "covers none"),
    ],
)
def test_a_dose_that_could_give_a_wrong_number_is_refused(tmp_path, tags, cause):
    save_dose(save_sets(tmp_path / "data/p1", TWO) / "RD.dcm", **tags)
    with pytest.raises(DiffosegError, match=f"(?s)RD.dcm.*{cause}"):
        diffoseg.raters(tmp_path / "data", out=tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
    assert diffoseg.raters(tmp_path / "data", out=tmp_path / "out", dose=False)["dose"] is None


def test_the_plans_total_is_chosen_among_its_beams_and_copies_but_never_among_plans(tmp_path):
    data = save_sets(tmp_path / "data", TWO)
    for name in ("RD.1", "copy/RD.2"):
        save_dose(data / name)
    save_dose(data / "RD.0", lambda p: linear(p) / 3, DoseSummationType="BEAM")
    assert doses(data)["PTV", "ana"]["mean"] == "40.0"
    save_dose(data / "RD.3", lambda p: linear(p) / 4, plan="1.2.3.71", DoseSummationType="FRACTION")
    save_plan(data / "RP.3", "Boost 1", "1.2.3.71")
    with pytest.raises(DiffosegError, match=r"several plans.*RD.3 \(Boost 1\)"):
        doses(data)
    assert doses(data, plan="boost*")["PTV", "ana"]["mean"] == "10.0"
    save_plan(data / "RP.3", "Boost 1", "1.2.3.71", groups=2)
    with pytest.raises(DiffosegError, match="2 fraction groups"):
        doses(data, plan="Boost 1")


@pytest.mark.parametrize("place", ["{0}/RD.dcm", "doses/RD{0}.dcm", "{0}/RTDOSE/1"])
def test_each_patient_gets_their_own_dose(tmp_path, place):
    data = tmp_path / "data"
    for number in range(3):
        save_sets(data / f"p{number}/sets", TWO, f"P{number}", series=f"1.2.{number}")
    for number in (1, 2):
        path = data / place.format(f"p{number}")
        save_dose(path, lambda p, n=number: n * linear(p), PatientID=f"P{number}")
    found = diffoseg.raters(data, out=tmp_path / "out")
    rows = [row for row in rows_of(tmp_path / "out/dose.csv") if row["rater"] == "ana"]
    assert {row["patient"]: round(float(row["mean"])) for row in rows} == {"P1": 40, "P2": 80}
    assert "no RTDOSE" in " ".join(found["warnings"])
    spread = found["dose"]["structures"]["PTV"]["mean"]["range"]
    assert (spread["mean"], spread["patients"]) == (pytest.approx(4.5 * GRADIENT[0], 0.01), 2)


def test_a_constraint_that_depends_on_the_observer_is_listed(tmp_path, run):
    save_dose(save_sets(tmp_path / "data/p1", TWO) / "RD.dcm")
    table = tmp_path / "limits.csv"
    text = "Structure;Constraint\nptv;Dmean ≤ 40,5 Gy\nPTV;D99 > 3000 cGy\nPTV;V30 < 1 cc\n"
    table.write_text(text, "utf-16")
    result = run("raters", tmp_path / "data", "--out", tmp_path / "out", "--constraints", table)
    assert "mean <= 40.5 Gy, is met with one observer's outline and failed" in result.output
    rows = [row for row in rows_of(tmp_path / "out/constraints.csv") if row["role"] == "observer"]
    assert [row["met"] for row in rows] == ["yes", "no", "yes", "yes", "no", "no"]
    report = (tmp_path / "out/report.html").read_text()
    assert "<td>ana: 40</td><td>bo: 40.9</td>" in report
    table.write_text("structure,constraint\nPTB,D95 > 50\nPTV,D95 > 95%\nPTV,V95% > 95\n")
    with pytest.raises(DiffosegError, match=r"(?s)line 2.*PTV.*line 3.*not in Gy.*line 4"):
        doses(tmp_path / "data", constraints=table)


@pytest.mark.parametrize("text", ["D101", "V20cc", "V95%", "D95Gy", "mean[%]", "D1,000cc", ""])
def test_a_metric_that_could_mean_two_things_is_refused(text):
    with pytest.raises(DiffosegError, match="not a dose metric"):
        Metric.named(text)


def test_a_constraint_reads_back_as_it_is_shown():
    for text in ("D0.03cc < 45 Gy", "V20 <= 30 %", "V12[cc] < 5 cc", "max < 54 Gy"):
        assert str(Constraint.written("a", text)) == text


def test_a_models_samples_get_their_doses(trained, phantoms, tmp_path):
    for name in ("image", "tight"):
        plane = sitk.GetArrayFromImage(sitk.ReadImage(phantoms / f"phantom0000/{name}.nii.gz"))
        volume = sitk.GetImageFromArray(np.stack([plane.squeeze()] * 3))
        volume.SetSpacing((*sitk.ReadImage(phantoms / "phantom0000/image.nii.gz").GetSpacing(), 2))
        (tmp_path / "data/new").mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(volume, tmp_path / f"data/new/{name}.nii.gz")
    save_dose(tmp_path / "data/new/RD.dcm", centre=(12, 12, 0))
    found = doses(tmp_path / "data", model=trained)
    (case,) = diffoseg.predict(trained, tmp_path / "data", tmp_path / "masks")
    for number, file in enumerate(sorted(case.glob("sample_*"))):
        mask, row = sitk.ReadImage(file), found["label_1", f"sample_{number:02}"]
        points = np.argwhere(sitk.GetArrayFromImage(mask))[:, ::-1] * mask.GetSpacing()
        assert float(row["volume_cc"]) == pytest.approx(
            len(points) * np.prod(mask.GetSpacing()) / 1000, 1e-3
        )
        if len(points):
            assert float(row["mean"]) == pytest.approx(linear(points).mean(), abs=0.01)
    assert number == 15


def test_the_analytic_objects_of_nelms_et_al(real_data, tmp_path, monkeypatch):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    spec = importlib.util.spec_from_file_location("study_benchmark", folder / "study.py")
    spec.loader.exec_module(study := importlib.util.module_from_spec(spec))
    errors = study.analytic_errors(real_data / "dose-dvh/nelms-analytic", tmp_path)
    assert len(errors) == 360
    assert np.sum(np.abs(list(errors.values())) > 0.03) <= 2


def test_a_plan_from_eclipse_has_slicerrts_means_and_eclipses_curves(real_data, tmp_path):
    source, data = real_data / "dose-dvh/eclipse-prostate", tmp_path / "data"
    image = sitk.ReadImage(source / "EclipseProstate_Dose.nrrd")
    gray = sitk.GetArrayFromImage(image)
    save_dose(
        data / "RD.dcm",
        lambda _: gray,
        ImagePositionPatient=np.round(image.GetOrigin(), 6).tolist(),
        PixelSpacing=[2.5, 2.5],
        GridFrameOffsetVector=(2.5 * np.arange(len(gray))).tolist(),
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), gray.shape, strict=True)),
        PatientID="TEST PHYS PROSTATE",
        FrameOfReferenceUID="",
    )
    shutil.copy(source / "RS.dcm", data / "eclipse.dcm")
    found, curves = doses(data), rows_of(tmp_path / "out/dvh.csv")
    table = np.genfromtxt(
        source / "EclipseProstate_DvhTable_Eclipse.csv", delimiter=",", usecols=range(12)
    )[1:]
    for number, wanted in enumerate(rows_of(source / "EclipseProstate_DvhMetrics_SlicerRT.csv")):
        name = wanted["Structure"]
        mean = float(found[name, "eclipse"]["mean"])
        assert mean == pytest.approx(float(wanted["Mean dose (GY)"]), rel=0.003)
        own = [row for row in curves if row["structure"] == name]
        x, y = (np.array([float(row[k]) for row in own]) for k in ("dose_gy", "volume_percent"))
        theirs = table[:, 2 * number : 2 * number + 2]
        theirs = theirs[np.isfinite(theirs).all(1)].T
        # Within 1% of the volume, at a dose within 0.25 Gy.
        high, low = (np.interp(x + shift, *theirs, right=0) for shift in (-0.25, 0.25))
        assert ((y <= high + 1) & (y >= low - 1)).all(), name
