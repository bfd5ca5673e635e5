"""The paper's ablations on the fast network, each with three seeds, on the validation patients.

    python benchmarks/ablations.py DATA OUT [--iterations 500] [--batch-size 16] [--every 2]

Each variant trains Stage I for --iterations, or Stage II for half as many on the default's
Stage I. The data is prepared once and shared by forked workers. Finished parts in OUT are kept.
"""

import argparse
import multiprocessing
import os
from pathlib import Path

import numpy as np
import torch

from diffoseg import Model, metrics
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import preset_config
from diffoseg.data.cohort import open_data
from diffoseg.data.validation.survey import survey
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.networks import build_network
from diffoseg.training.budget import Budget
from diffoseg.training.cache import CaseCache
from diffoseg.training.derived_settings import derive_spec
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.devices import choose_device
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.files import atomic, write_text
from diffoseg.utils.tables import as_markdown

SEEDS = (0, 1, 2)
SETTINGS = {
    "network.spotter": False,
    "prompts.given": False,
    "diffusion.lowest_level": 0.05,
    # So that the drawn targets alone say how often a mask is empty.
    "train.miss_weight": 0,
}
DEFAULT = "consensus.law=subset"
PANELS = (
    DEFAULT,
    "consensus.law=single",
    "consensus.law=full",
    "consensus.law=dirichlet",
    "consensus.hardening=per-pixel",
    "consensus.hardening=truncated",
)
PROMPTS = tuple(f"prompts.conditioning={way}" for way in ("block", "one-hot", "both"))
STEPS = tuple(f"steps={count}" for count in (5, 1, 2, 3, 10, 50, 250))
# 250 steps on every case would take longer than all the training.
CASES_PER_STEPS_CASE = 4
TITLES = {"ged": "GED", "hm_iou": "HM-IoU", "pieces": "Pieces", "rater_dice": "Rater Dice"}


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.out, self.iterations = arguments.out, arguments.iterations
        self.device = arguments.device
        cohort = open_data(arguments.data)
        config = preset_config("fast").updated(
            SETTINGS | {"train.batch_size": arguments.batch_size}
        )
        self.spec = derive_spec(config, cohort, survey(cohort))
        self.store = CaseCache(cohort.select("train"), self.spec, self.out, float("inf"))
        self.cases = [entry.load() for entry in cohort.select("val")[:: arguments.every]]

    def model(self, variant: str, seed: int) -> Model:
        key, value = variant.split("=")
        config = self.spec.config.updated({key: value, "seed": seed})
        spec, prompts = ModelSpec(config, self.spec.fingerprint), variant in PROMPTS
        network = build_network(**spec.network_arguments(prompts=prompts), seed=seed)
        weights = self.out / f"{variant}-{seed}.pt"
        if not weights.exists():
            if prompts:
                network.load_state_dict(self.model(DEFAULT, seed).network.state_dict(), False)
            budget = Budget(self.iterations // 2 if prompts else self.iterations, 0)
            context = DistributedContext(choose_device(self.device))
            trainer = MultiRaterTrainer()
            trainer.prepare_stage(network, self.store, spec, budget, context)
            trainer.run_stage()
            with atomic(weights) as scratch:
                torch.save(trainer.average.network.state_dict(), scratch)
        network.load_state_dict(torch.load(weights, "cpu", weights_only=True))
        network.place(torch.device("cpu"))
        return Model(network, spec, self.out, frozenset())

    def cases_for(self, variant: str) -> list:
        return self.cases[:: CASES_PER_STEPS_CASE if variant in STEPS else 1]

    def scores(self, variant: str, seed: int) -> dict[str, np.ndarray]:
        """Each measure's value on each case, NaN where it is undefined."""
        path = self.out / f"{variant}-{seed}.npz"
        if not path.exists():
            model = self.model(DEFAULT if variant in STEPS else variant, seed)
            steps = int(variant.split("=")[1]) if variant in STEPS else None
            rows = [measure(model, case, steps, seed) for case in self.cases_for(variant)]
            with atomic(path) as scratch:
                np.savez(scratch, **{name: [row[name] for row in rows] for name in rows[0]})
            print(f"Done: {variant}, seed {seed}", flush=True)
        return dict(np.load(path))

    def table(self, variants: tuple[str, ...]) -> str:
        """Means over the seeds, and the first measure's paired difference from the first row."""
        runs = [[self.scores(variant, seed) for seed in SEEDS] for variant in variants]
        names = list(runs[0][0])
        # (cases, variants * measures, seeds)
        values = np.array([[run[n] for run in row] for row in runs for n in names]).transpose(
            2, 0, 1
        )
        patients = [case.patient for case in self.cases_for(variants[0])]
        bootstrap = Bootstrap(patients, np.nansum(values, 2), (~np.isnan(values)).sum(2))
        first = TITLES[names[0]]
        rows = [["", first, "Against the first row", "Seeds", *(TITLES[n] for n in names[1:])]]
        for column, variant in zip(range(0, values.shape[1], len(names)), variants, strict=True):
            means = [shown(bootstrap.estimate(column + k)) for k in range(len(names))]
            difference = shown(bootstrap.difference(column, 0), 3, "+") if column else ""
            by_seed = values[:, column].mean(0)
            seeds = f"{by_seed.min():.3f} to {by_seed.max():.3f}"
            rows.append([variant, means[0], difference, seeds, *means[1:]])
        return as_markdown(rows)


def measure(model: Model, case, steps: int | None, seed: int) -> dict[str, float]:
    raters = case.stack(model.spec.fingerprint.raters, model.labels)[None]
    classes = {"num_classes": len(model.labels)}
    if model.raters:
        masks = torch.stack([model.segment_case(case, rater=r, seed=seed) for r in model.raters])
        return {"rater_dice": float(metrics.rater_dice(masks[None], raters, **classes).nanmean())}
    samples = model.sample_case(case, num_samples=16, steps=steps, seed=seed)[None]
    return {
        "ged": float(metrics.ged(samples, raters, **classes)),
        "hm_iou": float(metrics.hm_iou(samples, raters, **classes)),
        "pieces": float(metrics.pieces(samples, **classes).nanmean()),
    }


def work(job: tuple[str, int]) -> None:
    study.scores(*job)


def train_default(seed: int) -> None:
    study.model(DEFAULT, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--iterations", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--every", type=int, default=2, help="Score every nth validation case.")
    parser.add_argument("--jobs", type=int, default=1, help="Workers, of one CPU thread each.")
    parser.add_argument("--device", help="For training. Sampling is on the CPU.")
    arguments = parser.parse_args()
    # A worker cannot use CUDA or threads if this process has.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.set_num_threads(1)
    study = Study(arguments)
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        defaults = pool.map_async(train_default, SEEDS, 1)
        others = pool.map_async(work, [(v, seed) for v in PANELS[1:] for seed in SEEDS], 1)
        defaults.get()
        pool.map(work, [(v, seed) for v in (*PROMPTS, *STEPS[::-1], DEFAULT) for seed in SEEDS], 1)
        others.get()
    tables = "\n".join(study.table(variants) for variants in (PANELS, PROMPTS, STEPS))
    write_text(arguments.out / "ablations.md", tables)
    print(tables)
