import numpy as np
import pytest
import torch
from monai.data import DataLoader, MetaTensor
from monai.transforms import Compose, RandFlipd

from diffoseg import DiffosegError
from diffoseg.data import MultiRaterDataset
from diffoseg.transforms import RandConsensusd

RATERS = torch.tensor([[[1, 1, 1, 0]], [[1, 1, 0, 0]], [[1, 0, 0, 0]], [[-1, -1, -1, 0]]])


def labels(transform, raters, count=1):
    return torch.stack([transform({"raters": raters})["label"] for _ in range(count)])


def test_labels_have_the_votes_frequencies_without_the_padded_missing_rater():
    drawn = labels(RandConsensusd(keys="raters").set_random_state(0), RATERS, 1500)
    assert drawn.shape == (1500, 1, 1, 4)
    assert drawn.float().mean(0).flatten().tolist() == pytest.approx([1, 2 / 3, 1 / 3, 0], abs=0.04)


def test_monais_random_state_decides_the_draws():
    first, again, other = (
        labels(RandConsensusd().set_random_state(seed), RATERS.numpy(), 20) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_soft_target_from_one_key_per_rater():
    item = {"a": np.array([[[2, 0]]]), "b": np.array([[[1, 0]]])}
    transform = RandConsensusd(["a", "b"], law="full", soft=True, num_classes=3)
    assert transform(item)["label"][:, 0].tolist() == [[0, 1], [0.5, 0], [0.5, 0]]


def test_the_label_keeps_the_masks_geometry():
    affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0]))
    label = RandConsensusd()({"raters": MetaTensor(torch.ones(2, 3, 4, 5), affine)})["label"]
    assert label.shape == (1, 3, 4, 5)
    assert torch.equal(label.affine.float(), affine)


@pytest.mark.parametrize(
    ("masks", "message"),
    [(-torch.ones(2, 3, 3), "no rater"), (torch.full((2, 3, 3), 0.5), "whole numbers")],
)
def test_bad_masks_are_refused(masks, message):
    with pytest.raises(DiffosegError, match=message):
        RandConsensusd()({"raters": masks})


def test_it_runs_in_a_monai_loader(phantoms):
    transform = Compose([RandFlipd(["image", "raters"], prob=1), RandConsensusd(keys="raters")])
    batch = next(iter(DataLoader(MultiRaterDataset(phantoms, transform=transform), batch_size=6)))
    assert batch["label"].shape == (6, 1, 32, 32)
    assert batch["label"].any()
    assert (batch["label"] <= batch["raters"].amax(1, keepdim=True)).all()
