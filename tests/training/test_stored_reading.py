"""A model reads later data with the options that its own data was read with."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import diffoseg
from diffoseg.data.opening import open_data
from tests.data.builders import itk_image, noise, save
from tests.data.structure_builders import Scan, box

SMALL = {"train.batch_size": 2, "network.width": 4}
PARTS = {"liver": box((1, 4), (2, 8), (2, 8)), "tumour": box((1, 4), (10, 14), (10, 14))}


def slicer_cases(root, raters, order):
    for seed in range(3):
        save(root / f"case{seed}/image.nii.gz", noise(PARTS["liver"].shape, seed))
        labels = sum(label * PARTS[name.partition("_")[0]] for label, name in enumerate(order, 1))
        image = itk_image(labels.astype(np.uint8))
        for n, name in enumerate(order):
            for key, value in {"ID": name, "Name": name, "Layer": 0, "LabelValue": n + 1}.items():
                image.SetMetaData(f"Segment{n}_{key}", str(value))
        for rater in raters:
            sitk.WriteImage(image, root / f"case{seed}/{rater}.seg.nrrd")
    return root


def structure_sets(root, observers, first):
    for seed in range(first, first + 2):
        scan = Scan(root / f"case{seed}", seed=seed)
        drawn = {
            f"GTV_{o}": scan.box((1, 5), (4 + n, 14), (5, 16)) for n, o in enumerate(observers)
        }
        scan.rtstruct("rs.dcm", drawn | {"BODY": scan.box((0, 6), (1, 19), (1, 23))})
    return root


def test_segments_in_another_order_keep_the_models_classes(tmp_path):
    data = slicer_cases(tmp_path / "data", ("ana", "bo"), ("liver", "tumour"))
    other = slicer_cases(tmp_path / "other", ("ana",), ("tumour", "liver"))
    model = diffoseg.train(data, tmp_path / "run", iterations=2, overrides=SMALL)
    assert model.config.data.legend == {"liver": 1, "tumour": 2}
    diffoseg.fill(model, other, tmp_path / "filled")
    trained_on, filled = (open_data(d).entries[0].load() for d in (data, tmp_path / "filled"))
    np.testing.assert_array_equal(filled.masks["ana"], trained_on.masks["ana"])


def test_an_observer_in_the_structures_names_is_adapted_to_and_scored(tmp_path):
    data = structure_sets(tmp_path / "data", ("ana", "bo"), 0)
    settings = SMALL | {"data.observers": "ana,bo"}
    model = diffoseg.train(data, tmp_path / "run", iterations=2, overrides=settings)
    alone = structure_sets(tmp_path / "alone", ("cy",), 2)
    model = diffoseg.adapt(model, alone, rater="cy", out=tmp_path / "adapted", iterations=1)
    everyone = structure_sets(tmp_path / "everyone", ("ana", "bo", "cy"), 4)
    for folder, raters in ((everyone, ["ana", "bo", "cy"]), (data, ["ana", "bo"])):
        options = {"split": "all", "num_samples": 2, "force": True}
        assert diffoseg.evaluate(model, folder, out=tmp_path / "s", **options)["raters"] == raters


@pytest.mark.parametrize("setting", ["rename", "legend"])
def test_names_that_hold_ids_are_not_stored_and_still_read(tmp_path, setting, monkeypatch):
    monkeypatch.setattr("diffoseg.scoring.results.scores_page", lambda *_: "")
    data, run = tmp_path / "data", tmp_path / "run"
    data.mkdir()
    for number in (0, 1):
        own = slicer_cases(tmp_path / str(number), ("ana",), ("liver", f"tumour_MRN77{number}"))
        (own / f"case{number}").rename(data / f"MRN77{number}")
    # The third patient is not in the data.
    names = [f"tumour_MRN77{number}" for number in range(3)]
    values = {
        "rename": dict.fromkeys(names, "gtv"),
        "legend": dict.fromkeys(names, 1) | {"liver": 2},
    }
    given = {f"data.{setting}": values[setting]}
    model = diffoseg.train(data, run, iterations=2, overrides=SMALL | given)
    for file in filter(Path.is_file, run.rglob("*")):
        assert b"mrn77" not in file.read_bytes().lower(), file
    options = {"out": tmp_path / "scores", "split": "all", "force": True}
    wanted = diffoseg.evaluate(model, data, num_samples=2, overrides=given, **options)["per_case"]
    assert diffoseg.evaluate(model, data, num_samples=2, **options)["per_case"] == wanted
    if setting == "legend":
        diffoseg.predict(model, data, tmp_path / "masks", num_samples=2, rater="all")
        assert diffoseg.score(tmp_path / "masks", data, **options)["per_case"] == wanted
