"""Saved classes and structures are matched by name, whatever their order or number."""

import json
import shlex

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from tests.data.builders import itk_image, save
from tests.data.structure_builders import Scan, box

pytestmark = pytest.mark.usefixtures("no_report")

BOXES = {"liver": ((1, 5), (2, 9), (3, 20)), "tumour": ((2, 4), (11, 15), (6, 12))}
MASKS = {name: box(*sides) for name, sides in BOXES.items()}


def label_map(order):
    return sum(label * MASKS[name] for label, name in enumerate(order, 1)).astype(np.uint8)


def save_slicers(path, order, names=None):
    image = itk_image(label_map(order))
    for index, name in enumerate(names or order):
        for key, value in {"Name": name, "Layer": 0, "LabelValue": index + 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    save(path, image)


def scan_with(tmp_path, kind):
    scan = Scan(tmp_path / "data/p0")
    for rater in ("ana", "bo"):
        if kind == "slicer":
            save_slicers(scan.folder / f"{rater}.seg.nrrd", ("liver", "tumour"))
        elif kind == "numbers":
            save(scan.folder / f"{rater}.nii.gz", label_map(("liver", "tumour")))
        else:
            scan.rtstruct(f"{rater}.dcm", {name: scan.box(*BOXES[name]) for name in BOXES})
    (tmp_path / "tool").mkdir()
    return scan


def dice(tmp_path, **options):
    scores = diffoseg.score(tmp_path / "tool", tmp_path / "data", out=tmp_path / "out", **options)
    return scores["metrics"]["dice"]["mean"]


def pasted(run, tmp_path, setting):
    """The Dice that the command gives once the fix in its refusal is added to it."""
    command = ["score", tmp_path / "tool", tmp_path / "data", "--out", tmp_path / "out"]
    refused = run(*command)
    assert refused.exit_code == 2
    start = refused.stderr.index(f"--set '{setting}")
    fix = refused.stderr[start : refused.stderr.index("'", start + len("--set '")) + 1]
    assert run(*command, *shlex.split(fix)).exit_code == 0
    return json.loads((tmp_path / "out/scores.json").read_bytes())["metrics"]["dice"]["mean"]


@pytest.mark.parametrize("raters", ["slicer", "rtstruct"])
@pytest.mark.parametrize("tool", ["slicer", "seg", "rtstruct", "files"])
def test_the_order_of_a_tools_structures_does_not_matter(tmp_path, raters, tool):
    scan, order = scan_with(tmp_path, raters), ("tumour", "liver")
    if tool == "slicer":
        save_slicers(tmp_path / "tool/p0.seg.nrrd", order, ("Tumour", "LIVER"))
    elif tool == "seg":
        scan.seg("../../tool/p0.dcm", [(name, MASKS[name]) for name in order])
    elif tool == "rtstruct":
        scan.rtstruct("../../tool/p0.dcm", {name: scan.box(*BOXES[name]) for name in order})
    else:
        for name in order:
            save(tmp_path / f"tool/p0/{name}.nii.gz", MASKS[name].astype(np.uint8))
    assert dice(tmp_path) == 1


def test_a_lone_segment_is_its_own_class_and_not_the_first(tmp_path):
    scan_with(tmp_path, "slicer")
    save_slicers(tmp_path / "tool/p0.seg.nrrd", ("tumour",))
    scores = diffoseg.score(tmp_path / "tool", tmp_path / "data", out=tmp_path / "out")
    assert [own["metrics"]["dice"]["mean"] for own in scores["classes"].values()] == [0, 1]


def test_names_are_never_matched_to_bare_numbers_without_a_legend(tmp_path, run):
    scan_with(tmp_path, "numbers")
    save_slicers(tmp_path / "tool/p0.seg.nrrd", ("liver", "tumour"))
    assert pasted(run, tmp_path, "data.legend") == 1
    save_slicers(tmp_path / "tool/p0.seg.nrrd", ("tumour", "liver"))
    assert dice(tmp_path, force=True, overrides={"data.legend": {"liver": 1, "tumour": 2}}) == 1


@pytest.mark.parametrize(
    ("raters", "setting"),
    [("rtstruct", "data.rename"), ("rtstruct", "data.structures"), ("slicer", "data.legend")],
)
def test_a_misnamed_structure_is_refused_and_not_scored_as_a_miss(tmp_path, run, raters, setting):
    scan = scan_with(tmp_path, raters)
    scan.seg("../../tool/p0.dcm", [("lesion", MASKS["tumour"]), ("liver", MASKS["liver"])])
    assert pasted(run, tmp_path, setting) == 1


def test_overlapping_segments_do_not_erase_each_other_in_silence(tmp_path):
    scan = scan_with(tmp_path, "slicer")
    whole = MASKS["liver"] | MASKS["tumour"]
    scan.seg("../../tool/p0.dcm", [("tumour", MASKS["tumour"]), ("liver", whole)])
    with pytest.raises(DiffosegError, match=r"data\.overlap=first"):
        dice(tmp_path)
    assert dice(tmp_path, overrides={"data.overlap": "first"}) == 1


@pytest.mark.parametrize("overrides", [{}, {"data.legend": {"liver": 1, "tumour": 2}}])
def test_a_models_numbers_follow_the_names_that_it_was_trained_with(tmp_path, overrides):
    scan_with(tmp_path, "slicer")
    save(tmp_path / "tool/p0/sample_00.nii.gz", label_map(("tumour", "liver")))
    settings = {"diffoseg": "0.1.0", "model": "gone", "legend": {"tumour": 1, "liver": 2}}
    (tmp_path / "tool/p0/summary.json").write_text(json.dumps({"settings": settings}))
    assert dice(tmp_path, overrides=overrides) == 1


def test_runs_compare_in_any_order_of_structures_but_not_on_moved_masks(tmp_path):
    scan = scan_with(tmp_path, "rtstruct")
    scan.seg("../../tool/p0.dcm", list(MASKS.items()))

    def scored(name, **overrides):
        diffoseg.score(tmp_path / "tool", scan.folder, out=tmp_path / name, overrides=overrides)
        return tmp_path / name

    first = scored("a")
    assert diffoseg.compare(first, scored("b", **{"data.structures": "tumour,liver"}))["cases"] == 1
    moved = BOXES | {"tumour": ((2, 4), (12, 16), (6, 12))}
    scan.rtstruct("bo.dcm", {name: scan.box(*sides) for name, sides in moved.items()})
    with pytest.raises(DiffosegError, match="raters' masks"):
        diffoseg.compare(first, scored("c"))


def test_names_that_look_alike_in_one_set_are_not_joined(tmp_path):
    scan = Scan(tmp_path / "data/p0")
    for rater in ("ana", "bo"):
        scan.rtstruct(f"{rater}.dcm", {"Liver_GTV": scan.box(*BOXES["tumour"])})
    drawn = {"Liver-GTV": scan.box(*BOXES["liver"]), "Liver_GTV": scan.box(*BOXES["tumour"])}
    scan.rtstruct("../../tool/p0.dcm", drawn)
    assert dice(tmp_path) == 1


def test_predictions_inside_the_data_are_no_raters(tmp_path):
    scan = scan_with(tmp_path, "rtstruct")
    scan.rtstruct("../tool/p0.dcm", {name: scan.box(*BOXES["liver"]) for name in BOXES})
    scores = diffoseg.score(tmp_path / "data/tool", tmp_path / "data", out=tmp_path / "out")
    assert (scores["raters"], scores["metrics"]["dice"]["mean"]) == (["ana", "bo"], 0.5)


def test_a_models_masks_are_averaged_over_its_own_classes(tmp_path):
    scan_with(tmp_path, "numbers")
    save(
        tmp_path / "tool/p0/sample_00.nii.gz", label_map(("liver",)) + np.uint8(3) * MASKS["tumour"]
    )
    summary = {"settings": {"diffoseg": "0.1.0", "model": "gone"}, "classes": dict.fromkeys("123")}
    (tmp_path / "tool/p0/summary.json").write_text(json.dumps(summary))
    assert dice(tmp_path) == pytest.approx(1 / 3)
