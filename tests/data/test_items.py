"""Items know their place: what MONAI saves of them, SimpleITK finds where the source lay."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import DataLoader, decollate_batch
from monai.transforms import Flipd, Orientationd, SaveImage, Spacingd
from scipy.spatial.transform import Rotation

import diffoseg
from diffoseg.data import MultiRaterDataset
from diffoseg.transforms import LoadCased, Resampled, RestoreGridd
from tests.data.builders import blob, itk_image, noise, save, save_dicom, save_nifti, save_npc

TILT = Rotation.from_euler("xyz", (10, -15, 20), degrees=True).as_matrix()
CORONAL = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
PLACED = [
    (suffix, shape, direction)
    for suffix in (".nii.gz", ".nrrd", ".mha")
    for shape, direction in [
        ((12, 12), np.eye(2)),
        ((12, 14), np.diag([-1, 1])),
        ((12, 14), Rotation.from_euler("z", 100, degrees=True).as_matrix()[:2, :2]),
        ((1, 12, 14), TILT),
        ((1, 12, 14), CORONAL),
        ((5, 12, 14), TILT),
        ((5, 12, 14), CORONAL @ np.diag([-1, 1, 1])),
    ]
] + [("dicom", (5, 12, 14), TILT), ("dicom", (1, 12, 14), np.eye(3))]


def saved(mask, folder, **options):
    SaveImage(folder, print_log=False, **options)(mask)
    (path,) = folder.rglob("*.nii.gz")
    return path


def dice_of(folder, data):
    return diffoseg.score(folder, data, out=folder.parent / "scores")["metrics"]["dice"]["mean"]


def marked_points(image):
    voxels = np.argwhere(sitk.GetArrayFromImage(image))[:, ::-1].tolist()
    return sorted(np.round(image.TransformIndexToPhysicalPoint(v), 2).tolist() for v in voxels)


def placed_case(folder, suffix, shape, direction):
    mask = blob([side for side in shape if side > 1]).reshape(shape)
    image, mask = (itk_image(a, direction=direction.astype(float)) for a in (noise(shape), mask))
    if suffix == "dicom":
        save_dicom(folder / "dicom", image)
    else:
        save(folder / f"image{suffix}", image)
    save(folder / "ana.nrrd", mask)
    return mask


@pytest.mark.parametrize(("suffix", "shape", "direction"), PLACED)
def test_a_saved_mask_lies_where_its_file_did(tmp_path, suffix, shape, direction):
    mask = placed_case(tmp_path / "data/case.1", suffix, shape, direction)
    (item,) = MultiRaterDataset(tmp_path / "data")
    path = saved(item["raters"], tmp_path / "masks", squeeze_end_dims=len(shape) == 2)
    written = sitk.ReadImage(path)
    np.testing.assert_allclose(marked_points(written), marked_points(mask), atol=0.011)
    assert dice_of(tmp_path / "masks", tmp_path / "data") == 1


@pytest.mark.parametrize(("suffix", "shape", "direction"), PLACED[:7])
def test_score_reads_what_monai_saves_by_default_from_a_batch(tmp_path, suffix, shape, direction):
    placed_case(tmp_path / "data/case1", suffix, shape, direction)
    (batch,) = DataLoader(MultiRaterDataset(tmp_path / "data", transform=Flipd("raters", 1)))
    saved(decollate_batch(batch)[0]["raters"], tmp_path / "masks", output_postfix="sample_00")
    assert dice_of(tmp_path / "masks", tmp_path / "data") == 1


@pytest.mark.parametrize("shape", [(12, 12), (12, 14), (6, 6, 6)])
@pytest.mark.parametrize("kind", ["picture", "bare NIfTI"])
def test_a_file_with_no_position_comes_back_as_it_was(tmp_path, kind, shape):
    for name, array in {"image": noise(shape), "ana": blob(shape)[..., ::-1].copy()}.items():
        if kind == "picture":
            save(tmp_path / f"data/case1/{name}.{'png' if len(shape) == 2 else 'tif'}", array)
        else:
            nibabel_image = save_nifti(tmp_path / f"data/case1/{name}.nii", array.T)
            content = bytearray(nibabel_image.read_bytes())
            content[252:256] = bytes(4)  # The qform and sform codes.
            nibabel_image.write_bytes(content)
    (item,) = MultiRaterDataset(tmp_path / "data")
    written = sitk.ReadImage(saved(item["raters"], tmp_path / "masks"))
    source = sitk.GetImageFromArray(item["raters"][0].numpy())
    if kind == "bare NIfTI":
        source = sitk.ReadImage(tmp_path / "data/case1/ana.nii")
    assert marked_points(written) == marked_points(source)
    assert dice_of(tmp_path / "masks", tmp_path / "data") == 1


def test_npcs_volumes_come_back_too(tmp_path):
    save_npc(tmp_path / "data/training/Sample_0.h5")
    dataset = MultiRaterDataset(tmp_path / "data", overrides={"data.raters": "label_a1"})
    saved(dataset[0]["raters"], tmp_path / "masks")
    assert dice_of(tmp_path / "masks", dataset) == 1


@pytest.mark.parametrize("name", ["qubiq-kidney", "brain_growth_alpha.pkl", "named-raters/stare"])
def test_a_real_raters_own_masks_score_one_against_themselves(real_data, tmp_path, name):
    data = real_data / name
    rater = MultiRaterDataset(data, labels=(0, 1)).raters[0]
    dataset = MultiRaterDataset(data, "val", labels=(0, 1), overrides={"data.raters": rater})
    for item in dataset:
        SaveImage(tmp_path / "masks", print_log=False)(item["raters"])
    assert dice_of(tmp_path / "masks", dataset) == 1


@pytest.mark.parametrize("shape", [(32, 32), (4, 32, 32)])
def test_a_models_masks_are_saved_where_predict_puts_them(trained, tmp_path, shape):
    diffoseg.data.write_phantoms(tmp_path / "data", cases=1, shape=shape)
    for path in tmp_path.glob("data/*/*.nii.gz"):
        image = sitk.ReadImage(path)
        image.SetSpacing((0.8, 1.2, 3.0)[: len(shape)])
        sitk.WriteImage(image, path)
    (item,) = MultiRaterDataset(tmp_path / "data")
    ours = saved(trained.segment(item["image"][None], "halo"), tmp_path / "masks")
    (case,) = diffoseg.predict(trained, tmp_path / "data", tmp_path / "predicted", rater="halo")
    expected = marked_points(sitk.ReadImage(case / "rater_halo.nii.gz"))
    assert expected and marked_points(sitk.ReadImage(ours)) == expected


@pytest.mark.parametrize("shape", [(12, 14), (6, 12, 14)])
def test_masks_return_to_the_files_grid_after_any_spatial_transform(tmp_path, shape):
    mask = placed_case(tmp_path, ".nrrd", shape, np.eye(len(shape)))
    save(tmp_path / "image.nrrd", mask)
    loaded = LoadCased("image", image_only=True)({"image": tmp_path / "image.nrrd"})
    doubled = [2 * side for side in shape]
    for step in (
        Resampled("image", size=doubled),
        Flipd("image", 0),
        Spacingd("image", 0.1, mode="nearest"),
        *[Orientationd("image", "RAS")] * (len(shape) == 3),
    ):
        item = step(loaded)
        pred = (item["image"].as_tensor() > 0.5).to(torch.uint8)
        restored = RestoreGridd()(item | {"pred": pred})["pred"]
        assert torch.equal(restored.as_tensor(), loaded["image"].as_tensor().to(torch.uint8))
        assert torch.equal(restored.affine, loaded["image"].affine)
