"""Whether a blend's mask grows steadily from a tight rater to a generous one.

    python benchmarks/blends.py MODEL DATA TIGHT GENEROUS [--split val] [--cases 60]

The weight moves in eight steps. The baseline gives the network a mixture of the two prompts.
"""

import argparse
from pathlib import Path

import numpy as np

import diffoseg
from diffoseg import Model
from diffoseg.data.case import Case
from diffoseg.data.cohort import open_data
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.metrics.fusion import best_expected_dice

WEIGHTS = np.linspace(0, 1, 9)
SAMPLES = 4


def areas(model: Model, case: Case, blend: dict[str, float]) -> np.ndarray:
    """Ours and the baseline's: the best mask's area, then each sample's."""
    image = model.prepare(case)

    def mixed(count: int, stratified: bool) -> np.ndarray:
        inferer = model.inferer.replace(num_samples=count, seed=0)
        options = {"output_size": image.output_size, "stratified": stratified}
        return inferer(image.inputs[None], model.network, model.prompt_for(blend), **options)[
            0
        ].numpy()

    ours = [
        model.segment_case(case, rater=blend),
        *model.sample_case(case, num_samples=SAMPLES, rater=blend),
    ]
    theirs = [best_expected_dice(mixed(16, True), len(model.labels)), *mixed(SAMPLES, False)]
    return np.array([[np.count_nonzero(mask) for mask in masks] for masks in (ours, theirs)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("tight")
    parser.add_argument("generous")
    parser.add_argument("--split", default="val")
    parser.add_argument("--cases", type=int, default=60)
    options = parser.parse_args()
    model = diffoseg.load(options.model)
    entries = np.random.default_rng(0).permutation(open_data(options.data).select(options.split))
    entries = entries[: options.cases]
    blends = [{options.tight: 1 - weight, options.generous: weight} for weight in WEIGHTS]
    # (cases, weights, method, mask)
    sizes = np.array([[areas(model, e.load(), blend) for blend in blends] for e in entries])
    growth, steps = sizes[:, -1] - sizes[:, 0], np.diff(sizes, axis=1)
    grows = growth > 0
    measures = {
        "Never shrinks": (steps >= 0).all(1),
        "Largest step, of the growth": steps.max(1) / np.maximum(growth, 1),
    }
    print(f"{len(entries)} cases. The ends differ by growth in {grows[:, 0, 0].sum()} best masks.")
    for name, values in measures.items():
        for kind, masks in (("segment", slice(1)), ("sample", slice(1, None))):
            totals, counts = ((part * grows)[..., masks].sum(2) for part in (values, 1))
            shares = Bootstrap([entry.patient for entry in entries], totals, counts)
            ours, theirs = (shown(shares.estimate(column), 2) for column in (0, 1))
            print(f"{name}, {kind}: {ours}. With mixed prompts: {theirs}.")


if __name__ == "__main__":
    main()
