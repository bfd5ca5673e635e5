"""Raters who differ in independent ways, whose masks no level set of one map can give.

    python benchmarks/not_nested.py OUT [--iterations 600]

Four synthetic raters outline the lesion alone, with its halo, with its vessel, and with both.
"""

import argparse
from pathlib import Path

import diffoseg
from diffoseg.evaluation.measures import shown

RATERS = ("plain", "halo", "vessel", "halo-vessel")
MODELS = {
    "unet": ("unet", {}),
    "prob-unet": ("prob-unet", {}),
    "fast": ("fast", {}),
    "fast-subset": ("fast", {"consensus.law": "subset"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--raters", nargs="+", default=RATERS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    arguments = parser.parse_args()
    out = arguments.out
    data = diffoseg.data.write_phantoms(
        out / "data", cases=400, raters=arguments.raters, force=True
    )
    for name in arguments.models:
        preset, overrides = MODELS[name]
        model = diffoseg.train(
            data,
            out / name,
            preset=preset,
            stage=1,
            iterations=arguments.iterations,
            overrides=overrides | {"train.batch_size": 16},
            force=True,
        )
        scores = diffoseg.evaluate(model, data, out=out / f"{name}-scores", force=True)["metrics"]
        print(
            name, *(f"{key} {shown(scores[key], 4)}" for key in ("ged_unbiased", "ged", "hm_iou"))
        )


if __name__ == "__main__":
    main()
