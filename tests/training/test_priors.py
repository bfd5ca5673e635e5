"""`data.prior`: another model's probability maps."""

import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import MultiRaterDataset
from tests.training.test_real_panels import disc, picture, save

PRIOR = {"data.prior": "nnunet"}


def place(number):
    return np.random.default_rng(number).integers(9, 23, 2)


def probabilities(number):
    return gaussian_filter(disc(5, *place(number)).astype(np.float32), 1.5)


def write(folder, count):
    """The image shows nothing, so all that a model can know comes from the prior."""
    for number in range(count):
        masks = {"ana.png": disc(3.5, *place(number)), "bo.png": disc(6.5, *place(number))}
        files = {"image.png": 4 * picture(number), "nnunet.tif": probabilities(number), **masks}
        save(folder / f"c{number}", files)
    return folder


def test_a_prior_becomes_the_panels_and_each_raters_masks(scratch):
    data = write(scratch / "data", 12)
    diffoseg.train(data, "run", iterations=200, overrides=PRIOR | {"train.batch_size": 4})
    model, image, prior = diffoseg.load("run"), 4 * picture(99)[None, None], probabilities(99)
    assert model.raters == ["ana", "bo"]
    raters = np.stack([disc(3.5, *place(99)), disc(6.5, *place(99))])[None]
    samples = model.sample(image, prior=prior[None, None])
    own_mask = (prior > 0.5)[None, None]
    assert diffoseg.metrics.ged(samples, raters) < diffoseg.metrics.ged(own_mask, raters) - 0.1
    masks = [model.segment(image, rater, prior=prior[None, None]) for rater in model.raters]
    assert diffoseg.metrics.rater_dice(torch.stack(masks, 1), raters).min() > 0.8

    item = MultiRaterDataset(data, overrides=PRIOR)[0]
    wanted = model.segment(item["image"][None], "bo", prior=item["prior"][None])[0]
    diffoseg.prepare(data, out="prepared", overrides=PRIOR)
    for source in (data / "c0/image.png", scratch / "prepared/c0"):
        diffoseg.predict(model, source, out="masks", rater="bo", num_samples=1, force=True)
        (file,) = scratch.glob("masks/*/rater_bo.*")
        written = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file)).squeeze() > 0
        assert written.sum() == wanted.sum() > 0
    assert diffoseg.evaluate(model, data, out="scores")["metrics"]["rater_dice"]["mean"] > 0.8
    for bad in (None, 255 * prior[None, None], prior[None, None, :16]):
        with pytest.raises(DiffosegError, match="needs a prior of the shape"):
            model.sample(image, prior=bad)


@pytest.mark.parametrize("kind", ["bytes", "prefixed", "npz", "column"])
def test_each_way_of_saving_gives_the_same_prior(scratch, kind):
    data, wanted = write(scratch / "data", 1), probabilities(0)
    (own := data / "c0/nnunet.tif").rename(
        data / "c0/c0_nnunet.tif" if kind == "prefixed" else "p.tif"
    )
    if kind == "bytes":
        Image.fromarray(np.rint(255 * wanted).astype(np.uint8)).save(own.with_suffix(".png"))
    if kind == "npz":
        np.savez(own.with_suffix(".npz"), probabilities=np.stack([1 - wanted, wanted])[:, None])
    if kind == "column":
        rows = [f"c0,data/c0/image.png,{r},data/c0/{r}.png,p.tif\n" for r in ("ana", "bo")]
        (data := scratch / "table.csv").write_text("case,image,rater,mask,nnunet\n" + "".join(rows))
    cases = MultiRaterDataset(data, overrides=PRIOR)
    assert cases.raters == ("ana", "bo")
    np.testing.assert_allclose(cases[0]["prior"][0], wanted, atol=0.003)


def test_a_volumes_prior_lies_where_its_image_does(scratch):
    values = np.random.default_rng(0).random((5, 6, 7), np.float32)
    (case := scratch / "data/c0").mkdir(parents=True)
    for name, pixels in (("image", values), ("ana", (values > 0.9).astype(np.uint8))):
        volume = SimpleITK.GetImageFromArray(pixels)
        volume.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, -1))
        SimpleITK.WriteImage(volume, case / f"{name}.nii.gz")
    np.savez(case / "nnunet.npz", probabilities=np.stack([1 - values, values / 4, 3 * values / 4]))
    item = MultiRaterDataset(case.parent, overrides=PRIOR)[0]
    assert len(item["prior"]) == 2
    np.testing.assert_allclose(item["prior"].sum(0), item["image"][0], atol=1e-6)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no prior of its own"),
        ({"other_nnunet.tif": probabilities(0)}, "no prior of its own"),
        ({"nnunet.tif": probabilities(0), "nnunet.png": disc(3)}, "more than one prior"),
        ({"nnunet.tif": 9 * probabilities(0) - 4}, "runs from -4"),
        ({"nnunet.tif": 1 - probabilities(0)}, "as the background's is"),
        ({"nnunet.png": 2 * disc(3)}, "runs from 0 to 2"),
        ({"nnunet.tif": probabilities(0)[:20]}, "nnunet.tif"),
    ],
)
def test_a_prior_that_cannot_be_right_is_refused(scratch, files, message):
    (write(scratch / "data", 1) / "c0/nnunet.tif").unlink()
    save(scratch / "data/c0", files)
    with pytest.raises(DiffosegError, match=message):
        diffoseg.train("data", "run", iterations=1, overrides=PRIOR)
