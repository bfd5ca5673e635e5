import pytest

from diffoseg import DiffosegError
from diffoseg.data.opening import open_inputs
from tests.data.builders import itk_image, noise, save, save_cases, save_dicom

PLANE = (8, 9)


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (["a.png", "b.nii.gz", "ct.mha"], ["a", "b", "ct"]),
        (["a.png", "a.nii.gz", "A.mha"], ["A", "a_2", "a_3"]),
        (["p1/scan.png", "p2/scan.png"], ["p1", "p2"]),
        (["p1/a.png", "p1/b.png", "p2/a.png", "p2/c.png"], ["p1_a", "b", "p2_a", "c"]),
        (["image.png", "image2.png"], ["image2", "image"]),
        (["a.png", "a_mask.png", "b.png"], ["a", "b"]),
        (["p1/image.png", "p1/alice.png", "extra.png"], ["p1", "extra"]),
    ],
)
def test_every_image_gets_an_id_of_its_own(tmp_path, files, ids):
    for name in files:
        save(tmp_path / name, noise(PLANE))
    assert [entry.load().id for entry in open_inputs(tmp_path)] == ids


def test_a_bad_file_fails_alone(tmp_path):
    save(tmp_path / "good.png", noise(PLANE))
    save_dicom(tmp_path / "patient 4", itk_image(noise((3, *PLANE))))
    (tmp_path / "bad.nii.gz").write_text("not an image")
    entries = {entry.id: entry for entry in open_inputs(tmp_path)}
    with pytest.raises(DiffosegError, match=r"bad\.nii\.gz"):
        entries.pop("bad").load()
    shapes = {name: entry.load().image.shape for name, entry in entries.items()}
    assert shapes == {"good": (1, *PLANE), "patient 4": (1, 3, *PLANE)}


def test_masks_and_splits_are_not_read(tmp_path):
    (save_cases(tmp_path, 2) / "splits.csv").write_text("nonsense")
    (tmp_path / "case00/bob.nii.gz").write_text("")
    for path in (tmp_path, tmp_path / "case00", tmp_path / "case00/image.nii.gz"):
        case = open_inputs(path)[0].load()
        assert (case.id, case.masks) == ("case00", {})


@pytest.mark.parametrize(
    ("name", "cause"), [("lost", "no such"), ("", "no images"), ("a.zip", "archive")]
)
def test_a_path_without_images_is_an_error(tmp_path, name, cause):
    (tmp_path / "a.zip").write_text("")
    with pytest.raises(DiffosegError, match=cause):
        open_inputs(tmp_path / name)
