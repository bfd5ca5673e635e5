"""The default network against `unet` on real raters, by cross-validation at an equal budget.

    python benchmarks/named_raters.py DATA OUT [--minutes 4] [--folds 3]

Each fold trains with a seed of its own. Folds that are already scored are kept.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

import diffoseg
from diffoseg.report.comparison import summary

PRESETS = ("unet", "fast")
MEASURES = (
    *("ged", "rater_dice", "own_prompt_gain", "rater_object_f1", "rater_cl_dice"),
    *("pieces_of_raters", "empty_samples"),
)


def pieces_of_raters(samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
    joined = np.ones((3,) * (raters.ndim - 2))
    counts = [[ndimage.label(m, joined)[1] for m in case if m.max() > 0] for case in raters.numpy()]
    return torch.tensor([np.mean(each) for each in counts])


def empty_samples(samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
    return (samples.flatten(2).amax(2) == 0).float().mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--folds", type=int, default=3)
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    metrics = {metric.__name__: metric for metric in (pieces_of_raters, empty_samples)}
    for fold in range(arguments.folds):
        for preset in PRESETS:
            run, scores = out / "runs" / f"{preset}-fold{fold}", out / preset / f"fold{fold}"
            if (scores / "scores.json").exists():
                continue
            model = diffoseg.train(
                data,
                run,
                preset=preset,
                minutes=arguments.minutes,
                seed=fold,
                overrides={"data.fold": fold, "data.folds": arguments.folds},
                resume=run.exists(),
            )
            diffoseg.evaluate(model, data, out=scores, metrics=metrics, force=True)
    print(summary(diffoseg.compare(*(out / preset for preset in PRESETS), measures=MEASURES)))
    for preset in PRESETS:
        folds = [json.loads(path.read_bytes()) for path in (out / preset).glob("*/scores.json")]
        pieces = [fold["metrics"]["pieces"]["mean"] for fold in folds]
        print(f"{preset}: {np.average(pieces, weights=[f['cases'] for f in folds]):.2f} pieces")


if __name__ == "__main__":
    main()
