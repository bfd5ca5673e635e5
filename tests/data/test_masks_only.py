import numpy as np
import pytest
import SimpleITK as sitk

import diffoseg
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.masks import read_mask
from diffoseg.utils.boxes import bounding_box
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import itk_image, noise, problems_of, save
from tests.data.structure_builders import SHAPE, Scan, box, masks_of

ORGANS = {
    "ana": {"Brain": box((1, 4), (2, 9), (2, 9)), "Lens": box((1, 3), (12, 15), (12, 15))},
    "bo": {"Brain": box((1, 4), (3, 9), (2, 8)), "Lens": box((1, 3), (12, 16), (13, 15))},
}
same = np.testing.assert_equal


def cases_in(path, **options):
    entries = open_data(path, DataOptions(**options), need_images=False).select(None)
    return {entry.id: entry.load() for entry in entries}


def segmentation(path, segments, crop=(slice(None),) * 3):
    labels = sum(number * mask for number, mask in enumerate(segments.values(), 1))
    image = itk_image(labels.astype(np.uint8))[crop]
    for index, name in enumerate(segments):
        for key, value in {"Name": name, "Layer": 0, "LabelValue": index + 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def test_a_folder_per_reading_also_of_one_case_alone(tmp_path):
    for case in ("c0", "c1"):
        for rater, own in ORGANS.items():
            for name, mask in own.items():
                save(tmp_path / case / rater / f"{name}.nrrd", mask.astype(np.uint8))
    for path, ids in ((tmp_path, ["c0", "c1"]), (tmp_path / "c1", ["c1"])):
        cases = cases_in(path)
        same({name: masks_of(case) for name, case in cases.items()}, dict.fromkeys(ids, ORGANS))
        assert not any(case.has_image for case in cases.values())
    assert "masks only" in str(diffoseg.check(tmp_path))
    assert ["has no image" in each for each in problems_of(tmp_path)] == [True] * 2


@pytest.mark.parametrize("names", [("ana", "bo"), ("ana", "rater2")])
@pytest.mark.parametrize("folder", ["c{}", "train/c{}", "p{}/visit1"])
@pytest.mark.parametrize(("suffix", "at"), [(".nii.gz", slice(None)), (".png", 2)])
def test_a_file_per_rater(tmp_path, names, folder, suffix, at):
    masks = {name: own["Brain"][at] for name, own in zip(names, ORGANS.values(), strict=True)}
    for number in range(2):
        for name, mask in masks.items():
            save(tmp_path / folder.format(number) / f"{name}{suffix}", mask * np.uint8(255))
    same([case.masks for case in cases_in(tmp_path).values()], [masks] * 2)
    assert "has no image" in problems_of(tmp_path)[0]


def test_an_image_with_an_odd_name_is_still_the_image(tmp_path):
    save(tmp_path / "c0" / "axial.nii.gz", noise(SHAPE))
    save(tmp_path / "c0" / "rater1.nii.gz", ORGANS["ana"]["Lens"].astype(np.uint8))
    assert cases_in(tmp_path)["c0"].has_image


def test_a_table_without_images(tmp_path):
    for rater, own in ORGANS.items():
        save(tmp_path / f"{rater}.nii.gz", own["Lens"].astype(np.uint8))
    (tmp_path / "masks.csv").write_text("case,rater,mask\nc,ana,ana.nii.gz\nc,bo,bo.nii.gz")
    same(cases_in(tmp_path)["c"].masks, {rater: own["Lens"] for rater, own in ORGANS.items()})
    with pytest.raises(DiffosegError, match="image"):
        open_data(tmp_path / "masks.csv")


def test_masks_on_different_grids_are_refused(tmp_path):
    mask = ORGANS["ana"]["Lens"].astype(np.uint8)
    save(tmp_path / "c0" / "ana.nrrd", itk_image(mask))
    save(tmp_path / "c0" / "bo.nrrd", itk_image(mask, origin=(40, 40, 40)))
    with pytest.raises(DiffosegError, match=r"bo\.nrrd"):
        cases_in(tmp_path)


def test_slicers_crops_share_a_grid(tmp_path):
    crops = {"ana": np.s_[2:15, 2:15, 1:4], "bo": np.s_[2:15, 3:16, 1:4]}
    for rater, own in ORGANS.items():
        segmentation(tmp_path / "c0" / f"{rater}.seg.nrrd", own, crops[rater])
    masks = cases_in(tmp_path)["c0"].masks
    around = bounding_box(masks["ana"] | masks["bo"])
    labels = {r: (own["Brain"] + 2 * own["Lens"])[1:4, 2:16, 2:15] for r, own in ORGANS.items()}
    same({rater: mask[around] for rater, mask in masks.items()}, labels)


def test_a_mask_past_the_grid_is_never_cut(tmp_path):
    mask = ORGANS["ana"]["Brain"].astype(np.uint8)
    save(tmp_path / "data" / "c0" / "ana.nrrd", itk_image(mask)[1:8, 1:8, :])
    with pytest.raises(DiffosegError, match="Add the image"):
        read_mask(save(tmp_path / "tool.nrrd", itk_image(mask)), cases_in(tmp_path / "data")["c0"])


@pytest.mark.filterwarnings("ignore:.*:UserWarning")
@pytest.mark.parametrize(("kind", "error"), [("seg", 1e-6), ("rtstruct", 0.15)])
@pytest.mark.parametrize("place", ["c{0}/{1}.dcm", "P{0}_{1}.dcm"])
def test_dicom_outlines_without_their_scan(tmp_path, kind, error, place):
    boxes = {"ana": ((2, 4), (2, 15), (3, 20)), "bo": ((1, 5), (1, 19), (2, 22))}
    for seed in range(2):
        scan = Scan(tmp_path / "scans", seed)
        (tmp_path / "data" / f"c{seed}").mkdir(parents=True)
        for rater, sides in boxes.items():
            name = f"../data/{place.format(seed, rater)}"
            if kind == "seg":
                scan.seg(name, [("GTV", box(*sides))])
            else:
                scan.rtstruct(name, {"GTV": scan.box(*sides)})
    cases = cases_in(tmp_path / "data").values()
    assert [case.patient for case in cases] == ["P0", "P1"]
    expected = {
        r: box(*sides).sum() * np.prod(scan.image.GetSpacing()) for r, sides in boxes.items()
    }
    for case in cases:
        voxel = np.prod(case.geometry.spacing)
        volumes = {rater: case.size_of(rater) * voxel for rater in case.raters}
        assert volumes == pytest.approx(expected, rel=error)


def test_slicers_segments_are_matched_by_name(tmp_path):
    for rater, own in ORGANS.items():
        listed = own if rater == "ana" else {"lens": own["Lens"], "BRAIN": own["Brain"]}
        segmentation(tmp_path / "a" / "c0" / f"{rater}.seg.nrrd", listed)
    labels = {rater: own["Brain"] + 2 * own["Lens"] for rater, own in ORGANS.items()}
    same(cases_in(tmp_path / "a")["c0"].masks, labels)
    # A model keeps these options, and reads other data with them.
    legend = open_data(tmp_path / "a", need_images=False).options.legend
    segmentation(tmp_path / "b" / "c0" / "ana.seg.nrrd", dict(reversed(ORGANS["ana"].items())))
    same(cases_in(tmp_path / "b", legend=legend)["c0"].masks["ana"], labels["ana"])


@pytest.mark.parametrize("listed", [{}, {"Lens": np.zeros(SHAPE, bool)}])
def test_a_segment_that_a_rater_did_not_paint_is_missing(tmp_path, listed):
    drawn = {"ana": ORGANS["ana"], "bo": {"Brain": ORGANS["bo"]["Brain"]}}
    for rater, own in drawn.items():
        segmentation(tmp_path / "c0" / f"{rater}.seg.nrrd", listed | own)
    same(masks_of(cases_in(tmp_path)["c0"]), drawn)


def test_the_real_organs_as_they_unpack(real_data):
    cohort = open_data(real_data / "head-neck-oars", need_images=False)
    assert (len(cohort.entries), len(cohort.structures)) == (24, 21)
    assert cohort.raters == ("oncologist", "radiographer")


@pytest.mark.filterwarnings("ignore:.*:UserWarning")
def test_a_candidates_distant_island_counts_where_there_is_no_scan(tmp_path):
    scan = Scan(tmp_path / "scans")
    for rater, end in (("ana", 9), ("bo", 10)):
        scan.rtstruct(f"../data/c0/{rater}.dcm", {"GTV": scan.box((1, 4), (2, end), (2, 9))})
    island = scan.box((1, 4), (2, 9), (402, 409))
    scan.rtstruct("../tool/c0.dcm", {"GTV": scan.box((1, 4), (2, 9), (2, 9)) + island})
    found = diffoseg.raters(tmp_path / "data", out=tmp_path / "out", candidate=tmp_path / "tool")
    largest = found["structures"]["GTV"]["candidate"]["metrics"]["hausdorff"]["mean"]
    assert largest == pytest.approx(400 * scan.image.GetSpacing()[0], abs=1.5)


def outlined(tmp_path, planes, **structures):
    """A rater with a square on each of the slices `planes`, and no scan."""
    scan = Scan(tmp_path / "scans")
    square = [(1.5, 1.5), (1.5, 11.5), (11.5, 11.5), (11.5, 1.5)]
    for rater, own in planes.items():
        drawn = {"GTV": own} | structures
        contours = {name: [scan.contour(at, square) for at in ats] for name, ats in drawn.items()}
        scan.rtstruct(f"../data/c0/{rater}.dcm", contours)
    return tmp_path / "data"


@pytest.mark.filterwarnings("ignore:.*:UserWarning")
@pytest.mark.parametrize(
    ("third", "others"),
    [
        ([1.02, 1.98, 3.02], {}),
        (np.arange(1, 3.1, 0.4), {}),
        ([1, 2, 3], {"Couch": np.arange(9) + 0.5}),
    ],
)
def test_other_planes_do_not_change_the_observers_slices(tmp_path, third, others):
    data = outlined(tmp_path, {"ana": [1, 2, 3], "bo": [2, 3, 4], "cy": third}, **others)
    case = cases_in(data, structures="GTV")["c0"]
    assert case.geometry.spacing[0] == pytest.approx(2.5, abs=0.03)
    assert case.masks["ana"].any((1, 2)).sum() == 3


@pytest.mark.filterwarnings("ignore:.*:UserWarning")
def test_uneven_planes_need_their_scan(tmp_path):
    data = outlined(tmp_path, dict.fromkeys(["ana", "bo"], (0, 2, 3, 4, 5, 7)))
    with pytest.raises(DiffosegError, match="unevenly spaced"):
        cases_in(data)


@pytest.mark.filterwarnings("ignore:.*:UserWarning")
def test_a_set_with_no_scan_joins_the_other_raters(tmp_path):
    for seed in range(2):
        scan = Scan(tmp_path / "scans", seed)
        contours = {"Brain": scan.box((1, 4), (2, 9), (2, 9))}
        scan.rtstruct(f"../data/c{seed}/ana.dcm", contours)
        scan.rtstruct(f"../data/c{seed}/cy.dcm", contours, ReferencedFrameOfReferenceSequence=[])
        mask = itk_image(ORGANS["bo"]["Brain"].astype(np.uint8))
        save(tmp_path / "data" / f"c{seed}" / "bo" / "Brain.nrrd", mask)
    drawn = {
        rater: {"Brain": ORGANS[like]["Brain"]}
        for rater, like in (("ana", "ana"), ("bo", "bo"), ("cy", "ana"))
    }
    same([masks_of(case) for case in cases_in(tmp_path / "data").values()], [drawn] * 2)
