"""How well a rater is learnt from five cases, scored on other cases.

    python benchmarks/adapt.py phantoms OUT
    python benchmarks/adapt.py brain brain_growth_alpha.pkl OUT
    python benchmarks/adapt.py lidc MODEL LIDC-IDRI-slices

The first two train a model without each rater in OUT, unless it is there already. A figure is a
mean over several choices of the five cases, with an interval over the scored patients. "Code only"
is the plain alternative: the nearest rater's code in the prompt block, tuned on the same cases.
"""

import argparse
import copy
import json
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

import diffoseg
from diffoseg import Model
from diffoseg.adaptation.examples import Example, example_of
from diffoseg.data import write_phantoms
from diffoseg.data.case import Case
from diffoseg.data.cohort import open_data
from diffoseg.data.phantoms import RATERS, make_phantom
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.inferers.regions import window_around
from diffoseg.inferers.tiling import pad_to
from diffoseg.inferers.windows import encode_planes
from diffoseg.io.writing import write_volume
from diffoseg.named_raters.prompt import Prompt
from diffoseg.training.objective import draw_targets
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import seeded

NEW = "new"
SHAPE = (48, 48)
CODE_STEPS = 200
SMALLEST_GAP = 0.02


def with_vessels(mask: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Also whatever within 4 pixels is connected to the nodule and nearly as bright."""
    if not mask.any():
        return mask
    return ndimage.binary_dilation(mask, iterations=4, mask=image > 0.6 * image[mask].mean())


CHANGES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "wider": lambda mask, _: ndimage.binary_dilation(mask, iterations=2),
    "shifted": lambda mask, _: np.roll(mask, (2, -2), (0, 1)),
    "smoothed": lambda mask, _: ndimage.gaussian_filter(mask.astype(float), 2) > 0.5,
    "vessels": with_vessels,
}


def dice(mask: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(mask) + np.count_nonzero(truth)
    return 2 * np.count_nonzero(np.logical_and(mask, truth)) / total if total else 1.0


def drawn(model: Model, rater: str, cases: Sequence[Case]) -> list:
    masks = (model.segment_case(case, rater=rater).numpy() for case in cases)
    return [dice(mask, case.masks[NEW]) for mask, case in zip(masks, cases, strict=True)]


def adapted(model: Model, five: Sequence[Case], iterations: int) -> tuple[Prompt, dict]:
    """Through files and `diffoseg.adapt`, as a user would."""
    with tempfile.TemporaryDirectory() as name:
        data, run = Path(name, "data"), Path(name, "run")
        for number, case in enumerate(five):
            write_volume(data / f"case{number}/image", case.image, case.geometry, np.float32)
            write_volume(
                data / f"case{number}/{NEW}", case.masks[NEW][None], case.geometry, np.uint8
            )
        started = time.process_time()
        result = diffoseg.adapt(model, data, rater=NEW, out=run, iterations=iterations)
        report = json.loads((run / "adaptation.json").read_text())
        report["seconds"] = time.process_time() - started
        report["bytes"] = max(file.stat().st_size for file in (run / "models/raters").iterdir())
        return result.adapted[NEW], report


def with_tuned_code(model: Model, rater: str, five: Sequence[Case]) -> Model:
    """A copy in which the code of `rater`, and nothing else, has learnt the five cases."""
    tuned, spec = copy.deepcopy(model), model.spec
    network, windows = tuned.network.requires_grad_(False).cpu(), []
    for case in five:
        image = model.prepare(case).inputs
        _, features = encode_planes(network, image[None])
        truth = resample_masks(torch.from_numpy(case.stack([NEW], (0, 1))), image.shape[1:])
        truth = pad_to(truth, features.shape[2:])[0]
        if window := window_around((network.candidates(features)[0] | (truth > 0)).numpy()):
            raters = torch.full(
                (1, len(model.raters), *truth[window].shape), MISSING, dtype=torch.int8
            )
            raters[0, model.raters.index(rater)] = truth[window]
            windows.append((features[:, :, *window], raters))
    codes = network.get_parameter("prompt_block.codes").requires_grad_()
    optimiser, generator = torch.optim.Adam([codes], 0.05), seeded("code")
    for step in range(CODE_STEPS):
        features, raters = windows[step % len(windows)]
        optimiser.zero_grad()
        network.training_output(
            features, draw_targets(raters, spec.config, spec.num_classes, 2, generator), 1
        ).loss.backward()
        optimiser.step()
    return tuned


class Trial:
    """One new rater: the Dice of each kind of prompt on each scored case."""

    def __init__(self, model: Model, cases: Sequence[Case], examples: Sequence[Example]) -> None:
        self.model, self.cases, self.examples = model, cases, examples
        self.known = {name: self.scored(prompt) for name, prompt in model.prompts.items()}
        self.dice: dict[str, list] = {"Unprompted": [self.scored(Prompt(None))]}
        self.reports: list[dict] = []

    def scored(self, prompt: Prompt) -> list[float]:
        """What `segment` would score, from outlines that were drawn once."""
        return [example.dice(prompt, self.model.grid) for example in self.examples]

    def run(self, choices: Sequence[Sequence[Case]], options: argparse.Namespace) -> None:
        for number, five in enumerate(choices):
            prompt, report = adapted(self.model, five, options.iterations)
            self.reports.append(report)
            scores = {"Nearest": self.known[report["nearest"]], "Adapted": self.scored(prompt)}
            if number < options.code_choices:
                tuned = with_tuned_code(self.model, report["nearest"], five)
                scores["Code only"] = drawn(tuned, report["nearest"], self.cases)
            seen = [case.patient in {own.patient for own in five} for case in self.cases]
            for kind, values in scores.items():
                self.dice.setdefault(kind, []).append(np.where(seen, np.nan, values))

    def row(self, name: str, low: str, high: str | None) -> dict[str, str]:
        """Each mean, the gain over `low`, and its share of the gap from there to `high`."""
        patients, kinds = [case.patient for case in self.cases], list(self.dice)
        table = np.stack([np.nanmean(self.dice[kind], 0) for kind in kinds], 1)
        means = Bootstrap(patients, table, np.ones_like(table))
        ours, base = kinds.index("Adapted"), kinds.index(low)
        row = {"Rater": name} | {kind: shown(means.estimate(n)) for n, kind in enumerate(kinds)}
        row["Gain"] = shown(means.difference(ours, base), sign="+")
        if high:
            gain, gap = (table[:, [n]] - table[:, [base]] for n in (ours, kinds.index(high)))
            share = (
                Bootstrap(patients, gain, gap).estimate(0) if gap.mean() > SMALLEST_GAP else None
            )
            row["Gap closed"] = shown(share, 2)
        each, reports = np.nanmean(self.dice["Adapted"], 1), self.reports
        return row | {
            "Worst and best choice": f"{each.min():.3f}, {each.max():.3f}",
            "Helped, refined": f"{sum(r['helped'] for r in reports)}, "
            f"{sum(r['prompt']['refiner'] for r in reports)} of {len(reports)}",
            "Most CPU seconds, bytes": f"{max(r['seconds'] for r in reports):.0f}, "
            f"{max(r['bytes'] for r in reports)}",
        }


def print_row(row: dict[str, str], *, first: bool) -> None:
    for cells in ([row.keys(), ["---"] * len(row)] if first else []) + [row.values()]:
        print("|", " | ".join(cells), "|", flush=True)


def by(rater: str, cases: Sequence[Case]) -> list[Case]:
    return [replace(case, masks={NEW: case.masks[rater]}) for case in cases]


def trial_on(model: Model, cases: Sequence[Case]) -> Trial:
    return Trial(model, cases, [example_of(case, NEW, model, 0) for case in cases])


def phantoms(options: argparse.Namespace) -> None:
    data = write_phantoms(options.out / "data", cases=300, shape=SHAPE, force=True)

    def trained(name: str, raters: Sequence[str]) -> Model:
        settings = {"data.raters": raters, "train.batch_size": 12, "train.stage2_share": 0.3}
        return diffoseg.train(
            data, options.out / name, iterations=600, resume=True, overrides=settings
        )

    scored = [make_phantom(n, seed=1, shape=SHAPE) for n in range(100)]
    pool = [make_phantom(n, seed=2, shape=SHAPE) for n in range(100, 100 + 5 * options.choices)]
    everyone = trained("all", RATERS)
    for rater in RATERS:
        model = trained(f"without-{rater}", [other for other in RATERS if other != rater])
        trial = trial_on(model, by(rater, scored))
        trial.run([by(rater, pool[n : n + 5]) for n in range(0, len(pool), 5)], options)
        trial.dice["Trained with"] = [drawn(everyone, rater, trial.cases)]
        print_row(trial.row(rater, "Unprompted", "Trained with"), first=rater == RATERS[0])


def brain(options: argparse.Namespace) -> None:
    raters = open_data(options.data).raters
    for rater in raters:
        settings = {"data.raters": [other for other in raters if other != rater], "data.fold": 0}
        run = options.out / f"without-{rater}"
        model = diffoseg.train(options.data, run, iterations=350, resume=True, overrides=settings)
        cohort = open_data(options.data, model.config.data.updated({"raters": ()}))
        pool, scored = (by(rater, [e.load() for e in cohort.select(s)]) for s in ("train", "test"))
        order = np.random.default_rng(0).permutation(len(pool))[: 5 * options.choices]
        trial = trial_on(model, scored)
        trial.run([[pool[n] for n in five] for five in order.reshape(-1, 5)], options)
        print_row(trial.row(rater, "Nearest", None), first=rater == raters[0])


def lidc(options: argparse.Namespace) -> None:
    model, random = diffoseg.load(options.model), np.random.default_rng(0)
    entries = open_data(options.data).select(options.split)
    patients = random.permutation(sorted({entry.patient for entry in entries}))
    slices = [random.permutation([e for e in entries if e.patient == p]) for p in patients]
    pool = by(options.rank, [own[0].load() for own in slices[: 5 * options.choices]])
    scored = [entry.load() for own in slices for entry in own[: options.slices]]
    scored = by(options.rank, scored)
    print(
        f"Scoring {len(scored)} slices of {len(slices)} patients, each unless it was learnt from."
    )
    examples = [example_of(case, NEW, model, 0) for case in scored]

    for name in options.changes:

        def applied(mask: torch.Tensor, example: Example, change=CHANGES[name]) -> np.ndarray:
            return change(mask.numpy() > 0, example.image[0].numpy() + 1).astype(np.uint8)

        def changed(case: Case, change=CHANGES[name]) -> Case:
            return replace(
                case, masks={NEW: change(case.masks[NEW] > 0, case.image[0]).astype(np.uint8)}
            )

        own = [replace(e, truth=torch.from_numpy(applied(e.truth, e))) for e in examples]
        trial = Trial(model, [changed(case) for case in scored], own)
        trial.run([list(map(changed, pool[n : n + 5])) for n in range(0, len(pool), 5)], options)
        best = max(trial.known, key=lambda rater: np.mean(trial.known[rater]))
        start = model.raters.index(best)
        trial.dice["Best prompt"] = [trial.known[best]]
        trial.dice["With the change"] = [
            [dice(applied(e.outlines[start].best(0), e), e.truth.numpy()) for e in own]
        ]
        row = trial.row(f"{name} (best: {best})", "Best prompt", "With the change")
        print_row(row, first=name == options.changes[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for run, paths, choices in (
        (phantoms, ["out"], 5),
        (brain, ["data", "out"], 3),
        (lidc, ["model", "data"], 5),
    ):
        command = commands.add_parser(run.__name__)
        for path in paths:
            command.add_argument(path, type=Path)
        command.add_argument("--iterations", type=int, default=800)
        command.add_argument("--choices", type=int, default=choices)
        command.add_argument("--code-choices", type=int, default=2)
        command.set_defaults(run=run)
    command.add_argument("--split", default="val")
    command.add_argument("--rank", default="rank4", help="Whose masks the changes are applied to.")
    command.add_argument("--slices", type=int, default=5, help="The most to score per patient.")
    command.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    options = parser.parse_args()
    if options.choices < 2 or options.code_choices == 1:
        parser.error("every case must be unseen in some choice, so one choice is too few")
    logging.getLogger("diffoseg").setLevel(logging.ERROR)
    options.run(options)
    print(f"{time.process_time() / 60:.1f} minutes of CPU.")


if __name__ == "__main__":
    main()
