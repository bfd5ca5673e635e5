"""Training and sampling speed on a CUDA device, beside the same machine's CPU.

    python benchmarks/gpu.py

It needs no data: it trains on phantoms of LIDC's size. Without a GPU it says so and ends.
"""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events

import diffoseg
from diffoseg.data.phantoms import make_phantom, write_phantoms

SHAPE, WARMUP = (128, 128), 5
CENTRED = {"input.position": "centre", "train.patch_size": [48, 48], "train.batch_size": 128}
RUNS = [
    ("fast", "cpu", "float32", False, 4),
    ("fast", "cuda", "float32", False, 60),
    ("fast", "cuda", "bfloat16", False, 60),
    ("fast", "cuda", "bfloat16", True, 60),
    ("paper", "cuda", "float32", False, 30),
    ("paper", "cuda", "bfloat16", False, 30),
]


def timed_training(data: Path, out: Path, iterations: int, **options) -> float:
    """Seconds per iteration of Stage I, after a warm-up."""
    clock = []

    class Clock:
        def attach(self, engine):
            engine.add_event_handler(Events.ITERATION_COMPLETED, self.read)

        def read(self, engine):
            if engine.state.iteration in (WARMUP, WARMUP + iterations):
                torch.cuda.synchronize()
                clock.append(time.perf_counter())

    diffoseg.train(
        data, out, stage=1, iterations=WARMUP + iterations, handlers=[Clock()], **options
    )
    return (clock[1] - clock[0]) / iterations


def timed_sampling(run: Path, device: str, count: int) -> float:
    """Seconds per slice for 16 masks."""
    model = diffoseg.load(run, device=device)
    images = np.stack([make_phantom(index, seed=1, shape=SHAPE).image for index in range(count)])
    model.sample(images[:1], steps=2)
    times = []
    for image in images:
        start = time.perf_counter()
        model.sample(image[None])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    logging.getLogger("diffoseg").setLevel(logging.ERROR)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{torch.get_num_threads()} CPU threads")
    with tempfile.TemporaryDirectory() as scratch:
        data = write_phantoms(Path(scratch, "data"), cases=12, shape=SHAPE)
        for preset, device, precision, compiled, iterations in RUNS:
            settings = {"train.precision": precision, "train.compile": compiled}
            settings |= CENTRED if preset == "fast" else {}
            torch.cuda.reset_peak_memory_stats()
            options = {"preset": preset, "device": device, "overrides": settings, "force": True}
            seconds = timed_training(data, Path(scratch, preset), iterations, **options)
            memory = torch.cuda.max_memory_allocated() / 1e9
            name = f"{preset}, {device}, {precision}{', compiled' * compiled}"
            print(f"train {name}: {seconds * 1e3:.1f} ms an iteration, {memory:.2f} GB on the GPU")
        for preset, device, count in (
            ("fast", "cpu", 9),
            ("fast", "cuda", 9),
            ("paper", "cuda", 1),
        ):
            seconds = timed_sampling(Path(scratch, preset), device, count)
            print(f"sample {preset}, {device}: {seconds * 1e3:.1f} ms for 16 masks of a slice")


if __name__ == "__main__":
    main()
