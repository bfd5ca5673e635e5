"""Which of a tool's files is of which case, and which of its outlines is the tool's answer."""

import json
import re
import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.agreement import pages
from diffoseg.agreement.report import summary
from tests.data.builders import save
from tests.data.structure_builders import Scan, box
from tests.evaluation.test_saved_names import save_slicers, scan_with

pytestmark = pytest.mark.usefixtures("no_report")

ANA, BO = ((1, 5), (4, 14), (4, 14)), ((1, 5), (4, 14), (4, 16))
GOOD, SMALL = ((1, 5), (4, 14), (4, 15)), ((1, 5), (4, 9), (4, 8))
GOOD_DICE = np.mean([2 * 10 / 21, 2 * 11 / 23])
SMALL_DICE = np.mean([2 * 20 / 120, 2 * 20 / 140])
RENAMED = {"data.rename": {"GTV_AI": "GTV"}}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(pages, "picture", lambda *_: {"source": "", "titles": []})
    monkeypatch.setattr(pages, "spread_figure", lambda *_: "")


def observed(root, seed, case=None, **tags):
    scan = Scan(root / "data" / (case or f"case{seed}"), seed, **tags)
    for rater, sides in {"ana": ANA, "bo": BO}.items():
        scan.rtstruct(f"{rater}.dcm", {"GTV": scan.box(*sides)})
    return scan


def tools(scan, name, automatic=(), series=None, **drawn):
    contours = {written: scan.box(*sides) for written, sides in drawn.items()}
    return scan.rtstruct(f"../../auto/{name}", contours, automatic=automatic, series=series)


def judged(root, overrides=None):
    return diffoseg.raters(
        root / "data", out=root / "study", candidate=root / "auto", force=True, overrides=overrides
    )


def dice(root, overrides=None):
    found = judged(root, overrides)["structures"]["GTV"]["candidate"]
    return pytest.approx(found["metrics"]["dice"]["mean"])


def scored(root, overrides=None):
    return diffoseg.score(
        root / "auto", root / "data", out=root / "scores", force=True, overrides=overrides
    )


def fixes(root, overrides=None, match=None):
    """The settings that the refusal offers, which is the same from both commands."""
    with pytest.raises(DiffosegError, match=match) as refused:
        judged(root, overrides)
    with pytest.raises(DiffosegError, match=re.escape(refused.value.cause)):
        scored(root, overrides)
    offered = re.findall(r"--set '(data\.\w+)=([^']*)'", refused.value.fix)
    return [{key: json.loads(value)} for key, value in offered]


def test_a_machines_outline_beside_a_clinicians_is_the_answer(tmp_path):
    tools(observed(tmp_path, 0), "case0.dcm", ["Lung", "GTV_AI"], GTV=GOOD, Lung=BO, GTV_AI=SMALL)
    machines, by_hand = fixes(tmp_path, match="drawn by hand")
    assert (dice(tmp_path, machines), dice(tmp_path, by_hand)) == (SMALL_DICE, GOOD_DICE)
    # Where the tool found nothing, it hands the clinician's set back as it was.
    tools(observed(tmp_path, 1), "case1.dcm", GTV=GOOD)
    assert dice(tmp_path, machines) == SMALL_DICE / 2
    assert scored(tmp_path, machines)["source"]["absent"] == ["case1"]


def test_a_trainees_set_may_hold_the_planning_systems_body(tmp_path):
    tools(observed(tmp_path, 0), "case0.dcm", ["BODY"], GTV=GOOD, BODY=BO)
    assert dice(tmp_path) == GOOD_DICE


def test_two_structures_are_united_only_if_both_are_renamed(tmp_path):
    tools(observed(tmp_path, 0), "case0.dcm", GTV=((1, 5), (4, 14), (8, 15)), GTV_AI=ANA)
    (united,) = fixes(tmp_path, RENAMED, match="both GTV")
    assert dice(tmp_path, united) == GOOD_DICE


def test_two_runs_on_one_scan_are_not_united(tmp_path):
    scan = observed(tmp_path, 0)
    tools(scan, "old/RS.1.dcm", GTV=SMALL)
    tools(scan, "new/RS.2.dcm", GTV=GOOD)
    assert fixes(tmp_path, match="second outline") == []


@pytest.mark.parametrize("layout", ["RS.{n}.dcm", "P0/RS.{n}.dcm", "run/{n}/series/1-1.dcm"])
def test_dicom_files_find_their_case_by_their_series(tmp_path, layout):
    scans = [observed(tmp_path, n, f"scan{n}", PatientID="P0") for n in range(2)]
    for n, sides in enumerate([GOOD, SMALL]):
        saved = tools(scans[n], layout.format(n=n), GTV=sides)
    shutil.copy(scans[1].files[0], saved.parent / "CT.1.dcm")
    tools(scans[0], layout.format(n=2), series="1.2.99", GTV=ANA)
    assert dice(tmp_path) == (GOOD_DICE + SMALL_DICE) / 2
    scores = scored(tmp_path)
    assert scores["source"]["absent"] == []
    assert sum("Extra cases" in line and "CT" not in line for line in scores["warnings"]) == 1


def test_a_file_that_names_no_series_is_of_its_patients_only_case(tmp_path):
    scan = observed(tmp_path, 0)
    drawn = {"GTV": scan.box(*GOOD)}
    scan.rtstruct("../../auto/a.dcm", drawn, ReferencedFrameOfReferenceSequence=[])
    observed(tmp_path, 1).seg("../../auto/b.dcm", [("GTV", box(*GOOD))])
    assert dice(tmp_path) == GOOD_DICE
    observed(tmp_path, 2, PatientID="P0")
    fixes(tmp_path, match="any of the cases case0 and case2|any of the cases case0, case2")
    (tmp_path / "auto/case0").mkdir()
    (tmp_path / "auto/a.dcm").rename(tmp_path / "auto/case0/a.dcm")
    assert dice(tmp_path) == GOOD_DICE * 2 / 3


@pytest.mark.parametrize("patient", ["P0", "P1"])
def test_a_file_under_another_cases_name_is_refused(tmp_path, patient):
    observed(tmp_path, 0)
    tools(observed(tmp_path, 1, PatientID=patient), "case0.dcm", GTV=GOOD)
    fixes(tmp_path, match="saved as the case case0.*it is of case1")


@pytest.mark.parametrize("name", ["mask", "{}", "{}_seg", "pred_01", "mask_GTV", "{}_GTV"])
def test_a_lone_mask_with_no_other_structures_name_is_the_answer(tmp_path, name):
    observed(tmp_path, 0)
    save(tmp_path / f"auto/case0/{name.format('case0')}.nii.gz", box(*GOOD).astype(np.uint8))
    assert dice(tmp_path) == GOOD_DICE


@pytest.mark.parametrize("name", ["Parotid_L", "{}_Parotid_L", "mask_Parotid_L"])
def test_a_lone_mask_of_another_structure_is_refused(tmp_path, name):
    for case in (observed(tmp_path, seed).folder.name for seed in range(2)):
        save(tmp_path / f"auto/{case}/{name.format(case)}.nii.gz", box(*GOOD).astype(np.uint8))
    (renamed,) = fixes(tmp_path, match="nothing called .*Parotid_L")
    assert dice(tmp_path, renamed) == GOOD_DICE


def test_a_lone_mask_is_not_taken_for_the_raters_only_segment(tmp_path):
    for rater in ("ana", "bo"):
        save_slicers(tmp_path / f"data/case0/{rater}.seg.nrrd", ("tumour",), ("GTV",))
    save(tmp_path / "auto/case0/Parotid_L.nii.gz", box(*GOOD).astype(np.uint8))
    (legend,) = fixes(tmp_path, match="nothing called Parotid_L")
    assert scored(tmp_path, legend)["cases"] == 1


def test_copied_outlines_are_named_and_gain_nothing_from_their_original(tmp_path):
    for n in range(3):
        tools(observed(tmp_path, n), f"case{n}.dcm", GTV=ANA)
    found = judged(tmp_path)
    part = found["structures"]["GTV"]
    assert part["candidate"]["copied_cases"] == ["case0", "case1", "case2"]
    as_ana = 1 - part["by_rater"]["ana"]["dice"]["mean"]
    expected = as_ana / (1 - part["metrics"]["dice"]["mean"])
    assert part["candidate"]["disagreement_ratio"] == pytest.approx(expected)
    said = "auto and ana are identical in 3 of 3 outlines, so one is a copy"
    assert said in "".join(found["warnings"]) and said in "".join(scored(tmp_path)["warnings"])
    assert said in (tmp_path / "study/report.html").read_text()
    assert "observer's copy" in summary(found)


def test_segments_keep_the_names_that_they_were_given(tmp_path):
    scan = scan_with(tmp_path, "slicer")
    for rater in ("ana", "bo"):
        save_slicers(scan.folder / f"{rater}.seg.nrrd", ("liver", "tumour"), ("Par", "GTV"))
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "study")
    assert list(found["structures"]) == ["Par", "GTV"]


@pytest.mark.parametrize("write", [[], ["majority"]])
def test_a_case_with_one_observer_is_in_no_pair(tmp_path, run, write):
    observed(tmp_path, 0)
    (observed(tmp_path, 1).folder / "bo.dcm").unlink()
    flags = [word for name in write for word in ("--write", name)]
    said = run("raters", tmp_path / "data", "--out", tmp_path / "study", *flags).stderr
    assert "in no pair" in said and ("consensus" in said) == bool(write)
