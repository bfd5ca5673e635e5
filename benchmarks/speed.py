"""Time per 128 x 128 slice for 16 masks: a trained model against the paper's network.

    python benchmarks/speed.py RUN LIDC_SLICES [--full]

The model is timed through `sample`, on ten whole validation slices a call. The paper's network
runs through the same inferer in float32. Its time depends neither on its weights nor on the
step, so by default 10 of its 250 steps are timed on one slice and scaled. `--full` runs all 250.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import diffoseg
from diffoseg.data.cohort import open_data
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.schedules import TIMESTEPS
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.networks import build_network

SAMPLES, SLICES_PER_CALL, CALLS = 16, 10, 20


def seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work().cpu()
    return time.perf_counter() - start


def paper_masks(network: torch.nn.Module, image: torch.Tensor, steps: int) -> torch.Tensor:
    return CategoricalDiffusionInferer(CategoricalScheduler(), SAMPLES, steps)(image, network)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = diffoseg.load(arguments.run, device=arguments.device)
    entries = open_data(arguments.data).select("val")
    chosen = np.random.default_rng(0).choice(len(entries), (CALLS, SLICES_PER_CALL))
    batches = [np.stack([entries[index].load().image for index in row]) for row in chosen]
    model.sample(batches[0], SAMPLES)
    fast = [seconds(partial(model.sample, batch, SAMPLES)) / SLICES_PER_CALL for batch in batches]

    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0}
    network = build_network(kind="paper", width=16, readings=12, **sizes).eval()
    if arguments.device != "cpu":
        network.pixels_at_once *= 4  # All 16 masks in one call. On a CPU that takes twice as long.
    # Channels last is this network's fastest layout for sampling.
    network.to(arguments.device, memory_format=torch.channels_last)
    image = torch.tensor(batches[0][:1] / 127.5 - 1, dtype=torch.float32, device=arguments.device)
    paper_masks(network, image, 1)
    steps = TIMESTEPS if arguments.full else 10
    paper = seconds(partial(paper_masks, network, image, steps)) * TIMESTEPS / steps

    mean = statistics.mean(fast)
    print(f"{arguments.device}, {torch.get_num_threads()} threads, per slice for {SAMPLES} masks")
    print(f"model: {mean * 1e3:.1f} ms ({min(fast) * 1e3:.1f} to {max(fast) * 1e3:.1f} over calls)")
    print(f"paper: {paper:.0f} s ({steps} of {TIMESTEPS} steps timed)")
    print(f"ratio: {paper / mean:,.0f} ({paper / max(fast):,.0f} to {paper / min(fast):,.0f})")


if __name__ == "__main__":
    main()
