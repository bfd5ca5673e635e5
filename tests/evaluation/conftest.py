import csv
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import diffoseg
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom, write_phantoms
from diffoseg.io.writing import write_mask
from diffoseg.utils.files import safe_name


def save_png(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(values, np.uint8)).save(path)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a small run's time, and has its own tests."""
    monkeypatch.setattr("diffoseg.scoring.results.scores_page", lambda *_: "")


@pytest.fixture
def no_pictures(monkeypatch):
    """For a test that reads the report's text alone."""
    for name in ("render", "as_png", "as_file"):
        monkeypatch.setattr(f"diffoseg.report.pages.{name}", lambda *_, **__: b"")


@pytest.fixture(scope="session")
def predict():
    """Save `masks(case)`, a dict of masks by file name, for the cases of a data set."""

    def save(data, out, masks, split=None):
        for entry in open_data(data).select(split):
            case = entry.load()
            for name, mask in masks(case).items():
                write_mask(out / entry.id / name, mask, case.geometry)
        return out

    return save


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """14 phantoms: 10 train, 2 val and 2 test."""
    return write_phantoms(tmp_path_factory.mktemp("data") / "phantoms", cases=14, shape=(32, 32))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A scored table of three-class PNG cases with awkward names, sites and a missing rater."""
    root = tmp_path_factory.mktemp("study")
    names = ["=1+1", "<img src=x onerror=alert(1)>", r"$\bad{$", "né 王"]
    rows = [("case", "patient", "image", "rater", "mask", "site")]
    samples, raters = [], []
    for index in range(12):
        case, phantom = f"-case{index}", make_phantom(index, shape=(24, 30), num_classes=3)
        masks = np.stack(list(phantom.masks.values())).astype(np.int8)
        site, shift = (("@north", 0), ("<b>south</b>", 3))[index // 6]
        drawn = np.stack([np.roll(masks[i % 4], shift + i % 2, 1) for i in range(10)])
        save_png(root / f"files/{index}.png", 200 * phantom.image[0].clip(0, 1))
        for number, (name, mask) in enumerate(zip(names, masks, strict=True)):
            save_png(
                root / "masks" / case / f"rater_{safe_name(name)}.png",
                5 * mask,
            )
            if (index, number) == (4, 1):
                mask[:] = -1
                continue
            save_png(root / f"files/{index}-{number}.png", 5 * mask)
            files = (f"files/{index}.png", name, f"files/{index}-{number}.png")
            rows.append((case, f"+p{index}", *files, site))
        for number, mask in enumerate(drawn):
            save_png(root / "masks" / case / f"sample_{number}.png", 5 * mask)
        samples.append(drawn)
        raters.append(masks)
    with (root / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    scores = diffoseg.score(root / "masks", root / "table.csv", out=root / "out")
    return SimpleNamespace(
        root=root, names=names, scores=scores, samples=np.stack(samples), raters=np.stack(raters)
    )
