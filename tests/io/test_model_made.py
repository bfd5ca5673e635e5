import nibabel as nib
import pytest

from diffoseg.io.model_made import has_header_mark
from diffoseg.io.writing import write_mask
from tests.data.builders import blob, load_one, save_case


@pytest.mark.parametrize(
    ("shape", "suffix"), [((12, 14), ".png"), ((3, 12, 14), ".tif"), ((3, 12, 14), ".nrrd")]
)
def test_a_written_mask_says_whether_a_model_made_it(tmp_path, shape, suffix):
    case = load_one(save_case(tmp_path / "case", shape, suffix))
    for made in (False, True):
        path = write_mask(tmp_path / f"{made}", blob(shape), case.geometry, model_made=made)
        assert has_header_mark(path) == made


def test_a_corrected_prediction_is_a_persons(tmp_path):
    case = load_one(save_case(tmp_path / "case"))
    path = write_mask(tmp_path / "cy", case.masks["bob"], case.geometry, model_made=True)
    image = nib.load(path)
    corrected = image.get_fdata()
    corrected[0, 0] = 1
    nib.save(nib.Nifti1Image(corrected, image.affine, image.header), path)
    assert not has_header_mark(path)
