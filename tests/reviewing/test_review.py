import csv
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from itertools import product

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import write_phantoms
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region
from diffoseg.panel import panels_in
from diffoseg.reviewing.findings import Finding
from diffoseg.reviewing.reference import FEATURES, Reference
from diffoseg.reviewing.reviewer import Reviewer
from diffoseg.reviewing.scorer import Examples, margin_loss
from diffoseg.reviewing.spoiling import ERRORS
from tests.reviewing.test_bands import disc, panel_of

SPOILERS = {
    "too_large": lambda mask: ndimage.binary_dilation(mask, iterations=5),
    "shifted": lambda mask: np.roll(mask, 5, 0),
    "missed_part": lambda mask: mask & (np.indices(mask.shape)[1] > np.argwhere(mask)[:, 1].mean()),
}


@pytest.fixture(scope="module")
def trainee(tmp_path_factory):
    """New patients. A trainee copies the halo rater in some, and errs in the others."""
    folder = write_phantoms(
        tmp_path_factory.mktemp("new") / "data", cases=40, shape=(32, 32), seed=7
    )
    (folder / "splits.csv").unlink()
    errors = {}
    for number, case in enumerate(sorted(folder.glob("phantom*"))):
        file = nibabel.load(case / "halo.nii.gz")
        mask, error = file.get_fdata() > 0, [None, *SPOILERS][number % 4]
        mask = SPOILERS[error](mask) if error else mask
        nibabel.save(
            nibabel.Nifti1Image(mask.astype(np.uint8), file.affine), case / "=trainee.nii.gz"
        )
        errors[case.rename(folder / f"new{number}").name] = error
    return folder, errors


def test_errors_are_flagged_and_named_and_the_worst_come_first(calibrated, trainee, tmp_path, run):
    folder, errors = trainee
    result = run("review", calibrated.path, folder, "--rater", "=Trainee", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    with (tmp_path / "review.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:10] == ["case", "structure", "score", "flagged", *ERRORS]
    scores = [float(row["score"]) for row in rows]
    assert (len(rows), scores) == (40, sorted(scores, reverse=True))
    assert scores == pytest.approx([sum(float(row[name]) for name in ERRORS) for row in rows])
    spoilt = [row for row in rows if errors[row["case"]]]
    assert sum(row["flagged"] == "yes" for row in rows if row not in spoilt) <= 3
    assert np.mean([row["flagged"] == "yes" for row in spoilt]) >= 0.85
    tops = [max(ERRORS, key=lambda name: float(row[name])) for row in spoilt]
    assert (
        np.mean([top == errors[row["case"]] for top, row in zip(tops, spoilt, strict=True)]) >= 0.75
    )
    report = (tmp_path / "report.html").read_text()
    assert "data:image/png" in report
    assert "was trained on" not in report


def test_the_calibrations_own_patients_are_flagged_as_others_are(calibrated, phantoms, tmp_path):
    flagged = defaultdict(list)
    for rater, split in product(calibrated.raters, ("val", "test")):
        out = tmp_path / f"{rater}-{split}"
        for row in diffoseg.review(calibrated, phantoms, rater=rater, split=split, out=out):
            if not row["finding"].startswith("It is empty"):
                flagged[row["patient"]].append(row["score"] > 1.005)
    # The limit is a quantile of these very scores, in which one more patient counts as flagged.
    expected = 1 - 0.9 * (len(flagged) + 1) / len(flagged)
    share = np.mean([np.mean(own) for own in flagged.values()])
    assert expected - 0.025 <= share <= expected
    assert "phantom0" not in (calibrated.path / "configs/diffoseg.json").read_text()


def test_an_unknown_rater_or_a_mask_on_another_grid_writes_nothing(calibrated, trainee, tmp_path):
    folder = shutil.copytree(trainee[0], tmp_path / "data")
    with pytest.raises(DiffosegError, match="has no rater 'hallo'"):
        diffoseg.review(calibrated, folder, rater="hallo", out=tmp_path / "out")
    other = nibabel.Nifti1Image(np.ones((20, 20), np.uint8), np.diag([1.3, 1.3, 1, 1]))
    nibabel.save(other, folder / "new3/halo.nii.gz")
    with pytest.raises(DiffosegError, match="new3"):
        diffoseg.review(calibrated, folder, rater="halo", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_calibrating_changes_no_mask_and_training_on_drops_it(
    trained, calibrated, phantoms, tmp_path
):
    image = diffoseg.data.MultiRaterDataset(phantoms)[0]["image"][None]
    assert torch.equal(trained.sample(image), calibrated.sample(image))
    held_out = sum(len(trained.training_patients.split[name]) for name in ("val", "test"))
    assert calibrated.outlines.by_kind["2-D images"].patients == held_out
    further = diffoseg.train(phantoms, tmp_path, init=calibrated, iterations=2)
    assert (further.outlines.by_kind, further.calibration) == ({}, None)


def test_too_few_unseen_patients_are_refused_with_the_number_needed(trained, phantoms, tmp_path):
    with pytest.raises(DiffosegError, match="needs 99 patients"):
        diffoseg.calibrate(trained, phantoms, out=tmp_path / "out", coverage=0.99)
    with pytest.raises(DiffosegError, match=r"needs 9 patients.* has 0\.\s+Pass --split all"):
        diffoseg.calibrate(trained, phantoms, out=tmp_path / "out", split="train")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("error", "mask", "words", "place"),
    [
        ("extra_part", disc(8) | disc(0, (24, 38)), "12.0 mm beyond .* image's right", (24, 38)),
        ("shifted", disc(8, (21, 24)), "centre lies 1.5 mm from .* image's top", None),
        ("shifted", disc(8, (20, 25)), "2.8 mm .* (top and right|right and top)", None),
        ("broken", disc(9), "tunnel", None),
        ("broken", disc(8) & ~disc(2), "1 piece and 1 hole, against 1 piece and 0 holes", (24, 24)),
        ("broken", disc(8) & (np.arange(48) != 27), "2 pieces", (24, 27)),
        ("too_large", disc(3, (40, 40)), "wholly beside", None),
        ("missed_part", disc(-1), "It is empty, and 1 of the panel's 1 samples", (24, 24)),
    ],
)
def test_a_finding_gives_millimetres_on_pixels_that_are_not_square(error, mask, words, place):
    panel = replace(panel_of([disc(8)]), spacing=(0.5, 2.0))
    found = Finding.of(error, panel, Region.of(mask), Geometry((0.5, 2.0), physical=True))
    assert re.search(words, found.sentence)
    assert place in (None, found.place)


def test_a_length_that_one_sample_decides_comes_with_the_one_that_most_agree_on():
    panel, pixels = panel_of([disc(8), disc(8) | disc(3, (24, 42))] * 2), Geometry((1, 1))
    found = Finding.of("too_small", panel, Region.of(disc(6)), pixels)
    assert re.search(r"reaches 15\.0 px .* split there.* at most 2\.\d px", found.sentence)
    sure = Finding.of("too_small", panel_of([disc(16)]), Region.of(disc(6)), pixels)
    assert "split" not in sure.sentence


def test_a_lesion_that_is_left_out_scores_worse_than_any_outline_of_it(calibrated):
    reviewer, panel = Reviewer(calibrated.outlines.of(None)), panel_of([disc(8)] * 48)
    empty, *others = (
        sum(reviewer.sub_scores(panel, Region.of(mask), "label_1").values())
        for mask in (disc(-1), disc(0), disc(8, (24, 32)))
    )
    assert empty + 1e-3 >= max(others) > 1


@pytest.mark.parametrize(("shape", "spacing"), [((200, 200), (1, 1)), ((12, 40, 40), (3, 1, 1))])
def test_every_spoilt_copy_has_finite_features_and_counts_its_own_error(shape, spacing):
    distance = np.linalg.norm((np.indices(shape).T - np.divide(shape, 2)) * spacing, axis=-1).T
    samples = np.uint8([distance <= shape[-1] / 4 + step for step in range(4)])
    tables = {"ball": np.array([False, True])}
    reference = Reference(panels_in(samples, tables, samples[1:2] * 1.0, spacing)["ball"])
    mask = reference.on_grid(Region.of(samples[1]))
    examples = Examples.of(reference, mask, np.random.default_rng(0))
    assert examples.features.shape == (8, FEATURES)
    assert np.isfinite(examples.features).all()
    assert np.array_equal(examples.amounts[:7] > 0, np.eye(7, 6, -1))


def test_a_speck_survives_the_coarse_grid_of_a_large_structure():
    organ = disc(90, (150, 150), (300, 300))
    reference, speck = Reference(panel_of([organ])), organ.copy()
    speck[11, 13] = True
    assert reference.strides.min() > 1
    assert ndimage.label(reference.on_grid(Region.of(speck)))[1] == 2


def test_the_margin_loss_is_that_of_every_pair():
    random = torch.Generator().manual_seed(0)
    scores, amounts = (
        torch.rand((1, 3, 2), generator=random),
        torch.tensor([[[0, 0], [1, 0], [0, 2.0]]]),
    )
    each, totals = [], []
    for first in range(3):
        for second in range(3):
            found, true = (values[0, first] - values[0, second] for values in (scores, amounts))
            each += [
                max(abs(m) - m.sign() * d if m else abs(d) - 0.01, 0)
                for d, m in zip(found, true, strict=True)
            ]
            totals.append(max(abs(true.sum()) - true.sum().sign() * found.sum(), 0))
    assert margin_loss(scores, amounts) == pytest.approx(sum(each) / 18 + sum(totals) / 9)
