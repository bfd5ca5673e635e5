"""A cross-rater study to copy: does training on the consensus beat training on single raters?

    python examples/cross_rater_study.py DATA OUT --folds 4 --minutes 20

Each method is trained and scored on every fold. The folds are pooled, and the methods are compared
case by case. Change METHODS to ask another question.
"""

import argparse
from pathlib import Path

import diffoseg

# The first is the baseline.
METHODS = {
    "single-raters": {"consensus.law": "single"},
    "consensus": {"consensus.law": "subset"},
}


def study(data: Path, out: Path, folds: int, **budget: float | None) -> None:
    for method, settings in METHODS.items():
        for fold in range(folds):
            name = Path(method, f"fold{fold}")
            overrides = {**settings, "data.folds": folds, "data.fold": fold}
            model = diffoseg.train(data, out=out / "runs" / name, overrides=overrides, **budget)
            # The model remembers its fold, so this scores the patients that it has not seen.
            diffoseg.evaluate(model, data, out=out / "scores" / name)

    # A folder above several scored runs pools them.
    result = diffoseg.compare(*(out / "scores" / m for m in METHODS), out=out / "table.md")
    for run in result["runs"][1:]:
        for measure, difference in run["differences"].items():
            print(f"{run['name']}, {measure}: {difference['mean']:+.3f}, {difference['verdict']}")
    print(f"Table: {out / 'table.md'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--minutes", type=float, help="training time for each fold")
    parser.add_argument("--iterations", type=int, help="training iterations for each fold")
    try:
        study(**vars(parser.parse_args()))
    except diffoseg.DiffosegError as error:
        parser.exit(2, f"Error: {error}\n")
