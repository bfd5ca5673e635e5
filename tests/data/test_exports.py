"""Patients, scans and observers come from DICOM headers, however the files lie."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom.dataset import FileMetaDataset
from pydicom.uid import generate_uid

import diffoseg
from diffoseg.data.opening import open_data, open_inputs, open_scan
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.structures import Part, read_parts
from diffoseg.io.writing import write_mask
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import load_one, noise, problems_of, save_case
from tests.data.structure_builders import SHAPE, Scan, box, masks_of

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

BOXES = {"ana": ((2, 4), (5, 9), (6, 11)), "bo": ((1, 5), (2, 14), (3, 16))}
DRAWN = {rater: {"GTV": box(*sides)} for rater, sides in BOXES.items()}
same = np.testing.assert_equal


def outline(scan, name="{rater}.dcm", tags=lambda rater: {}):
    for rater, sides in BOXES.items():
        path = name.format(rater=rater, uid=generate_uid())
        scan.rtstruct(path, {"GTV": scan.box(*sides)}, **tags(rater))
    return scan


def labelled(rater):
    return {"StructureSetLabel": rater}


def strip(path):
    """As XiO writes: no preamble, no file header and no suffix."""
    content = pydicom.dcmread(path)
    content.preamble, content.file_meta = None, FileMetaDataset()
    content.save_as(path.with_suffix(""), implicit_vr=True, little_endian=True)
    path.unlink()


def assert_read(path, ids, patients=None, **options):
    """The n-th case must have the scan of seed n, and both observers."""
    entries = open_data(path, DataOptions(**options)).select(None)
    assert [entry.id for entry in entries] == ids
    assert [entry.patient for entry in entries] == (patients or [f"P{n}" for n in range(len(ids))])
    for seed, entry in enumerate(entries):
        case = entry.load()
        same(case.image[0], noise(SHAPE, seed))
        same(masks_of(case), DRAWN)
        assert not case.warnings
    inputs = open_inputs(path, DataOptions(**options))
    assert [(e.id, e.patient) for e in inputs] == [(e.id, e.patient) for e in entries]


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("RS.{uid}.dcm", labelled),
        ("RS.{uid}.dcm", lambda rater: {"OperatorsName": rater}),
        ("sets/RS.{uid}.dcm", lambda rater: {"SeriesDescription": rater}),
        ("RS.PATIENT.{rater}.dcm", lambda rater: {}),
        ("{rater}/PATIENT.dcm", lambda rater: {}),
    ],
)
def test_a_flat_export_is_sorted_by_its_headers(tmp_path, name, tags):
    for seed in range(3):
        outline(Scan(tmp_path, seed, name=""), name.replace("PATIENT", f"P{seed}"), tags)
    assert_read(tmp_path, ["P0", "P1", "P2"])
    for path in list(tmp_path.rglob("*.dcm")):
        strip(path)
    assert_read(tmp_path, ["P0", "P1", "P2"])


def test_labels_that_are_dealt_out_in_order_yield_to_the_operator(tmp_path):
    for seed, order in enumerate((["ana", "bo"], ["bo", "ana"])):
        tags = {r: {"StructureSetLabel": f"CT_{order.index(r)}", "OperatorsName": r} for r in BOXES}
        outline(Scan(tmp_path, seed, name=""), "RS.{uid}.dcm", tags.get)
    assert_read(tmp_path, ["P0", "P1"])


def test_sets_that_nothing_tells_apart_are_refused(tmp_path):
    for seed in range(2):
        outline(Scan(tmp_path, seed, name=""), "RS.{uid}.dcm")
    assert ["named after its observer" in each for each in problems_of(tmp_path)] == [True] * 2


def test_a_second_version_is_no_second_observer(tmp_path):
    scan = outline(
        Scan(tmp_path, name=""), "{uid}", lambda r: labelled(r) | {"SeriesDescription": r}
    )
    scan.rtstruct(
        generate_uid(),
        {"GTV": scan.box(*BOXES["bo"])},
        SeriesDescription="again",
        **labelled("ana"),
    )
    assert "second outline of GTV by ana" in problems_of(tmp_path)[0]


def test_a_machines_set_does_not_decide_what_observers_are_called(tmp_path):
    scan = outline(Scan(tmp_path, name=""), "{uid}", lambda rater: {"SeriesDescription": rater})
    scan.rtstruct(generate_uid(), {"GTV": scan.box(*BOXES["bo"])}, automatic=["GTV"])
    same(masks_of(load_one(tmp_path)), DRAWN)


def test_the_archives_folders(tmp_path):
    for seed in range(2):
        study = tmp_path / "Set" / f"P{seed}" / "01-02-2003-NA-NA-12345"
        scan = Scan(study, seed, name="2.000000-NA-111")
        for number, (rater, sides) in enumerate(BOXES.items()):
            name = f"../0{number + 3}-04-2005-NA-NA-{seed}/1.000000-RTSTRUCT-{seed}{number}/1-1.dcm"
            (scan.folder / name).resolve().parent.mkdir(parents=True)
            scan.rtstruct(name, {"GTV": scan.box(*sides)}, **labelled(rater))
    assert_read(tmp_path, ["P0", "P1"])


def test_a_folder_per_series_named_by_its_uid(tmp_path):
    for seed in range(2):
        outline(Scan(tmp_path, seed, name=f"1.2.3.4.5.{seed}"), "{uid}/1-1.dcm", labelled)
    assert_read(tmp_path, ["P0", "P1"])


@pytest.mark.parametrize(("place", "name"), [("{rater}/c{n}", "P{}"), ("c{n}/{rater}", "c{}")])
def test_each_observer_returns_a_copy_of_the_scan(tmp_path, place, name):
    for seed in range(2):
        for rater, sides in BOXES.items():
            scan = Scan(tmp_path / place.format(rater=rater, n=seed), seed, name="")
            scan.rtstruct(f"RS.{generate_uid()}.dcm", {"GTV": scan.box(*sides)})
    assert_read(tmp_path, [name.format(seed) for seed in range(2)])


def test_a_series_that_is_dealt_out_over_folders_is_whole(tmp_path):
    scan = outline(Scan(tmp_path / "case", name="part1"))
    (scan.folder / "part2").mkdir()
    for file in scan.files[3:]:
        shutil.move(file, scan.folder / "part2")
    assert_read(tmp_path, ["case"])


@pytest.mark.parametrize("folders", [("CT_00", "CT_50"), ("dicom", "dicom"), ("a/b", "c/d/e")])
def test_the_scan_is_the_one_that_the_sets_refer_to(tmp_path, folders):
    Scan(tmp_path / "case", 1, name=folders[0], PatientID="P0")
    outline(Scan(tmp_path / "case", 0, name=folders[1]))
    assert_read(tmp_path, ["case"])
    chosen = load_one(tmp_path, series="5")
    same(chosen.image[0], noise(SHAPE, 1))
    assert [each.path.name for each in chosen.warnings] == ["ana.dcm", "bo.dcm"]


def test_sets_on_different_scans_are_cases_of_one_patient(tmp_path):
    for seed in range(2):
        outline(
            Scan(tmp_path, seed, name="", PatientID="A", StudyDate=f"2024010{seed + 1}"),
            "{uid}",
            labelled,
        )
    assert_read(tmp_path, ["20240101-4", "20240102-5"], ["A", "A"])


def test_a_uid_chooses_one_scan_of_a_flat_export(tmp_path):
    for seed in range(2):
        Scan(tmp_path, seed, name="")
    assert [entry.id for entry in open_inputs(tmp_path)] == ["P0", "P1"]
    scan = open_scan(tmp_path, DataOptions(series="1.2.3.5")).load()
    same(scan.block((slice(None),) * 3)[0], noise(SHAPE, 1))


def test_a_damaged_slice_of_a_flat_export_is_never_passed_over(tmp_path):
    scans = [outline(Scan(tmp_path, seed, name=""), "{uid}", labelled) for seed in range(2)]
    scans[1].files[0].write_bytes(scans[1].files[0].read_bytes()[:200])
    assert scans[1].files[0].name in problems_of(tmp_path)[0]


@pytest.mark.parametrize("frame", ["match", "ignore"])
def test_another_patients_set_is_an_error(tmp_path, frame):
    _, other = (outline(Scan(tmp_path / f"c{seed}", seed)) for seed in range(2))
    other.rtstruct("../c0/cy.dcm", {"GTV": other.box(*BOXES["ana"])})
    (tmp_path / "masks.tsv").write_text("case\timage\trater\tmask\nc0\tc0/dicom\tcy\tc0/cy.dcm")
    (listed,) = problems_of(tmp_path, frame=frame)
    (tmp_path / "masks.tsv").unlink()
    (filed,) = problems_of(tmp_path, frame=frame)
    assert all(said in each for said in ("cy.dcm", "P0", "P1") for each in (listed, filed))


def test_a_set_whose_scan_is_absent_is_an_error(tmp_path):
    scans = [outline(Scan(tmp_path / f"c{seed}", seed, PatientID="")) for seed in range(2)]
    shutil.rmtree(scans[1].folder / "dicom")
    assert ["not found" in each for each in problems_of(tmp_path)] == [True] * 2


def test_a_broken_link_is_refused_until_the_frame_is_ignored(tmp_path):
    outline(Scan(tmp_path / "case"), tags=lambda _: {"frame": "1.2.7", "series": "1.2.8"})
    assert ["data.frame=ignore" in each for each in problems_of(tmp_path)] == [True] * 2
    assert_read(tmp_path, ["case"], frame="ignore")


def test_scans_of_one_patient_stay_in_one_split(tmp_path):
    for seed in range(6):
        outline(Scan(tmp_path / f"c{seed}", seed, PatientID=f"P{seed // 2}"))
    cohort = open_data(tmp_path)
    assert len({(entry.patient, entry.split) for entry in cohort.entries}) == 3
    assert not cohort.warnings
    (tmp_path / "splits.csv").write_text("patient,split\nc0,test\nP1,val\nc4,train\nc5,train")
    assert [e.split for e in open_data(tmp_path).select(None)][::2] == ["test", "val", "train"]
    (tmp_path / "splits.csv").write_text("patient,split\nc0,test\nc1,val\nP1,val\nP2,train")
    assert "P0 is in two splits" in problems_of(tmp_path)[0]


@pytest.mark.parametrize(("written", "patients"), [("", 2), ("ANONYMOUS", 2), ("X17", 1)])
def test_an_id_that_cannot_be_right_gets_the_setting_that_overrides_it(tmp_path, written, patients):
    for seed in range(2):
        outline(Scan(tmp_path / f"c{seed}", seed, PatientID=written))
    cohort = open_data(tmp_path)
    assert len({entry.patient for entry in cohort.entries}) == patients
    assert "data.patient=.+" in cohort.warnings[0]
    assert not open_data(tmp_path, DataOptions(patient=".+")).warnings


def test_a_tables_patient_comes_before_dicoms(tmp_path):
    for seed in range(2):
        outline(Scan(tmp_path / f"c{seed}", seed))
    rows = [f"c{n},c{n}/dicom,ana,c{n}/ana.dcm,{patient}" for n, patient in enumerate(["Q", ""])]
    (tmp_path / "masks.csv").write_text("\n".join(["case,image,rater,mask,patient", *rows]))
    assert [entry.patient for entry in open_data(tmp_path).entries] == ["Q", "P1"]


def test_visits_in_a_patients_folder_are_one_patient(tmp_path):
    for seed, name in enumerate(("smith/2024-01-05", "smith/baseline", "sub-01/a", "site/b")):
        save_case(tmp_path / name, seed=seed)
    patients = {entry.id: entry.patient for entry in open_data(tmp_path).entries}
    assert sorted(patients.values()) == ["site_b", "smith", "smith", "sub-01"]


def test_what_a_machine_made_counts_only_when_it_is_named(tmp_path):
    scan = outline(Scan(tmp_path / "case"))
    drawn = {"GTV": scan.box(*BOXES["ana"]), "Body": scan.box(*BOXES["bo"])}
    scan.rtstruct("ana.dcm", drawn, automatic=["Body"])
    scan.rtstruct("tool.dcm", drawn, automatic=drawn)
    same(masks_of(load_one(tmp_path)), DRAWN)
    assert "data.raters=ana,bo,tool" in open_data(tmp_path).warnings[0]
    for cohort in (
        open_data(tmp_path, DataOptions(raters="ana,bo,tool"), real_only=True),
        open_data(tmp_path, candidate="tool", real_only=True),
    ):
        assert cohort.entries[0].drawn == {"ana": ("GTV",), "bo": ("GTV",), "tool": ("GTV", "Body")}


def test_machines_alone_can_be_checked_but_are_no_study(tmp_path):
    outline(Scan(tmp_path / "data" / "case"), tags=lambda _: {"automatic": ["GTV"]})
    assert "1 model-made" in str(diffoseg.check(tmp_path / "data"))
    with pytest.raises(DiffosegError, match=r"data\.raters=ana,bo"):
        diffoseg.raters(tmp_path / "data", out=tmp_path / "out")


def test_a_written_consensus_among_the_masks_is_no_rater(tmp_path):
    case = load_one(save_case(tmp_path / "case"))
    write_mask(tmp_path / "case" / "cy", case.masks["bob"], case.geometry, model_made=True)
    assert open_data(tmp_path).raters == tuple(load_one(tmp_path).masks) == ("alice", "bob")
    assert list(load_one(tmp_path, raters="cy,bob").masks) == ["cy", "bob"]


def test_a_candidates_folder_inside_the_data_holds_no_rater(tmp_path):
    scan = outline(Scan(tmp_path / "case"))
    scan.rtstruct("../tool/case.dcm", {"GTV": scan.box(*BOXES["ana"])})
    assert open_data(tmp_path, candidate=str(tmp_path / "tool")).raters == ("ana", "bo")


def test_check_tells_of_a_copy(tmp_path):
    scan = outline(Scan(tmp_path / "case"))
    assert not diffoseg.check(tmp_path).survey.copies
    shutil.copy(scan.folder / "bo.dcm", scan.folder / "cy.dcm")
    assert "bo and cy are identical in 1 of 1 outlines" in str(diffoseg.check(tmp_path))


@pytest.mark.parametrize("with_scan", [True, False])
@pytest.mark.parametrize(
    ("wrong", "said"),
    [({"PatientID": "Q"}, "patient Q"), ({"frame": "1.9"}, "frame"), ({"series": "1.9"}, "phase")],
)
def test_a_tools_set_must_be_on_the_raters_scan(tmp_path, with_scan, wrong, said):
    scan = outline(Scan(tmp_path / "data" / "case"))
    path = scan.rtstruct("../../tool.dcm", {"GTV": scan.box(*BOXES["ana"])}, **wrong)
    if not with_scan:
        shutil.rmtree(scan.folder / "dicom")
    case = open_data(tmp_path / "data", need_images=False).entries[0].load()
    with pytest.raises(DiffosegError, match=said):
        read_parts({"tool": {"GTV": [Part(path, "GTV")]}}, case, DataOptions(), [])


def test_copies_of_a_scan_with_new_uids_are_one_case(tmp_path):
    for seed, (rater, sides) in enumerate(BOXES.items()):
        frame = f"1.2.{seed}"
        scan = Scan(
            tmp_path / rater / "c",
            seed,
            pixels=noise(SHAPE),
            PatientID="P0",
            FrameOfReferenceUID=frame,
        )
        scan.rtstruct(generate_uid(), {"GTV": scan.box(*sides)}, frame)
    assert "data.frame=ignore" in problems_of(tmp_path)[0]
    same(masks_of(load_one(tmp_path, frame="ignore")), DRAWN)


def test_a_structure_that_no_slice_shows_is_missing(tmp_path):
    scan = Scan(tmp_path / "case")
    for rater, sides in BOXES.items():
        scan.rtstruct(
            f"{rater}.dcm", {"GTV": scan.box(*sides), "Node": scan.box((8, 10), *sides[1:])}
        )
    same(masks_of(load_one(tmp_path)), DRAWN)


def test_a_machines_namesake_is_no_part_of_a_persons_structure(tmp_path):
    scan = outline(Scan(tmp_path / "case"))
    drawn = {"GTV": scan.box(*BOXES["ana"]), "Auto": scan.box(*BOXES["bo"])}
    content = pydicom.dcmread(path := scan.rtstruct("ana.dcm", drawn, automatic=["Auto"]))
    content.StructureSetROISequence[1].ROIName = "GTV"
    content.save_as(path)
    same(masks_of(load_one(tmp_path)), DRAWN)


def test_a_structure_with_open_outlines_is_never_scored_as_less(tmp_path):
    scan = outline(Scan(tmp_path / "case"))
    unclosed = scan.contour(4, [(5, 6), (5, 10), (8, 10), (8, 6)], "OPEN_PLANAR")
    scan.rtstruct("ana.dcm", {"GTV": [*scan.box(*BOXES["ana"]), unclosed]})
    assert "'GTV' are not closed" in problems_of(tmp_path)[0]


def test_observers_folders_name_them_though_only_one_holds_the_scan(tmp_path):
    for seed in range(2):
        scan = Scan(tmp_path / f"ana/P{seed}", seed)
        for place in (".", f"../../bo/P{seed}"):
            drawn = {"GTV": scan.box((1, 4), (3, 9), (4, 9 + len(place)))}
            scan.rtstruct(f"{place}/RS.1.2.826.0.{seed}.{len(place)}.dcm", drawn)
    assert open_data(tmp_path).raters == ("ana", "bo")
