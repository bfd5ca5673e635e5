import numpy as np
import pytest
from PIL import Image

from diffoseg.data import write_phantoms


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), cases=4, shape=(32, 32))


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """Drawn nodules in the layout of LIDC's PNG slices, a patient for each split."""
    root = tmp_path_factory.mktemp("crops")
    radius = np.hypot(*np.ogrid[-64:64, -64:64])
    rows = ["patient,split"]
    for number, split in enumerate(("train", "val", "test")):
        patient = f"LIDC-IDRI-900{number}"
        rows.append(f"{patient},{split}")
        image = 1 / (1 + np.exp(radius - 8)) + np.random.default_rng(number).random((128, 128)) / 9
        pictures = {f"mask-{m}": radius < 7 + m for m in range(4)}
        pictures["images"] = (image - image.min()) / np.ptp(image)
        for name, picture in pictures.items():
            folder = root / patient / "nodule-0" / name
            folder.mkdir(parents=True)
            Image.fromarray((255 * picture).astype(np.uint8)).save(folder / "slice-0.png")
    (root / "splits.csv").write_text("\n".join(rows))
    return root
