import pickle

import numpy as np
import pytest
import torch
from monai.data import DataLoader
from monai.transforms import RandAffined, RandFlipd, Spacingd

from diffoseg import DiffosegError
from diffoseg.data import MultiRaterDataset
from tests.data.builders import blob, noise, save, save_case, save_cases

KEYS = ["image", "raters"]


def test_items_collate_with_class_indices_and_missing_raters(tmp_path):
    save_case(tmp_path / "a", raters=["bob"])
    save(save_case(tmp_path / "b", seed=1) / "alice.nii.gz", blob((12, 14), 7))
    dataset = pickle.loads(pickle.dumps(MultiRaterDataset(tmp_path)))
    (batch,) = DataLoader(dataset, batch_size=2)
    assert (dataset.raters, dataset.labels, batch["id"]) == (
        ("alice", "bob"),
        (0, 1, 7),
        ["a", "b"],
    )
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 1, 12, 14), torch.float32)
    assert (batch["raters"][0, 0] == -1).all()
    np.testing.assert_array_equal(batch["raters"][1], [blob((12, 14), 2), blob((12, 14))])


@pytest.mark.parametrize("shape", [(12, 14), (6, 12, 14)])
def test_spatial_transforms_move_image_and_masks_together(tmp_path, shape):
    save(save_case(tmp_path, shape) / "image.nii.gz", blob(shape))
    transforms = [
        Spacingd(KEYS, pixdim=0.4, mode="nearest"),
        RandFlipd(KEYS, prob=1, spatial_axis=0),
        RandAffined(KEYS, prob=1, rotate_range=0.3, mode="nearest"),
    ]
    (item,) = MultiRaterDataset(tmp_path, transform=transforms)
    assert item["image"].shape[-2:] == (23, 24)
    assert item["image"].any()
    np.testing.assert_array_equal(item["image"][0], item["raters"][1])


def test_a_changed_file_is_noticed(tmp_path):
    dataset = MultiRaterDataset(save_case(tmp_path))
    np.testing.assert_array_equal(dataset[0]["image"][0], noise((12, 14)))
    save_case(tmp_path, seed=5)
    np.testing.assert_array_equal(dataset[0]["image"][0], noise((12, 14), 5))


def test_an_absent_or_mistyped_split_is_an_error(tmp_path):
    assert len(MultiRaterDataset(save_cases(tmp_path, 3), "val")) == 1
    for split, message in (("test", "no test cases"), ("trian", "Did you mean 'train'")):
        with pytest.raises(DiffosegError, match=message):
            MultiRaterDataset(tmp_path, split)
