"""One study gives the same numbers however it is laid out, named, ordered and encoded."""

import json
from random import Random

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

import diffoseg
from tests.data.builders import save
from tests.data.structure_builders import SHAPE, Scan, box

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning")

RATERS, STRUCTURES, PATIENTS = ("ana", "bo", "cy"), ("GTV", "Lung_L"), 2
SPELLINGS = {"GTV": ["GTV", "gtv"], "Lung_L": ["Lung_L", "lung-l", "LungL"]}


def folders(scan, drawn, random):
    for rater, own in drawn:
        scan.rtstruct(f"{rater}/RS.{generate_uid()}.dcm", {n: scan.box(*b) for n, b in own})


def one_set(scan, drawn, random):
    pattern = random.choice(["{}_{}", "{}({})", "{1} {0}"])
    structures = {pattern.format(n, rater): scan.box(*b) for rater, own in drawn for n, b in own}
    scan.rtstruct("all.dcm", structures)


def flat(scan, drawn, random):
    for rater, own in drawn:
        scan.rtstruct(
            f"{generate_uid()}.dcm", {n: scan.box(*b) for n, b in own}, OperatorsName=rater
        )


def seg(scan, drawn, random):
    for rater, own in drawn:
        scan.seg(f"{rater}.dcm", [(name, box(*sides)) for name, sides in own])


def nifti(scan, drawn, random):
    def turned(image):
        return sitk.DICOMOrient(image, random.choice(["LPS", "RAS", "PSL"]))

    for file in scan.files:
        file.unlink()
    save(scan.folder / "image.nii.gz", turned(scan.image))
    for rater, own in drawn:
        for name, sides in own:
            mask = sitk.GetImageFromArray(box(*sides) * np.uint8(random.choice([1, 255])))
            mask.CopyInformation(scan.image)
            save(scan.folder / rater / f"{name}{random.choice(['.nii.gz', '.nrrd'])}", turned(mask))


def encode_again(path, random, rename):
    content, bare = pydicom.dcmread(path), random.random() < 0.5
    content.file_meta = FileMetaDataset()
    if bare:
        content.preamble = None
    else:
        content.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    name = f"f{random.randrange(10**9)}x" if rename else path.stem
    path.unlink()
    content.save_as(
        path.with_name(name + random.choice(["", ".dcm", ".DCM"])),
        implicit_vr=bare,
        little_endian=True,
        enforce_file_format=not bare,
    )


def figures(found):
    """The numbers in raters.json, by their keys."""
    if isinstance(found, list):
        found = dict(enumerate(found))
    if not isinstance(found, dict):
        return {(): found} if isinstance(found, float) else {}
    return {
        (str(name).lower().replace("-", "").replace("_", ""), *key): value
        for name, each in found.items()
        for key, value in figures(each).items()
    }


@pytest.mark.parametrize("seed", range(2))
def test_five_layouts_give_the_same_numbers(tmp_path, seed):
    random = Random(seed)
    study = {
        (patient, rater, name): tuple(
            (random.randrange(size // 2), random.randrange(size // 2 + 1, size)) for size in SHAPE
        )
        for patient in range(PATIENTS)
        for rater in RATERS
        for name in STRUCTURES
    }
    del study[0, "cy", "GTV"]
    results = []
    for layout in (folders, one_set, flat, seg, nifti):
        root = tmp_path / layout.__name__
        for patient in range(PATIENTS):
            place = root if layout is flat else root / f"{random.choice('abc')}{patient}"
            drawn = [
                (
                    rater,
                    [
                        (random.choice(SPELLINGS[name]), study[patient, rater, name])
                        for name in random.sample(STRUCTURES, 2)
                        if (patient, rater, name) in study
                    ],
                )
                for rater in random.sample(RATERS, 3)
            ]
            layout(Scan(place, patient, name="" if layout is flat else "dicom"), drawn, random)
        for path in sorted(root.rglob("*.dcm")):
            encode_again(path, random, layout is flat or path.parent.name == "dicom")
        settings = {"data.observers": ",".join(RATERS)} if layout is one_set else {}
        diffoseg.raters(root, out=tmp_path / f"{root.name}-out", overrides=settings)
        written = json.loads((tmp_path / f"{root.name}-out" / "raters.json").read_text())
        results.append(figures(written["structures"]))
    pairs = [[box(*study[0, rater, "GTV"]) for rater in ("ana", "bo")]] + [
        [box(*study[1, rater, "GTV"]) for rater in RATERS if rater != out] for out in RATERS
    ]
    dice = [2 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairs]
    expected = (dice[0] + np.mean(dice[1:])) / 2
    assert results[0]["gtv", "metrics", "dice", "mean"] == pytest.approx(expected)
    for result in results[1:]:
        assert result == pytest.approx(results[0], rel=1e-5, abs=1e-6)
