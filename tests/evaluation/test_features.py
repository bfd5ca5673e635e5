import csv
import json

import nibabel
import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError


def brightness(image, mask):
    return image[0][mask].mean()


def means(image, files):
    pixels, masks = (
        nibabel.load(image).get_fdata(),
        (nibabel.load(f).get_fdata() > 0 for f in files),
    )
    return [pixels[mask].mean() for mask in masks if mask.any()]


def test_a_feature_has_the_values_of_the_masks_that_are_written(trained, phantoms, tmp_path):
    metrics = {
        "level": brightness,
        "area": lambda image, mask, spacing: mask.sum() * np.prod(spacing),
    }
    options = {"split": "val", "num_samples": 5, "metrics": metrics}
    folder, *_ = diffoseg.predict(trained, phantoms, tmp_path / "masks", **options)
    case = phantoms / folder.name
    samples = means(case / "image.nii.gz", sorted(folder.glob("sample_*")))
    raters = means(case / "image.nii.gz", [case / f"{name}.nii.gz" for name in trained.raters])
    summary = json.loads((folder / "summary.json").read_text())["classes"]["1"]
    level, area = summary["features"].values()
    assert [value for value in level["samples"] if value is not None] == pytest.approx(samples)
    assert [value or 0 for value in area["samples"]] == pytest.approx(summary["samples"])
    diffoseg.evaluate(trained, phantoms, out=tmp_path / "scores", **options)
    with (tmp_path / "scores/cases.csv").open(encoding="utf-8-sig") as file:
        (row,) = (row for row in csv.DictReader(file) if row["case"] == folder.name)
    found = [float(row[f"level{end}"]) for end in ("", "_sd", "_raters", "_raters_sd")]
    wanted = [f(each) for each in (samples, raters) for f in (np.mean, lambda v: np.std(v, ddof=1))]
    assert found == pytest.approx(wanted, rel=1e-3)
    assert [level["mean"], level["std"]] == pytest.approx(wanted[:2], rel=1e-3)


@pytest.mark.parametrize("prefix", ["classes/", "structures/"])
def test_a_feature_is_never_averaged_over_structures(tmp_path, prefix):
    labels = np.repeat(np.uint8([0, 1, 2]), 48).reshape(12, 12)
    files = {"data/p1/image": labels * np.float32(100)}
    for folder in ("data/p1/ann", "data/p1/bob", "masks/p1"):
        own = {f"{folder}/{name}": np.uint8(labels == int(name[-1])) for name in ("o1", "o2")}
        files |= {folder: labels} if prefix == "classes/" else own
    for name, values in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / f"{name}.nii.gz")
    folders = {"out": tmp_path / "out", "metrics": {"level": brightness}}
    scores = diffoseg.score(tmp_path / "masks", tmp_path / "data", **folders)
    assert not [name for name in scores["metrics"] if "level" in name]
    own = scores[prefix[:-1]].values()
    assert [each["metrics"]["level_raters"]["mean"] for each in own] == [100, 200]
    assert "NaN in every case: level_sd." in " ".join(scores["warnings"])


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda a, b: 0, "must hold features"),
        (lambda image, mask: image[:, mask], "returned a ndarray"),
    ],
)
def test_a_function_that_is_no_feature_is_refused(trained, phantoms, tmp_path, metric, cause):
    with pytest.raises(DiffosegError, match=cause):
        diffoseg.predict(trained, phantoms / "phantom0000", tmp_path / "out", metrics={"f": metric})
