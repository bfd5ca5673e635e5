"""What speed.py times. It runs on earlier releases too, so it keeps to the public names."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import torch
from monai.data.utils import dense_patch_slices
from monai.networks.nets import BasicUNet
from pydicom.uid import generate_uid

import diffoseg
from diffoseg.data import MultiRaterDataset

WINDOW = (96, 96, 96)


def median_of(work: Callable[[], object], times: int) -> dict:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds)}


def image(run: str, data: str, times: str) -> dict:
    """`times` validation images side by side."""
    model, pixels = diffoseg.load(run), MultiRaterDataset(data, split="val")[0]["image"].numpy()
    pixels = np.tile(pixels, (1, 2, int(times) // 2)) if int(times) > 1 else pixels
    return median_of(lambda: model.sample(pixels[None]), 3)


def train_image(run: str, data: str) -> dict:
    diffoseg.train(data, run, iterations=300)
    return {}


def unet(*sides: str) -> dict:
    """A volume is timed on one window, times as many as MONAI's default overlap needs."""
    shape, count = tuple(map(int, sides)), 1
    if len(shape) == 3:
        shape, count = WINDOW, len(dense_patch_slices(shape, WINDOW, [72] * 3))
    network, inputs = BasicUNet(len(shape), 1, 2).eval(), torch.randn(1, 1, *shape)
    with torch.inference_mode():
        return {"seconds": count * median_of(lambda: network(inputs), 3)["seconds"]}


def whole_scans(data: str, out: str) -> dict:
    """The real scans with all of each reader's nodules. Only this revision runs it."""
    from nodule_data import scan_nodules

    nodules = scan_nodules(Path(data))
    patients = sorted({nodule.patient for nodule in nodules})
    for patient in patients:
        own = [nodule for nodule in nodules if nodule.patient == patient]
        masks, scan = np.any([nodule.readers for nodule in own], 0).astype("u1"), own[0].scan
        (folder := Path(out, patient)).mkdir(parents=True)
        arrays = {"image": scan.image[0]} | {f"reader{n}": mask for n, mask in enumerate(masks)}
        for name, array in arrays.items():
            nibabel.save(nibabel.Nifti1Image(array, scan.geometry.affine), folder / f"{name}.nii")
    Path(out, "splits.csv").write_text(
        "patient,split\n" + "".join(f"{p},train\n" for p in patients)
    )
    return {}


def train_volume(run: str, scans: str) -> dict:
    diffoseg.train(scans, run, iterations=400, overrides={"input.spatial_dims": 3})
    return {}


def volume(run: str, scans: str) -> dict:
    """A real scan's slices, repeated back and forth to 300, as voxels of the model's own size."""
    model, scan = diffoseg.load(run), MultiRaterDataset(scans, split="train")[0]["image"].numpy()
    sides = zip(scan.shape[1:], (300, 512, 512), strict=True)
    scan = np.pad(scan, [(0, 0), *((0, want - have) for have, want in sides)], mode="symmetric")
    return median_of(lambda: model.sample(scan[None]), 1)


def long_scan(series: str, out: str) -> dict:
    """The series carried on upwards to 300 slices, by going back and forth through it."""
    slices = [pydicom.dcmread(file) for file in Path(series).rglob("*.dcm")]
    slices.sort(key=lambda each: each.ImagePositionPatient[2])
    first, second = (float(each.ImagePositionPatient[2]) for each in slices[:2])
    Path(out).mkdir()
    for index, each in zip(range(300), cycle(slices + slices[::-1])):
        each.ImagePositionPatient[2] = round(first + index * (second - first), 3)
        each.InstanceNumber, each.SOPInstanceUID = index + 1, generate_uid()
        each.save_as(Path(out, f"{index:03d}.dcm"))
    return {}


def evaluate(data: str) -> dict:
    run, found = diffoseg.evaluate, {}
    with tempfile.TemporaryDirectory() as out:
        result = median_of(lambda: found.update(run("lidc", data, out=out, split="val")), 1)
    return result | {"ged": found["metrics"]["ged"]["mean"]}


def train(data: str, iterations: str) -> dict:
    with tempfile.TemporaryDirectory() as run:
        return median_of(partial(diffoseg.train, data, run, iterations=int(iterations)), 1)


def _slices(data: str, count: int) -> np.ndarray:
    items = MultiRaterDataset(data, split="val")
    chosen = np.random.default_rng(0).choice(len(items), count, replace=False)
    return np.stack([items[int(index)]["image"].numpy() for index in chosen])


def slice_(data: str) -> dict:
    model, batches = diffoseg.load("lidc"), np.split(_slices(data, 200), 20)
    return {"seconds": median_of(lambda: list(map(model.sample, batches)), 3)["seconds"] / 200}


def paper() -> dict:
    """Its time depends neither on its weights nor on the step. Channels last is its fastest."""
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0, "readings": 12}
    network = diffoseg.networks.build_network(kind="paper", width=16, **sizes).eval()
    network.to(memory_format=torch.channels_last)
    scheduler, inputs = diffoseg.diffusion.CategoricalScheduler(), torch.zeros(1, 1, 128, 128)
    inferer = diffoseg.inferers.CategoricalDiffusionInferer(scheduler, 16, 2)
    diffoseg.inferers.CategoricalDiffusionInferer(scheduler, 16, 1)(inputs, network)
    return {"seconds": 125 * median_of(lambda: inferer(inputs, network), 1)["seconds"]}


if __name__ == "__main__":
    result, name, *arguments = sys.argv[1:]
    work = slice_ if name == "slice" else globals()[name]
    Path(result).write_text(json.dumps(work(*arguments)))
