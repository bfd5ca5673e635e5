"""Representative sets, given masks, and the view of a centred model."""

import numpy as np
import pytest
import torch

from diffoseg import DiffosegError, Model, metrics
from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.phantoms import make_phantom
from diffoseg.networks import build_network


@pytest.fixture(scope="module")
def unseen(trained):
    cases = [make_phantom(index, seed=9, shape=(32, 32)) for index in range(16)]
    raters = [case.stack(trained.raters, trained.labels) for case in cases]
    return np.stack([case.image for case in cases]), torch.tensor(np.stack(raters))


def test_four_representative_masks_cover_the_panel_better_than_four_draws(trained, unseen):
    images, raters = unseen
    spread = trained.sample(images, 4, representative=True)
    assert (
        metrics.ged(spread, raters).mean() < metrics.ged(trained.sample(images, 4), raters).mean()
    )
    assert (spread.sum((0, 2, 3)).diff() > 0).all()


def test_the_caller_may_change_the_masks(trained, unseen):
    assert not trained.sample(unseen[0][:1]).is_inference()


def test_a_given_mask_changes_the_answer_but_not_the_masks_without_one(trained, unseen):
    images, raters = unseen
    before = trained.sample(images[:4], rater="generous")
    given = trained.sample(images[:4], rater="generous", given=raters[:4, 3], given_by="tight")
    assert not torch.equal(given, before)
    assert torch.equal(before, trained.sample(images[:4], rater="generous"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given_by": "tight"}, "given is not"),
        ({"given": np.zeros((1, 8, 8))}, "shape"),
        ({"given": np.full((1, 32, 32), 255)}, "whole numbers 0 to 1"),
        ({"given": np.zeros((1, 32, 32)), "given_by": "tigt"}, "Did you mean"),
        ({"given": np.zeros((1, 32, 32)), "given_by": "halo", "rater": "halo"}, "another rater"),
    ],
)
def test_a_bad_given_mask_is_refused(trained, unseen, options, message):
    with pytest.raises(DiffosegError, match=message):
        trained.segment(unseen[0][:1], **options)


@pytest.mark.parametrize(("radius", "seen"), [(5, [48]), (30, [48, 80]), (40, [48, 80, 96])])
def test_a_centred_model_looks_past_the_middle_only_for_a_lesion_that_leaves_it(
    trained, monkeypatch, radius, seen
):
    config = trained.config.updated({"input.position": "centre", "input.views": False})
    spec = ModelSpec(config, trained.spec.fingerprint)
    network = build_network(**spec.network_arguments(prompts=False))
    sides = []

    def encode(inputs):
        sides.append(inputs.shape[-1])
        # A vote that is high within `radius` of the centre.
        vote = torch.where(inputs[:, 1:] > 2 * np.exp(-radius / 12), 9.0, -9.0)
        return vote.expand(-1, network.width, -1, -1)

    monkeypatch.setattr(network, "encode", encode)
    network.head.vote.weight.data.fill_(1)
    model = Model(network, spec, trained.path, frozenset())
    mask = model.segment(make_phantom(0, shape=(96, 96)).image[None], steps=1)
    assert sides == seen
    assert float(mask.sum()) == pytest.approx(np.pi * radius**2, rel=0.06)


def test_running_out_of_memory_names_what_to_lower(trained, unseen, monkeypatch):
    monkeypatch.setattr(trained.network, "encode", lambda _: torch.empty(2**46))
    with pytest.raises(DiffosegError, match=r"out of memory.*\n.*samples"):
        trained.sample(unseen[0][:1])
