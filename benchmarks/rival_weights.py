"""Each rival's main loss weight, at three values ten times apart.

    python benchmarks/rival_weights.py DATA OUT [--iterations 400] [--cases LIST]

Only validation patients are scored. Runs that are already scored are kept.
"""

import argparse
import json
from pathlib import Path

import diffoseg

WEIGHTS = {
    "ssn": (1, 10, 100),
    "phiseg": (0.1, 1, 10),
    "d-persona": (0.2, 2, 20),
    "pionono": (0.001, 0.01, 0.1),
    "cm-pixel": (0.01, 0.1, 1),
}
MEASURES = ("ged", "soft_dice", "rater_dice")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--cases", type=Path)
    arguments = parser.parse_args()
    data = arguments.data
    cases = {"data.cases": str(arguments.cases)} if arguments.cases else {}
    print("| Preset | Weight | GED | Soft Dice | Rater Dice |\n|---|---|---|---|---|")
    for preset, weights in WEIGHTS.items():
        for weight in weights:
            folder = arguments.out / f"{preset}-{weight}"
            run, scores = folder / "run", folder / "scores"
            if not (scores / "scores.json").exists():
                model = diffoseg.train(
                    data,
                    run,
                    preset=preset,
                    iterations=arguments.iterations,
                    overrides={"network.loss_weight": weight, **cases},
                    resume=run.exists(),
                )
                diffoseg.evaluate(model, data, out=scores, split="val", force=True)
            metrics = json.loads((scores / "scores.json").read_bytes())["metrics"]
            figures = (f"{metrics[name]['mean']:.3f}" for name in MEASURES)
            print(f"| `{preset}` | {weight} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()
