"""Directions, the record, the blinded report, and a consensus that goes back."""

import hashlib
import re
import shlex
import subprocess
from itertools import permutations, product

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.distance import cdist

import diffoseg
from diffoseg.agreement import pages
from diffoseg.agreement.direction import DIRECTIONS, spread_of
from diffoseg.io.regions import Region
from diffoseg.io.structures import contents_of
from tests.agreement.dose_builders import block, rows_of, save_dose, save_sets
from tests.data.structure_builders import OBLIQUE, Scan, box, item
from tests.report.test_pages import BROWSER

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

OBSERVERS = ("Zimmermann", "Okafor", "Lindqvist")


def margins_of(found, rater, structure="GTV"):
    own = found["structures"][structure]["by_rater"][rater]["margins"]
    return [own[side]["mean"] for side in DIRECTIONS]


def save_ball(path, axes, centre, radius, spacing=(1, 0.5, 2)):
    """`axes` has the LPS direction of each of the file's axes in a column."""
    steps = axes * (np.abs(axes).T @ spacing)
    shape = np.rint(32 / np.linalg.norm(steps, axis=0)).astype(int) + 1
    origin = -steps @ (shape - 1) / 2
    points = np.moveaxis(np.indices(shape), 0, -1) @ steps.T + origin
    image = sitk.GetImageFromArray(np.uint8(np.linalg.norm(points - centre, axis=-1) <= radius).T)
    image.SetSpacing(np.linalg.norm(steps, axis=0).tolist())
    image.SetDirection(axes.ravel().tolist())
    image.SetOrigin(origin.tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def test_a_shift_and_a_growth_come_back_as_margins_in_all_48_orientations(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "spread_figure", lambda *_: "")
    balls = {"plain": (0, 8.2), "moved": ((3, -1.5, 2), 8.2), "grown": (0, 10.2)}
    for number, (order, signs) in enumerate(
        product(permutations(range(3)), product((1, -1), repeat=3))
    ):
        for rater, ball in balls.items():
            path = tmp_path / f"data/p{number}/{rater}/GTV.{('nii', 'nrrd')[number % 2]}"
            save_ball(path, np.eye(3)[:, order] * signs, *ball)
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "out")
    shift = np.array([3, -3, 1.5, -1.5, 2, -2])
    wanted = {"plain": -shift / 2 - 1, "moved": shift - 1, "grown": 2 - shift / 2}
    rows = rows_of(tmp_path / "out/cases.csv")
    assert len(rows) == 48
    for rater, own in wanted.items():
        assert margins_of(found, rater) == pytest.approx(own)
        for row in rows:
            each = [row[f"structures/GTV/by_rater/{rater}/margins/{side}"] for side in DIRECTIONS]
            assert list(map(float, each)) == pytest.approx(own)
    assert (
        "moved draws GTV less far right than the others, by 4.0 mm"
        in (tmp_path / "out/report.html").read_text()
    )


def test_margins_are_along_the_patients_axes_on_an_oblique_scan(tmp_path):
    for rater, centre in {"ana": 0, "bo": (3, 0, -2)}.items():
        save_ball(tmp_path / f"data/p/{rater}/GTV.nrrd", OBLIQUE, centre, 9, (0.6, 0.6, 0.6))
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "out")
    assert margins_of(found, "bo") == pytest.approx([3, -3, 0, 0, -2, 2], abs=0.3)


def test_the_margins_of_contours_are_finer_than_a_pixel(tmp_path):
    sets = {"ana": block(), "bo": block((-5, 5.3), (-4.6, 4), range(-6, 10, 3))}
    data = save_sets(tmp_path / "data", {name: {"GTV": own} for name, own in sets.items()})
    save_sets(tmp_path / "tool", {"data": {"GTV": block((-45.2, 5))}})
    found = diffoseg.raters(data, out=tmp_path / "out", candidate=tmp_path / "tool")
    assert margins_of(found, "bo") == pytest.approx([0.3, 0, 0.6, 0, 3, 0], abs=0.002)
    its = found["structures"]["GTV"]["candidate"]["metrics"]["margins"]
    assert [its[side]["mean"] for side in ("left", "right")] == pytest.approx([-0.15, 40.2], 0.01)


def test_the_local_spread_equals_brute_force():
    spacing, random = np.array([2.5, 0.8, 0.7]), np.random.default_rng(0)
    masks = [
        np.pad(ndimage.gaussian_filter(random.normal(size=(6, 9, 9)), 1.5) > 0, 2) for _ in "abc"
    ]
    edges = [np.argwhere(m & ~ndimage.binary_erosion(m)) for m in (sum(masks) >= 2, *masks)]
    distances = [
        cdist(edges[0] * spacing, edge * spacing).min(1) * np.where(mask[*edges[0].T], -1, 1)
        for edge, mask in zip(edges[1:], masks, strict=True)
    ]
    found = spread_of([Region.of(mask) for mask in masks], spacing)
    assert np.array_equal(found.places, edges[0])
    assert found.values == pytest.approx(np.std(distances, axis=0, ddof=1))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Lindqvist draws as Okafor does, but skips the large lesion. The trainee is far off in one."""
    folder = tmp_path_factory.mktemp("Hospital")
    for number in range(3):
        wide = 5 + 15 * (number == 0)
        drawn = {r: {"GTV": block((-wide, 5 + n % 2))} for n, r in enumerate(OBSERVERS)}
        drawn["Zimmermann"]["Node Zimmermann"] = drawn["Okafor"]["Node Zimmermann"] = block()
        drawn["Trainee7"] = {"GTV": block((-wide, 5), (-4, 4 + 9 * (number == 1)))}
        drawn |= {"Lindqvist": {"Cord": block()}} if number == 0 else {}
        case = save_sets(
            folder / f"Clinic/Case{number}x", drawn, f"MRN{number}77", series=f"1.{number}"
        )
        save_dose(case / "RD.dcm", PatientID=f"MRN{number}77", SeriesDescription="Plan of MRN")
    (folder / "limits.csv").write_text("structure,constraint\nGTV,mean < 40.1\n")
    options = {"candidate": "Trainee7", "constraints": folder / "limits.csv", "write": "spread"}
    settings = {"data.rename": {"Okafor's": "GTV"}, "data.frame": "ignore"}
    return folder, diffoseg.raters(
        folder / "Clinic", out=folder / "out", overrides=settings, **options
    )


def test_volumes_are_of_the_patients_whom_all_drew(study):
    volumes = {r: own["volume"] for r, own in study[1]["structures"]["GTV"]["by_rater"].items()}
    assert volumes["Zimmermann"] == volumes["Lindqvist"]
    assert (volumes["Okafor"]["mean"], volumes["Okafor"]["patients"]) == (11 * 8 * 15, 2)
    assert study[1]["left_out"]["This observer read the case, but did not draw it"][0].endswith(
        "Lindqvist"
    )


def test_the_candidate_has_a_row_for_each_patient_with_the_worst_first(study):
    rows = study[1]["structures"]["GTV"]["candidate"]["by_patient"]
    assert [row["patient"] for row in rows] == ["MRN177", "MRN277", "MRN077"]
    assert rows[0]["metrics"]["hausdorff"] == 9


def test_the_record_repeats_the_study_and_checks_its_inputs(study, run, tmp_path):
    folder, found = study
    record, listed = found["record"], (folder / "out/inputs.sha256").read_bytes()
    assert hashlib.sha256(listed).hexdigest() == record["checksum"]
    lines = [line.split("  ") for line in listed.decode().splitlines()]
    assert len(lines) == record["files"] == 3 * 5 + 1
    for digest, name in lines:
        assert hashlib.sha256((folder / "Clinic" / name).read_bytes()).hexdigest() == digest
    report, words = (folder / "out/report.html").read_text(), shlex.split(record["command"])[1:]
    assert all(
        text in report for text in (record["date"], record["checksum"], "--candidate Trainee7")
    )
    assert run(*(tmp_path if w == str(folder / "out") else w for w in words)).exit_code == 0
    for name in ("dose.csv", "cases.csv", "constraints.csv", "inputs.sha256", "blinding-key.csv"):
        assert (tmp_path / name).read_bytes() == (folder / "out" / name).read_bytes()


def test_the_blinded_report_has_the_figures_and_no_name(study):
    named, blind = (
        re.sub(r'base64,[^"]*', "", (study[0] / f"out/{name}.html").read_text())
        for name in ("report", "report-blinded")
    )
    for name in (*OBSERVERS, "Trainee7", "MRN", "Case0x", "Case1x", "Clinic", "Hospital"):
        assert name in named and name not in blind
    # Which of a pair comes first would give the names' order away.
    tables = [re.sub(r"(?s)<details.*?</details>", "", text) for text in (named, blind)]
    cells = [sorted(re.findall(r"<td>([-+\d.]+)[ <]", text)) for text in tables]
    assert cells[0] == cells[1] != []
    key = {row["name"]: row["code"] for row in rows_of(study[0] / "out/blinding-key.csv")}
    assert re.search(
        rf'Failed</th></tr></thead>\s*<tbody>\s*<tr><th scope="row">{key["MRN177"]}<', blind
    )


def test_a_structure_that_is_named_after_anyone_gets_a_code(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "spread_figure", lambda *_: "")
    named = ["DrPatel", "GTVPATEL", "CTVana", "ring Lindqvist2", "Bolus Hawthorne", "zMRN550"]
    drawn = dict.fromkeys([*named, "Spinal canal"], block())
    sets = dict.fromkeys(["Ana Lindqvist", "patel"], drawn)
    data = save_sets(tmp_path / "data", sets, "MRN550", PatientName="Hawthorne^Anne")
    diffoseg.raters(data, out=tmp_path / "out", overrides={"data.observers": "none"})
    shown = re.findall("Structure: (.*)</h2>", (tmp_path / "out/report-blinded.html").read_text())
    assert len(shown) == 7
    assert [name for name in shown if not name.startswith("Structure")] == ["Spinal canal"]


@pytest.mark.skipif(BROWSER is None, reason="It needs Chromium or Chrome.")
def test_the_report_prints_on_a4_with_nothing_cut_off(study, tmp_path):
    page = (study[0] / "out/report.html").read_text().replace("@media print", "@media all")
    probe = "<script>onload = () => document.title = document.body.scrollWidth</script>"
    page = re.sub(r"<meta http-equiv[^>]*>", f"<style>body {{ width: 186mm }}</style>{probe}", page)
    (tmp_path / "page.html").write_text(page)
    command = [BROWSER, "--headless", "--no-sandbox", "--dump-dom", tmp_path / "page.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert int(re.search(r"<title>(\d+)<", dom)[1]) <= 704


@pytest.mark.parametrize("format", ["rtstruct", "seg", "slicer"])
def test_a_consensus_keeps_each_structures_type_and_colour(tmp_path, format):
    scan, sides = Scan(tmp_path / "data/p1"), ((1, 5), (3, 12), (4, 20))
    for rater, colour in {"a": [9, 9, 9], "b": [250, 20, 130], "c": [250, 20, 130]}.items():
        kinds = [item(ReferencedROINumber=2, RTROIInterpretedType="PTV" * (rater == "a"))]
        drawn = {"Cord": scan.box((0, 6), (14, 17), (4, 8)), "Target": scan.box(*sides)}
        content = pydicom.dcmread(
            scan.rtstruct(f"{rater}.dcm", drawn, RTROIObservationsSequence=kinds)
        )
        content.ROIContourSequence[1].ROIDisplayColor = colour
        content.save_as(scan.folder / f"{rater}.dcm")
    diffoseg.raters(tmp_path / "data", out=tmp_path / "out", write="majority", format=format)
    (file,) = (tmp_path / "out/majority").iterdir()
    written = contents_of(file)
    assert written.styles["Target"].colour == (250, 20, 130)
    assert written.machine_made == {"Cord", "Target"}
    if format == "rtstruct":
        kinds = [o.RTROIInterpretedType for o in pydicom.dcmread(file).RTROIObservationsSequence]
        assert kinds == ["", "PTV"]


def test_a_consensus_of_segmentations_keeps_their_codes(tmp_path):
    scan = Scan(tmp_path / "data/p1")
    for rater in "ab":
        content = pydicom.dcmread(
            scan.seg(f"{rater}.dcm", [("Liver", box((1, 5), (3, 12), (4, 20)))])
        )
        content.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeValue = "10200004"
        content.save_as(scan.folder / f"{rater}.dcm")
    diffoseg.raters(tmp_path / "data", out=tmp_path / "out", write="staple", format="seg")
    (segment,) = pydicom.dcmread(tmp_path / "out/staple/p1.dcm").SegmentSequence
    assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == "10200004"
