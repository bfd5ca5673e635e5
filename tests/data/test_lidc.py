import numpy as np
import pytest
from PIL import Image

from diffoseg import DiffosegError
from diffoseg.data.layouts.lidc_dicom.readings import MAX_XML_BYTES, is_lidc_xml, read_reading
from diffoseg.data.opening import open_data, open_inputs
from tests.data.builders import (
    load_one,
    noise,
    problems_of,
    reading_xml,
    roi,
    save,
    save_lidc_scan,
    square,
)

REAL_NODULES = {
    "LIDC-IDRI-0002_nodule-0": [0, 0, 10351, 12595],
    "LIDC-IDRI-0003_nodule-0": [0, 0, 0, 2542],
    "LIDC-IDRI-0003_nodule-1": [2821, 2513, 3111, 5834],
    "LIDC-IDRI-0003_nodule-2": [211, 155, 275, 284],
    "LIDC-IDRI-0003_nodule-3": [658, 571, 728, 764],
}


def sizes(case):
    return [int(mask.sum()) for mask in case.masks.values()]


@pytest.fixture
def nodule(tmp_path):
    folder = tmp_path / "LIDC-IDRI-0007/nodule-0"
    for number in (10, 2):
        save(folder / f"images/slice-{number}.png", noise((8, 8), number))
        for reader, rows in enumerate((3, 1, 2, 0)):
            mask = np.zeros((8, 8), np.uint8)
            mask[:rows] = 255
            save(folder / f"mask-{reader}/slice-{number}.png", mask)
    return folder


def test_png_slices_have_the_same_ids_and_ranks_from_any_level(nodule):
    for path in (nodule, *nodule.parents[:2]):
        cohort = open_data(path)
        case = cohort.entries[0].load()
        assert [entry.id for entry in cohort.entries] == [
            f"LIDC-IDRI-0007_nodule-0_slice-{n}" for n in (2, 10)
        ]
        assert (case.patient, case.centred_crop, sizes(case)) == (
            "LIDC-IDRI-0007",
            True,
            [0, 8, 16, 24],
        )
    for path in (nodule, nodule / "images", nodule / "images/slice-2.png"):
        assert open_inputs(path)[0].id == case.id


def test_a_lost_png_is_reported_and_not_read_as_an_empty_mask(nodule):
    (nodule / "mask-1/slice-2.png").unlink()
    (nodule / "images/slice-10.png").unlink()
    first, second = problems_of(nodule)
    assert "mask-1/slice-2.png: no such file" in first
    assert "images/slice-10.png: no such file" in second


def test_an_outline_lies_outside_its_nodule_and_the_block_stays_in_place(tmp_path):
    save_lidc_scan(tmp_path)
    case = load_one(tmp_path)
    assert (case.id, case.image.shape, sizes(case)) == (
        "LIDC-IDRI-0001_nodule-0",
        (1, 5, 128, 128),
        [16, 0, 36],
    )
    inside = case.masks["session0"] > 0
    np.testing.assert_array_equal(
        case.image[0][inside], noise((8, 40, 40), 1)[3, 10:14, 20:24].ravel()
    )
    corner = case.geometry.affine @ [*np.argwhere(inside)[0], 1]
    np.testing.assert_allclose(corner[:3], [-11 + 20 * 0.7, 23 + 10 * 0.8, 12.5], atol=1e-3)
    assert sizes(load_one(tmp_path, rank=True)) == [0, 16, 36]


def test_holes_sparse_outlines_small_marks_and_slices_found_by_uid(tmp_path):
    with_hole = roi(square(13, 13, 1), 10, inclusion="FALSE") + roi(square(10, 10, 8), 10)
    corners_only = roi([(9, 9), (9, 18), (18, 18), (18, 9)], -999, uid="1.2.3.1.3") + roi(
        [(12, 12)], 12.5
    )
    save_lidc_scan(tmp_path, sessions=[[with_hole], [corners_only, roi([(30, 30)], 20)]])
    assert sizes(load_one(tmp_path)) == [64 - 9, 64]


def test_neighbours_are_parted_and_inseparable_marks_are_reported(tmp_path, caplog):
    left, right = roi(square(10, 10, 4), 10), roi(square(10, 17, 4), 10)
    save_lidc_scan(tmp_path / "near", sessions=[[left, right]] * 4)
    save_lidc_scan(tmp_path / "same", sessions=[[left, left]] * 4)
    assert [sizes(entry.load()) for entry in open_data(tmp_path / "near").entries] == [[16] * 4] * 2
    assert sizes(load_one(tmp_path / "same")) == [16] * 4
    assert "could not be separated" in caplog.text


def test_readings_elsewhere_are_matched_and_xray_readings_skipped(tmp_path):
    folder = save_lidc_scan(tmp_path / "scans")[0].parent
    (tmp_path / "xml").mkdir()
    (folder / "001.xml").rename(tmp_path / "xml/001.xml")
    (folder / "068.xml").write_text(reading_xml("1.2.3.1", [], root="IdriReadMessage"))
    assert sizes(load_one(tmp_path)) == [16, 0, 36]


def test_a_series_folder_is_predicted_whole_despite_its_xml(tmp_path):
    folder = save_lidc_scan(tmp_path)[0].parent
    for entry in (*open_inputs(folder), *open_inputs(tmp_path, whole_scans=True)):
        assert (entry.load().image.shape, entry.load().centred_crop) == ((1, 8, 40, 40), False)
    assert open_inputs(tmp_path)[0].load().centred_crop


def test_entities_and_oversized_xml_are_refused(tmp_path):
    path = tmp_path / "a.xml"
    text = reading_xml("&a;", []).replace("?>", '?><!DOCTYPE x [<!ENTITY a "1.2.3">]>')
    path.write_text(text)
    with pytest.raises(DiffosegError, match="entities"):
        open_data(tmp_path)
    with path.open("ab") as file:
        file.truncate(MAX_XML_BYTES + 1)
    with pytest.raises(DiffosegError, match="too large"):
        open_data(tmp_path)


def test_real_scans_give_the_nodules_of_the_png_set(real_data):
    entries = open_data(real_data / "lidc-dicom").select("all")
    assert [entry.id for entry in entries] == list(REAL_NODULES)
    for entry in entries:
        case = entry.load()
        assert sizes(case) == pytest.approx(REAL_NODULES[entry.id], abs=3)
        folder = real_data.joinpath("LIDC-IDRI-slices", *entry.id.split("_"))
        # The PNG set puts the readers who outlined the nodule first.
        masks = sorted(case.masks.values(), key=lambda mask: not mask.any())
        filled = np.flatnonzero(sum(masks).any(axis=(1, 2)))
        pngs = [
            np.stack([Image.open(folder / f"{name}/slice-{n}.png") for n in range(len(filled))])
            for name in ("images", "mask-0", "mask-1", "mask-2", "mask-3")
        ]
        shift = np.argwhere(pngs[1]).min(axis=0) - np.argwhere(masks[0][filled]).min(axis=0)
        assert np.abs(shift).max() <= 2
        planes, *masks = (np.roll(a[filled], shift, (0, 1, 2)) for a in (case.image[0], *masks))
        for mask, png in zip(masks, pngs[1:], strict=True):
            assert np.count_nonzero(mask != (png > 0)) <= 3
        for plane, png in zip(planes[:, 2:-2, 2:-2], pngs[0][:, 2:-2, 2:-2], strict=True):
            assert np.corrcoef(plane.ravel(), png.ravel())[0, 1] > 0.999


def test_real_odd_readings_parse(real_data):
    files = sorted((real_data / "lidc-xml").glob("*/*.xml"))
    assert [file.name for file in files if not is_lidc_xml(file)] == ["068.xml"]
    for reading in map(read_reading, filter(is_lidc_xml, files)):
        assert reading.sessions == 4
        assert reading.annotations


def test_real_png_set_follows_its_splits_file(real_data):
    cohort = open_data(real_data / "LIDC-IDRI-slices")
    assert [len(cohort.select(split)) for split in ("train", "val", "test")] == [9611, 1006, 1485]


def test_a_lesion_that_one_reader_draws_in_two_parts_is_one_case(tmp_path):
    parts = [roi(square(10, 10, 4), 10), roi(square(17, 17, 4), 10)]
    save_lidc_scan(tmp_path, sessions=[[roi(square(8, 8, 16), 10)], parts])
    assert sorted(sizes(load_one(tmp_path))) == [32, 256]


def test_a_scan_with_an_uneven_step_is_read_and_named(tmp_path, caplog):
    save_lidc_scan(tmp_path)[6].unlink()
    assert sorted(sizes(load_one(tmp_path))) == [0, 16, 36]
    assert "slices are missing" in caplog.text
