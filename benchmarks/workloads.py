"""What speed.py times. It runs on earlier releases too, so it keeps to what they have."""

import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import pydicom
import torch
from monai.data.utils import dense_patch_slices
from monai.networks.nets import BasicUNet
from pydicom.uid import generate_uid
from torch.utils._python_dispatch import TorchDispatchMode

import diffoseg
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom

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
    model, pixels = diffoseg.load(run), open_data(data).select("val")[0].load().image
    pixels = np.tile(pixels, (1, 2, int(times) // 2)) if int(times) > 1 else pixels
    return median_of(lambda: model.sample(pixels[None]), 5)


def ged(run: str, data: str, where: str = "default") -> dict:
    """On the validation images, denoising by default only where a rater might mark something."""
    model, scores = diffoseg.load(run), []
    if where == "everywhere":
        model.network.candidates = lambda features: torch.ones_like(features[:, 0], dtype=bool)
    for case in (entry.load() for entry in open_data(data).select("val")):
        raters = np.stack(list(case.masks.values()))[None] > 0
        scores.append(float(diffoseg.metrics.ged(model.sample(case.image[None]), raters)))
    return {"ged": statistics.mean(scores), "cases": len(scores)}


def unet(*sides: str) -> dict:
    """A volume is timed on one window, times as many as MONAI's default overlap needs."""
    shape, count = tuple(map(int, sides)), 1
    if len(shape) == 3:
        shape, count = WINDOW, len(dense_patch_slices(shape, WINDOW, [72] * 3))
    network, inputs = BasicUNet(len(shape), 1, 2).eval(), torch.randn(1, 1, *shape)
    with torch.inference_mode():
        return {"seconds": count * median_of(lambda: network(inputs), 3)["seconds"]}


def train_volume(run: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        data = diffoseg.data.write_phantoms(Path(folder, "data"), cases=60, shape=(32, 32, 32))
        # Scaled by its own deviation, a scan of mostly background would look like no phantom.
        settings = {"spatial_dims": 3, "normalisation": "8-bit", "window": (0, 1)}
        diffoseg.train(data, run, iterations=400, overrides={"input": settings})
    return {}


def volume(run: str) -> dict:
    """Ten phantoms in the background of one."""
    model = diffoseg.load(run)
    lesions = [make_phantom(1000 + index, shape=(32, 32, 32)).image for index in range(10)]
    scan = np.pad(lesions[0][:, :3], [(0, 0), (0, 297), (0, 480), (0, 480)], mode="symmetric")
    for index, lesion in enumerate(lesions):
        corner = (25 * index + 20, 45 * index + 30, 135 * index % 450 + 15)
        scan[:, *(slice(start, start + 32) for start in corner)] = lesion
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


def train(data: str, minutes: str) -> dict:
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        model = diffoseg.train(data, run, stage=1, minutes=float(minutes))
        seconds = time.perf_counter() - start
    cases = [entry.load() for entry in open_data(data).select("val")]
    samples = model.sample(np.stack([case.image for case in cases]))
    raters = np.stack([list(case.masks.values()) for case in cases]) > 0
    return {
        "seconds": seconds,
        "ged": float(diffoseg.metrics.ged(samples, raters).mean()),
    }


def _slices(data: str, count: int) -> np.ndarray:
    entries = open_data(data).select("val")
    chosen = np.random.default_rng(0).choice(len(entries), count, replace=False)
    return np.stack([entries[index].load().image for index in chosen])


def slice_(data: str) -> dict:
    model, batches = diffoseg.load("lidc"), np.split(_slices(data, 200), 20)
    return {"seconds": median_of(lambda: list(map(model.sample, batches)), 3)["seconds"] / 200}


def paper() -> dict:
    """Its time depends neither on its weights nor on the step. Channels last is its fastest."""
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0, "readings": 12}
    network = diffoseg.networks.build_network(kind="paper", width=16, **sizes).eval()
    network.to(memory_format=torch.channels_last)
    scheduler, inputs = diffoseg.diffusion.CategoricalScheduler(), torch.zeros(1, 1, 128, 128)
    inferer = diffoseg.inferers.CategoricalDiffusionInferer(scheduler, 16, 10)
    inferer.replace(steps=1)(inputs, network)
    return {"seconds": 25 * median_of(lambda: inferer(inputs, network), 1)["seconds"]}


def operations(data: str) -> dict:
    """Views are left out, because they start nothing on a device."""
    model, images, seen = diffoseg.load("lidc"), _slices(data, 64), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(not function.is_view)
            return function(*args, **(kwargs or {}))

    model.sample(images[:1])
    with Counting():
        model.sample(images)
    return {"operations": math.fsum(seen) / len(images)}


if __name__ == "__main__":
    result, name, *arguments = sys.argv[1:]
    work = slice_ if name == "slice" else globals()[name]
    Path(result).write_text(json.dumps(work(*arguments)))
