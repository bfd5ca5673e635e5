import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

import diffoseg
from diffoseg.data import MultiRaterDataset
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.reading.masks import read_mask
from diffoseg.data.structure_names import likely_observers, structure_identity
from diffoseg.io.contours import inside_polygons
from diffoseg.utils.errors import DiffosegError
from tests.data.builders import load_one, noise, problems_of, save
from tests.data.structure_builders import OBLIQUE, SHAPE, Scan, box, masks_of, save_structures

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

PTV, GTV, ISLAND = (
    ((1, 5), (2, 14), (3, 16)),
    ((2, 4), (5, 9), (6, 11)),
    ((1, 2), (16, 19), (18, 22)),
)
same = np.testing.assert_equal


@given(st.integers(0, 2**32 - 1))
def test_a_pixel_is_inside_an_odd_number_of_polygons(seed):
    random = np.random.default_rng(seed)
    polygons = [random.uniform(-3, 18, (random.integers(3, 9), 2)) for _ in range(3)]
    centres = np.argwhere(np.ones((13, 15)))
    expected = sum(Polygon(each).contains_points(centres).astype(int) for each in polygons) % 2
    same(inside_polygons(polygons, np.array([13, 15])), expected.reshape(13, 15))


@pytest.mark.parametrize("direction", [None, OBLIQUE, np.diag([-1.0, 1, -1])])
def test_holes_islands_and_overlaps_in_every_kind_of_file(tmp_path, direction):
    scan = Scan(tmp_path / "case", direction=direction)
    ring = box(*PTV) ^ box(*GTV) | box(*ISLAND)
    contours = scan.box(*PTV) + scan.box(*GTV) + scan.box(*ISLAND)
    scan.rtstruct("ana.dcm", {"Ring": contours, "PTV": scan.box(*PTV)})
    scan.seg("bo.dcm", [("Ring", ring & ~box(*ISLAND)), ("PTV", box(*PTV)), ("Ring", box(*ISLAND))])
    for name, mask in (("Ring", ring), ("PTV", box(*PTV))):
        image = sitk.GetImageFromArray(mask.astype(np.uint8))
        image.CopyInformation(scan.image)
        save(scan.folder / "cy" / f"{name}.nrrd", image)
    found = masks_of(load_one(tmp_path))
    assert found["cy"]["Ring"].sum() == ring.sum()
    same(found, dict.fromkeys(["ana", "bo", "cy"], found["cy"]))


def test_label_maps_and_fractions(tmp_path):
    scan = Scan(tmp_path / "case")
    scan.seg("ana.dcm", [("A", box(*GTV)), ("B", box(*ISLAND))], "LABELMAP")
    scan.seg("bo.dcm", [("A", 0.3 * box(*PTV) + 0.4 * box(*GTV))], "FRACTIONAL")
    case = load_one(tmp_path)
    same(masks_of(case), {"ana": {"A": box(*GTV), "B": box(*ISLAND)}, "bo": {"A": box(*GTV)}})
    assert "fractions" in str(case.warnings[0])
    same(masks_of(load_one(tmp_path, threshold=0.25))["bo"]["A"], box(*PTV))


def test_points_open_contours_and_unfilled_structures_are_listed_and_missing(tmp_path):
    scan = Scan(tmp_path / "case")
    point, wire = (
        scan.contour(2, [(3, 3)], "POINT"),
        scan.contour(2, [(1, 1), (5, 5)], "OPEN_PLANAR"),
    )
    scan.rtstruct("ana.dcm", {"GTV": scan.box(*GTV), "Iso": [point], "Wire": [wire], "PTV": []})
    scan.rtstruct("bo.dcm", {"GTV": scan.box(*GTV), "PTV": scan.box(*PTV)})
    text = str(diffoseg.check(tmp_path))
    for said in ("Iso in", "points", "open contours", "PTV: 1 outline; missing from ana in 1 case"):
        assert said in text
    case = load_one(tmp_path)
    assert list(case.regions("PTV")) == ["bo"] == list(case.masks)


def test_one_structure_in_another_frame_is_refused_only_if_it_is_read(tmp_path):
    scan = Scan(tmp_path / "case")
    square = [scan.contour(2, [(1, 1), (1, 8), (8, 8)])]
    path = scan.rtstruct("ana.dcm", {"Cord": square, "PET": square})
    content = pydicom.dcmread(path)
    content.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "1.2.7"
    content.save_as(path)
    (problem,) = problems_of(tmp_path)
    assert "another frame" in problem and "'PET'" in problem and "'Cord'" not in problem
    assert not problems_of(tmp_path, structures="Cord")


@pytest.mark.parametrize(
    ("at", "frame", "said"),
    [(2.5, "1.2.3.99", "no slice"), (9, "1.2.3.99", "no slice"), (2, "1.2.7", "another frame")],
)
def test_a_misplaced_contour_is_an_error_that_names_its_structure(tmp_path, at, frame, said):
    scan = Scan(tmp_path / "case")
    scan.rtstruct("ana.dcm", {"Cord": [scan.contour(at, [(1, 1), (1, 8), (8, 8)])]}, frame)
    (problem,) = problems_of(tmp_path)
    assert "ana.dcm" in problem and "'Cord'" in problem and said in problem


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_a_file_that_was_cut_short_is_never_read_as_less(tmp_path, kind):
    scan = Scan(tmp_path / "case")
    scan.rtstruct("bo.dcm", {"GTV": scan.box(*GTV)})
    if kind == "seg":
        path = scan.seg("ana.dcm", [("GTV", box(*PTV))])
    else:
        path = scan.rtstruct("ana.dcm", {"GTV": scan.box(*PTV)})
    whole = path.read_bytes()
    for length in range(400, len(whole) - 2, len(whole) // 12):
        path.write_bytes(whole[:length])
        assert "ana.dcm" in problems_of(tmp_path)[0]


def test_contours_on_uneven_slices_fill_the_slices_that_show_them(tmp_path):
    scan = Scan(tmp_path / "case", pixels=np.arange(6)[:, None, None] + np.zeros(SHAPE, np.int16))
    for header, file, z in zip(scan.headers, scan.files, (0, 1, 2, 3.5, 6.5, 9.5), strict=True):
        header.ImagePositionPatient[2] = 5 + z
        header.save_as(file)
    scan.rtstruct("ana.dcm", {"GTV": [scan.contour(6.5 / 2.5, [(1, 1), (1, 8), (8, 8)])]})
    case = load_one(tmp_path)
    same(case.masks["ana"].any((1, 2)), case.image[0, :, 0, 0] == 4)


def test_spellings_are_joined_and_shown_and_a_table_maps_the_rest(tmp_path):
    scan = Scan(tmp_path / "data" / "case")
    for rater, name in {
        "a": "Lung_L",
        "b": "lung-l",
        "c": "LungL",
        "d": "Lung_L",
        "e": "Poumon G",
    }.items():
        scan.rtstruct(f"{rater}.dcm", {name: scan.box(*GTV)})
    cohort = open_data(tmp_path / "data")
    assert cohort.structures == ("Lung_L", "Poumon G")
    assert "'lung-l'" in cohort.warnings[0]
    (tmp_path / "names.csv").write_text("From;To\npoumon g;Left lung\nLung_L;Left lung\n")
    case = load_one(tmp_path / "data", rename=tmp_path / "names.csv")
    assert len(case.regions("Left lung")) == 5
    assert structure_identity("PTV_5.4") != structure_identity("PTV54")
    with pytest.raises(DiffosegError, match="Did you mean 'Lung_L'"):
        load_one(tmp_path / "data", structures="Lung_R")


@pytest.mark.parametrize(
    ("names", "observers"),
    [
        ("GTV_ana GTV_bo BODY", "ana bo"),
        ("Lung_L_ana Lung_L_bo Heart_ana Heart_bo Heart_cy", "ana bo cy"),
        ("Heart_obs1 Heart_obs2", "obs1 obs2"),
        (
            "GTV-1 GTV-2 GTV-1vis(AB) GTV-1vis(LI) GTV-1auto(AB) GTV-2vis[CD] GTV-2vis[AB]",
            "AB CD LI",
        ),
        ("GTV-1vis-1 GTV-1vis-2 GTV-1auto-1 GTV-1auto-3 Lung-Left Lung-Right", "1 2 3"),
        ("ana_GTV bo_GTV Bowel_Sigmoid Bowel_Ileum", "ana bo"),
        ("GTV_Mass GTV_Edema Lung_L Lung_R PTV_54 PTV_60", ""),
    ],
)
def test_the_observers_to_suggest_are_told_from_sides_and_doses(names, observers):
    assert likely_observers([names.split()]) == observers.split()


@pytest.mark.parametrize(
    ("pattern", "observers"),
    [("GTV-1_{}", "ana,bo"), ("{} GTV-1", "ana,bo"), ("GTV-1 ({})", "AB,CD"), ("GTV-1-{}", "1,2")],
)
def test_a_set_is_one_observers_until_the_suggested_setting_is_pasted(tmp_path, pattern, observers):
    scan, (one, other) = Scan(tmp_path / "data" / "case"), observers.split(",")
    drawn = {pattern.format(one): scan.box(*GTV), pattern.format(other): scan.box(*PTV)}
    scan.rtstruct("dicom/RS.1.2.3.4.5.6.dcm", drawn | {"GTV-1": scan.box(*ISLAND)})
    assert list(load_one(tmp_path / "data").structures["Plan 1"]) == [*drawn, "GTV-1"]
    with pytest.raises(DiffosegError, match=f"--set data.observers={observers}"):
        diffoseg.raters(tmp_path / "data", out=tmp_path / "out")
    with pytest.raises(DiffosegError, match="no outline by zed"):
        load_one(tmp_path / "data", observers=f"{one},zed")
    found = masks_of(load_one(tmp_path / "data", observers=observers))
    same(found, {one: {"GTV-1": box(*GTV)}, other: {"GTV-1": box(*PTV)}})


def test_two_structures_of_one_set_stay_apart_however_alike_their_names(tmp_path):
    scan = Scan(tmp_path / "case")
    scan.rtstruct("ana.dcm", {"Lung-GTV": scan.box(*PTV), "Lung_GTV": scan.box(*GTV)})
    scan.rtstruct("bo.dcm", {"Lung_GTV": scan.box(*ISLAND)})
    tumours = {"ana": {"Lung_GTV": box(*GTV)}, "bo": {"Lung_GTV": box(*ISLAND)}}
    same(masks_of(load_one(tmp_path, structures="Lung_GTV")), tumours)
    tumours["ana"]["Lung-GTV"] = box(*PTV)
    same(masks_of(load_one(tmp_path)), tumours)
    joined = load_one(tmp_path, rename={"Lung-GTV": "Lung", "Lung_GTV": "Lung"})
    same(masks_of(joined)["ana"], {"Lung": box(*PTV)})


def test_an_export_with_a_folder_per_object(tmp_path):
    for seed in range(2):
        scan = Scan(tmp_path / f"p{seed}", seed, name="CT 2mm")
        for rater in ("ana", "bo"):
            scan.rtstruct(f"{rater}/RS.1.2.3.4.{seed}.dcm", {"GTV": scan.box(*GTV)})
    cohort = open_data(tmp_path)
    assert ([entry.id for entry in cohort.entries], cohort.raters) == (["p0", "p1"], ("ana", "bo"))
    assert [entry.load().image.shape for entry in open_inputs(tmp_path)] == [(1, *SHAPE)] * 2


def test_an_archives_own_set_does_not_become_a_rater(tmp_path):
    scan = Scan(tmp_path / "case")
    scan.rtstruct("dicom/RS.dcm", {"GTV": scan.box(*GTV)})
    save(scan.folder / "ana.nii.gz", box(*PTV).astype(np.uint8))
    assert open_data(tmp_path).raters == ("ana",)
    assert "RS.dcm" in str(diffoseg.check(tmp_path))
    assert load_one(tmp_path, structures="GTV").raters == ["ana", "RS"]


@pytest.mark.parametrize(("shift", "grow", "raters"), [(1, 0, 4), (0, 1, 0), (8, 0, 0)])
def test_crossed_names_are_raters_only_if_all_outline_one_thing(tmp_path, shift, grow, raters):
    save(tmp_path / "case" / "image.nii.gz", noise((1, 32, 32)))
    for row, rater in enumerate(("ana", "bo")):
        for second, word in enumerate(("brush", "lasso")):
            mask, start = np.zeros((1, 32, 32), np.uint8), second * shift
            mask[0, row : row + 12, start : start + 12 + second * grow] = 1
            save(tmp_path / "case" / f"{rater}_{word}.nii.gz", mask)
    if raters:
        assert len(load_one(tmp_path).masks) == raters
    else:
        assert "data.structures=brush,lasso" in problems_of(tmp_path)[0]


def test_flat_files_and_tables_name_structures_too(tmp_path):
    drawn = {r: {"cup": box(*GTV), "disc": box(*PTV)} for r in ("ana", "bo")}
    save(tmp_path / "case" / "image.nii.gz", noise(SHAPE))
    rows = ["case,image,rater,structure,mask"]
    for rater, own in drawn.items():
        for name, mask in own.items():
            save(tmp_path / "case" / f"{rater}_{name}.nii.gz", mask.astype(np.uint8))
            rows.append(f"a,case/image.nii.gz,{rater},{name},case/{rater}_{name}.nii.gz")
    assert "data.structures=cup,disc" in problems_of(tmp_path)[0]
    assert len(load_one(tmp_path, observers="none").masks) == 4
    same(masks_of(load_one(tmp_path, structures="cup,disc")), drawn)
    same(masks_of(load_one(tmp_path, observers="ana,bo")), drawn)
    (tmp_path / "masks.csv").write_text("\n".join(rows))
    same(masks_of(load_one(tmp_path)), drawn)


@pytest.mark.parametrize("chosen", ["", "a/b"])
def test_names_and_gaps_survive_prepare(tmp_path, chosen):
    scan = Scan(tmp_path / "data" / "case")
    scan.rtstruct(
        "ana.dcm", {"a/b": scan.box(*GTV), "CT": scan.box(*PTV), "Größe": scan.box(*ISLAND)}
    )
    scan.rtstruct("rater.dcm", {"a/b": scan.box(*PTV)})
    options = {"structures": chosen} if chosen else {}
    out = diffoseg.prepare(
        tmp_path / "data",
        out=tmp_path / "out",
        overrides={f"data.{k}": v for k, v in options.items()},
    )
    assert (out / "case" / ("ana.nii.gz" if chosen else "ana/Größe.nii.gz")).is_file()
    same(masks_of(load_one(out)), masks_of(load_one(tmp_path / "data", **options)))


def test_a_datasets_classes_are_the_combinations_that_occur(tmp_path, caplog):
    raters = {"ana": {"GTV": box(*GTV), "PTV": box(*PTV)}, "bo": {"PTV": box(*PTV)}}
    dataset = MultiRaterDataset(save_structures(tmp_path / "case", raters).parent)
    assert (dataset.structures, dataset.labels) == (("GTV", "PTV"), (0, 2, 3))
    ana, bo = dataset[0]["raters"].numpy()
    same(ana, box(*PTV).astype(int) + box(*GTV))
    assert (bo == -1).all() and "bo in case (GTV)" in caplog.text


def as_case(tmp_path, objects, images, outlines):
    for file in objects.glob(images):
        (tmp_path / "case" / "dicom").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "case" / "dicom")
    for index, file in enumerate(sorted(objects.glob(outlines))):
        shutil.copy(file, tmp_path / "case" / f"r{index}.dcm")
    return load_one(tmp_path, fill_gaps=True)


@pytest.mark.parametrize(
    ("images", "outlines", "reference", "least"),
    [
        *(
            (
                f"ibsi*/*/*/{kind}/image/*",
                f"ibsi*/*/*/{kind}/mask/*",
                f"ibsi*/*/*/{kind}_mask*",
                least,
            )
            for kind, least in (("CT", 1), ("MR_T1", 1), ("PET", 0.99))
        ),
        ("dcmqi*/ct-3slice/*", "*/liver*.dcm", "dcmqi*/liver_seg.nrrd", 1),
        ("dcmqi*/ct-3slice/*", "*/partial_overlaps.dcm", "*/partial_overlaps-*.nrrd", 1),
        ("dcmqi*/23x*/image/*", "dcmqi*/23x*/seg/*", "dcmqi*/23x*/nrrd/*", 1),
        ("dcmqi*/24x*/multiframe/*", "dcmqi*/24x*/seg/*", "dcmqi*/24x*/nrrd/*", 1),
        ("dcmqi*/24x*/image/*", "*/sparse-labelmap*.dcm", "*/sparse_labelmap_noppv*", 1),
    ],
)
def test_real_files_match_their_references(tmp_path, real_data, images, outlines, reference, least):
    case = as_case(tmp_path, real_data / "dicom-objects", images, outlines)
    maps = [read_mask(file, case) for file in (real_data / "dicom-objects").glob(reference)]
    expected = [each == label for each in maps for label in np.unique(each)[1:]]
    for own in masks_of(case).values():
        assert len(own) == len(expected)
        for mask in own.values():
            assert max(2 * (mask & e).sum() / (mask.sum() + e.sum()) for e in expected) >= least


@pytest.mark.parametrize(
    ("images", "outlines", "count"),
    [
        ("tcia*/*/*/image/*", "tcia*/*/*/mask/*", 2),
        ("dicomrttool*/CT*", "dicomrttool*/RS*", 2),
        ("rtkit*/*/CT*", "rtkit*/*/RS*", 7),
        ("highdicom*/ct_image.dcm", "highdicom*/*single_frame.dcm", 1),
        ("highdicom*/CT2/*", "highdicom*/*overlap.dcm", 2),
        ("highdicom*/CT2/*", "highdicom*/*true_fractional.dcm", 1),
    ],
)
def test_the_other_real_files_read(tmp_path, real_data, images, outlines, count):
    case = as_case(tmp_path, real_data / "dicom-objects", images, outlines)
    assert [region.size > 0 for region in case.structures["r0"].values()] == [True] * count
    content = pydicom.dcmread(tmp_path / "case" / "r0.dcm")
    if content.Modality == "SEG" and case.image.ndim == 3:
        same(case.masks["r0"], content.pixel_array)


def test_slicers_real_layers(tmp_path, real_data):
    folder = real_data / "dicom-objects" / "slicerio-seg-nrrd"
    shutil.copy(folder / "CTChest4.nrrd", tmp_path / "image.nrrd")
    path = shutil.copy(folder / "SegmentationOverlapping.seg.nrrd", tmp_path / "ana.seg.nrrd")
    regions = load_one(tmp_path).structures["ana"]
    assert len(regions) == 8
    stored = sitk.GetArrayFromImage(sitk.ReadImage(path))
    assert sum(region.size for region in regions.values()) == np.count_nonzero(stored)
