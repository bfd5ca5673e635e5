"""The user's own metrics and dataset in `evaluate` and `score`."""

import csv
import math

import pytest
import torch

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.data import MultiRaterDataset, write_phantoms


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=8, shape=(32, 32), seed=5)


@pytest.fixture(scope="module")
def dataset(unseen):
    (unseen / "splits.csv").write_text(
        "patient,split\n" + "".join(f"phantom000{n},val\n" for n in range(8))
    )
    return MultiRaterDataset(unseen, split="val")[:7]


def area(samples, raters):
    return (samples > 0).flatten(2).sum(2).float().mean(1)


def test_a_metric_gets_an_interval_a_column_and_a_place_in_the_report(trained, dataset, tmp_path):
    own = {"<b>mine": metrics.ged, "class": metrics.HMIoUMetric(), "area": area}
    scores = diffoseg.evaluate(trained, dataset, out=tmp_path, metrics=own, num_samples=4)
    found = scores["metrics"]
    assert (scores["cases"], scores["source"]["split"]) == (7, "val")
    assert found["<b>mine"] == pytest.approx(found["ged"], abs=1e-6)
    assert found["class"] == pytest.approx(found["hm_iou"], abs=1e-6)
    first = next(csv.DictReader((tmp_path / "cases.csv").open()))
    assert float(first["area"]) == float(area(trained.sample(dataset[0]["image"][None], 4), None))
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;mine" in page and "<b>mine" not in page
    assert f"{found['area']['mean']:.4f}" in page


@pytest.mark.usefixtures("no_report")
def test_saved_masks_take_metrics_too_and_runs_compare_by_them(unseen, dataset, tmp_path):
    for rater in ("tight", "generous"):
        for item in dataset:
            (tmp_path / rater).mkdir(exist_ok=True)
            mask = (unseen / item["id"] / f"{rater}.nii.gz").read_bytes()
            (tmp_path / rater / f"{item['id']}.nii.gz").write_bytes(mask)
        diffoseg.score(
            tmp_path / rater, dataset, out=tmp_path / f"{rater}-s", metrics={"area": area}
        )
    runs = diffoseg.compare(tmp_path / "tight-s", tmp_path / "generous-s", measures=["area"])[
        "runs"
    ]
    assert runs[1]["differences"]["area"]["verdict"] == "generous-s is higher"


@pytest.mark.usefixtures("no_report")
def test_nan_leaves_a_case_out_and_a_metric_cannot_spoil_the_others(trained, dataset, tmp_path):
    values = iter([1, math.nan, 3, *[math.nan] * 4])

    def spoiling(samples, raters):
        samples.zero_()
        return [next(values)]

    own = {"some": spoiling, "area": area, "never": lambda *_: math.nan}
    scores = diffoseg.evaluate(trained, dataset, out=tmp_path, metrics=own, num_samples=2)
    assert scores["metrics"]["some"]["mean"] == 2
    assert scores["metrics"]["area"]["mean"] > 0
    assert "NaN in every case: never" in " ".join(scores["warnings"])


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"ged": area}, "taken"),
        ([area], "has no names"),
        ({"mine": metrics.GEDMetric}, "not a function"),
        ({"mine": lambda samples, _: samples.sum((2, 3))}, r"(?s)shape \(1, 2\).*\(B,\)"),
        ({"mine": lambda *_: torch.ones(1) / 0}, "infinite"),
        ({"mine": lambda *_: None}, "returned a NoneType"),
    ],
)
def test_a_bad_metric_is_explained(trained, dataset, tmp_path, own, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.evaluate(trained, dataset, out=tmp_path, metrics=own, num_samples=2)
    assert not any(tmp_path.iterdir())
