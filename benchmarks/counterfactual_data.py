"""The data sets of counterfactuals.py: synthetic phantoms with known causes, and digits."""

import csv
import gzip
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage, special
from skimage.morphology import medial_axis

SIDE = 48


def save(folder: Path, cases: list[tuple[np.ndarray, dict, dict, str]], known: float = 1) -> Path:
    """Each case is an image, masks, attributes and a split. Some training cases lose theirs."""
    rows, splits = [], []
    for number, (image, masks, attributes, split) in enumerate(cases):
        (own := folder / f"p{number:05d}").mkdir(parents=True, exist_ok=True)
        for name, pixels in {"image": image, **{r: 255 * m for r, m in masks.items()}}.items():
            Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8)).save(own / f"{name}.png")
        splits.append({"patient": own.name, "split": split})
        if split != "train" or number % round(1 / known) == 0:
            rows.append({"case": own.name, **attributes})
    table = folder.with_suffix(".csv")
    for path, content in ((folder / "splits.csv", splits), (table, rows)):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, content[0])
            writer.writeheader()
            writer.writerows(content)
    return table


def _radii(rng: np.random.Generator, reach: float, wobble: float) -> np.ndarray:
    """Each pixel's distance from a centre, stretched so that its level sets are not round."""
    rows, columns = np.indices((SIDE, SIDE)) - rng.uniform(-reach, reach, (2, 1, 1)) - SIDE / 2
    angle = np.arctan2(rows, columns)
    waves = sum(rng.normal(0, wobble) * np.cos(k * angle + rng.uniform(0, 7)) for k in (2, 3))
    return np.hypot(rows, columns) / (1 + waves)


def _noise(rng: np.random.Generator, sigma: float) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), sigma, mode="wrap")
    return field / field.std()


def brightness_of(size: float) -> float:
    return 60 + 16 * size


def sized(count: int, seed: int) -> list:
    """Size, which is the radius, causes brightness."""
    rng, cases = np.random.default_rng(seed), []
    for number in range(count):
        size = rng.uniform(3, 10)
        brightness, radii = brightness_of(size) + rng.normal(0, 10), _radii(rng, 8, 0.05)
        body, ground = special.expit((size - radii) / 0.5), 35 + 5 * _noise(rng, 4)
        image = ground + (brightness - ground) * body + rng.normal(0, 5, body.shape)
        masks = {rater: radii < size + more for rater, more in (("a", -0.6), ("b", 0), ("c", 0.6))}
        split = "val" if number % 10 == 9 else "train"
        cases.append((image, masks, {"size": size, "brightness": brightness}, split))
    return cases


def biased(seed: int, training: int = 300, tested: int = 160) -> list:
    """In training, nearly all faint lesions are small and all solid ones large. In testing, not.

    Texture causes the contrast, and with size the blur, by which the synthetic raters disagree.
    """
    rng, cases = np.random.default_rng(seed), []
    for number in range(training + 10 + tested):
        split = "train" if number < training else "val" if number < training + 10 else "test"
        is_faint = number // 20 % 2 == 1 if split == "train" else number % 2 == 1
        is_odd = number % 100 in (0, 20) if split == "train" else number % 4 > 1
        is_large = is_faint == is_odd
        radius = rng.uniform(8, 13) if is_large else rng.uniform(3, 6)
        blur = (0.3 + 0.05 * radius + 0.5 * is_faint) * rng.lognormal(0, 0.15)
        contrast = (45 if is_faint else 130) * rng.lognormal(0, 0.15)
        radii = _radii(rng, 8, 0.1)
        image = 70 + 14 * _noise(rng, 6) + 6 * _noise(rng, 1) + rng.normal(0, 5, radii.shape)
        image += contrast * special.expit((radius - radii) / blur)
        masks = {
            rater: radii < radius + blur * (more + 0.4 * _noise(rng, 4))
            for rater, more in (("a", -0.7), ("b", 0), ("c", 0.7))
        }
        texture, size = ("solid", "faint")[is_faint], ("small", "large")[is_large]
        attributes = {"texture": texture, "size": size, "blur": blur, "contrast": contrast}
        cases.append((image, masks, attributes | {"group": f"{size} {texture}"}, split))
    return cases


def digits(folder: Path, count: int) -> list:
    """Morpho-MNIST, with two synthetic raters who cut each digit at a share of its peak."""
    raw = gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes())
    images = np.frombuffer(raw, np.uint8, offset=16).reshape(-1, 28, 28)[:count]
    with (folder / "t10k-morpho.csv").open() as file:
        rows = [{k: row[k] for k in ("thickness", "intensity")} for row in csv.DictReader(file)]
    return [
        (image, {"a": image > 0.4 * image.max(), "b": image > 0.6 * image.max()}, row, "train")
        for image, row in zip(images, rows, strict=False)
    ]


def thickness_and_intensity(image: np.ndarray) -> tuple[float, float]:
    """From the pixels, as Castro et al. define them, at four times the resolution."""
    fine = ndimage.zoom(image.astype(float), 4, order=3, grid_mode=True, mode="grid-constant")
    axis, distance = medial_axis(fine > fine.max() / 2, return_distance=True, rng=0)
    return distance[axis].mean() / 2, float(np.median(image[image > image.max() / 2]))
