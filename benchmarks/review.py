"""Bands, the reviewer and clicks, on the readers' masks of LIDC slices.

    python benchmarks/review.py MODEL DATA bands reviewer clicks volumes

DATA holds LIDC-IDRI-slices/ and lidc-nodules.csv. MODEL is calibrated on the validation patients,
and so is every baseline. The figures are of the test patients.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from clicks import header, line
from nodule_data import stacked_nodules, with_lung_beyond
from scipy import ndimage

import diffoseg
from diffoseg.bands import Bands, conformal_limit
from diffoseg.data.case import Case
from diffoseg.data.opening import open_data
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.io.regions import Region
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.reviewing import scorer
from diffoseg.reviewing.calibrate import Evidence
from diffoseg.reviewing.reference import largest_piece
from diffoseg.reviewing.reviewer import Reviewer, fitted_reviewer
from diffoseg.reviewing.spoiling import ERRORS
from diffoseg.reviewing.subjects import subjects_in
from diffoseg.utils.boxes import ball_radius

LEVEL, LEAST_PIXELS, NAMES = 0.9, 80, {"label_1": "label_1"}
SIZES = {"Under 30 pixels": 30, "30 to 80": 80, "80 to 250": 250, "Over 250": np.inf}
TEXTURES = {"Ground glass": 2, "Part solid": 4, "Solid": 5}
LOSSES = {
    "Margins alone": scorer.margin_loss,
    "Plain regression": torch.nn.functional.mse_loss,
}


@dataclass
class Slices:
    model: diffoseg.Model
    data: Path
    split: str

    def __post_init__(self) -> None:
        self.of = cache(self._of)

    def _of(self, split: str) -> list[Case]:
        return [entry.load() for entry in open_data(self.data / "LIDC-IDRI-slices").select(split)]


def masks_of(case: Case, least: int = 1) -> list[np.ndarray]:
    return [mask > 0 for mask in case.masks.values() if np.count_nonzero(mask) >= least]


def dice(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 2 * (first & second).sum((-2, -1)) / (first.sum((-2, -1)) + second.sum((-2, -1)))


def shown(rows: list[tuple[str, float]], style: str = "{:.0%}") -> str:
    """The mean of (patient, value) rows, with its interval."""
    patients, values = zip(*rows, strict=True)
    totals = np.array(values, float)[:, None]
    found = Bootstrap(patients, totals, np.ones_like(totals)).estimate(0)
    return "{} ({}, {})".format(*(style.format(found[key]) for key in ("mean", "low", "high")))


def holds(inner: np.ndarray, outer: np.ndarray, mask: np.ndarray) -> bool:
    return (mask & outer).sum() >= 0.95 * mask.sum() and (mask & inner).sum() >= 0.95 * inner.sum()


def bands(slices: Slices) -> None:
    with (slices.data / "lidc-nodules.csv").open() as file:
        texture = {
            f"{r['patient']}_{r['nodule']}": float(r["texture"]) for r in csv.DictReader(file)
        }
    held, areas = defaultdict(list), defaultdict(list)
    for case in slices.of(slices.split):
        samples = slices.model.sample(case.image[None], 64)[0].numpy()
        vote = samples[samples.any((1, 2))].mean(0) if samples.any() else samples[0]
        tight, wide = vote >= 0.95, vote >= 0.05
        each = {
            "Calibrated": [edge[0].numpy() > 0 for edge in slices.model.bands(case.image[None])],
            "The samples' 5% and 95% levels": (tight, wide),
            "Those, and a pixel each way": (
                ndimage.binary_erosion(tight),
                ndimage.binary_dilation(wide),
            ),
        }
        rating = texture.get(case.id.rpartition("_")[0], 5)
        for mask in masks_of(case):
            size = next(name for name, most in SIZES.items() if mask.sum() < most)
            look = next(name for name, most in TEXTURES.items() if rating <= most)
            for name, (inner, outer) in each.items():
                areas[name].append((outer & ~inner).sum() / mask.sum())
                for group in ("All", size, look):
                    held[name, group].append((case.patient, holds(inner, outer, mask)))
    header("Held", *areas)
    for group in ("All", *SIZES, *TEXTURES):
        line(group, *(shown(held[name, group]) for name in areas))
    line("Median area over the mask's", *(f"{np.median(own):.2f}" for own in areas.values()))


def spoilt(
    mask: np.ndarray, random: np.random.Generator, steps: Sequence[float] = (1, 1)
) -> dict[str, np.ndarray]:
    """By other code than the reviewer learnt from, in the order of ERRORS."""
    radius, angle = (
        ball_radius(mask.sum() * np.prod(steps), mask.ndim),
        random.uniform(0, 2 * np.pi),
    )
    way = np.array([0, np.sin(angle), np.cos(angle)][-mask.ndim :])
    depth = ndimage.distance_transform_edt(mask, steps)
    places = (np.moveaxis(np.indices(mask.shape), 0, -1) - np.argwhere(mask).mean(0)) * steps
    return {
        "Wider by half the radius": ndimage.distance_transform_edt(~mask, steps) <= radius / 2,
        "Cut to 60% of its depth": depth > 0.4 * depth.max(),
        "Moved by 0.6 radii": ndimage.shift(mask, np.rint(0.6 * radius * way / steps), order=0),
        "Half missing": mask & (places @ way > 0),
        "A lobe added": mask
        | (np.linalg.norm(places - 1.3 * radius * way, axis=-1) <= 0.7 * radius),
    }


def candidates(cases: list[Case], weak: diffoseg.Model) -> Iterator[tuple[Case, list[tuple]]]:
    """Each case with its outlines: their kind, the mask, the error that it has if any, and for how
    many masks it stands. One reader's mask is spoilt, and stands for all those of its slice."""
    random, by_id = np.random.default_rng(0), {case.id: case for case in cases}
    every = [(case.patient, mask) for case in cases for mask in masks_of(case, LEAST_PIXELS)]
    for case in cases:
        own = [("Real, of any size", mask, None, 1) for mask in masks_of(case)]
        if large := masks_of(case, LEAST_PIXELS):
            own += [("Real", mask, None, 1) for mask in large]
            kinds = spoilt(large[random.integers(len(large))], random).items()
            made = [(kind, mask, error) for (kind, mask), error in zip(kinds, ERRORS, strict=False)]
            others = [mask for patient, mask in every if patient != case.patient]
            made.append(("Another nodule's outline", others[random.integers(len(others))], None))
            made.append(
                ("A weak U-Net's mask", weak.segment(case.image[None])[0].numpy() > 0, None)
            )
            stem, _, number = case.id.rpartition("-")
            if (after := by_id.get(f"{stem}-{int(number) + 1}")) and masks_of(after):
                made.append(("The next slice's mask", masks_of(after)[-1], None))
            own += [(*each, len(large)) for each in made]
        yield case, own


def reviewer(slices: Slices) -> None:
    model, evidence = slices.model, Evidence(slices.model, NAMES, np.random.default_rng(0))
    calibration, nearest = model.outlines.of("2-D images"), []

    def panel_of(case: Case) -> tuple:
        panel = next(subjects_in(case, NAMES, model)).panel
        return panel, np.array(
            [np.zeros(panel.shape, bool), *(r.whole(panel.shape) for r in panel.regions)]
        )

    for case in slices.of("val"):
        evidence.add(case, len(slices.of("val")))
        if large := masks_of(case, LEAST_PIXELS):
            samples = panel_of(case)[1]
            nearest += [(1 - dice(samples, mask).max(), case.patient) for mask in large]
    limit = conformal_limit(*map(list, zip(*nearest, strict=True)), LEVEL)
    reviewers = {"`review`": Reviewer(calibration)}
    for name, loss in LOSSES.items():
        own = fitted_reviewer(evidence.readings, 0, loss)
        reviewers[name] = Reviewer(calibration.model_copy(update=own))
    with tempfile.TemporaryDirectory() as folder:
        few = Path(folder, "few.csv")
        few.write_text("case\n" + "".join(f"{case.id}\n" for case in slices.of("val")[::8]))
        settings = {
            "data.cases": str(few),
            "data.fold": 0,
            "network.width": 4,
            "input.views": False,
        }
        source = slices.data / "LIDC-IDRI-slices"
        weak = diffoseg.train(
            source, Path(folder, "run"), preset="unet", iterations=100, overrides=settings
        )
    flags, named = defaultdict(list), defaultdict(list)
    for case, outlines in candidates(slices.of(slices.split), weak):
        panel, samples = panel_of(case)
        for kind, mask, error, count in outlines:
            found = {
                name: each.sub_scores(panel, Region.of(mask), "label_1")
                for name, each in reviewers.items()
            }
            verdicts = {name: sum(scores.values()) > 1 for name, scores in found.items()}
            verdicts["Dice with the nearest sample"] = (
                not mask.any() or 1 - dice(samples, mask).max() > limit
            )
            for name, verdict in verdicts.items():
                for row in (kind, *["All five"] * bool(error)):
                    flags[row, name] += [(case.patient, verdict)] * count
            for name, scores in found.items() if error else ():
                named[name] += [(case.patient, max(scores, key=scores.get) == error)] * count
    header("Flagged", *verdicts)
    for row in dict.fromkeys(row for row, _ in flags):
        line(row, *(shown(flags[row, name]) for name in verdicts))
    line("The top sub-score names the error", *map(shown, named.values()), "")


def volumes(slices: Slices) -> None:
    """Each nodule's slices as a small scan. Each outline is sought as `review` would seek it."""
    model, random, rows = slices.model, np.random.default_rng(0), defaultdict(list)
    kind, areas = "3-D images at a point", []
    own, width = (
        Reviewer(model.outlines.of(kind)),
        model.outlines.band_width(kind, "label_1", LEVEL),
    )

    def subjects(scan: Case, masks: Sequence[np.ndarray]) -> Iterator:
        named = {str(number): mask.astype(np.uint8) for number, mask in enumerate(masks)}
        return subjects_in(replace(scan, masks=named), NAMES, model)

    for nodule in map(with_lung_beyond, stacked_nodules(slices.data, slices.split)):
        scan, patient = nodule.scan, nodule.patient
        for subject in subjects(scan, nodule.readers):
            panel = subject.panel
            inner, outer = (edge.whole(panel.shape) for edge in Bands(panel).at(width))
            for outline in (each for each in subject.outlines.values() if each.size):
                mask = outline.whole(panel.shape)
                rows["Held by the 90% band"].append((patient, holds(inner, outer, mask)))
                areas.append((outer & ~inner).sum() / outline.size)
                score = sum(own.sub_scores(panel, outline, "label_1").values())
                rows["Real outlines flagged"].append((patient, score > 1))
        large = [mask for mask in nodule.readers if mask.sum((1, 2)).max() >= LEAST_PIXELS]
        if not large:
            continue
        kinds = spoilt(large[random.integers(len(large))], random, scan.geometry.spacing)
        for (name, mask), error in zip(kinds.items(), ERRORS, strict=False):
            each = [
                own.sub_scores(s.panel, s.outlines["0"], "label_1") for s in subjects(scan, [mask])
            ]
            scores = max(each, key=lambda scores: sum(scores.values()))
            for row in ("Spoilt outlines flagged", name):
                rows[row].append((patient, sum(scores.values()) > 1))
            rows["The error is named"].append((patient, max(scores, key=scores.get) == error))
    header("Volumes", "Share")
    for name, values in rows.items():
        line(name, shown(values))
    line("The band's median volume over the mask's", f"{np.median(areas):.2f}")


def click(mask: np.ndarray, truth: np.ndarray, known: np.ndarray) -> None:
    """In the middle of the largest error."""
    error = max((largest_piece(truth & ~mask), largest_piece(mask & ~truth)), key=np.sum)
    if error.any():
        place = np.unravel_index(ndimage.distance_transform_edt(error).argmax(), error.shape)
        known[place] = truth[place]


def clicks(slices: Slices) -> None:
    model, random, scores = slices.model, np.random.default_rng(0), defaultdict(list)
    for case in slices.of(slices.split):
        if not (large := masks_of(case, LEAST_PIXELS)):
            continue
        truth, image = large[random.integers(len(large))], case.image[None]
        samples = model.sample(image, 64)[0].numpy()

        def obeying(known: np.ndarray, image: np.ndarray = image) -> np.ndarray:
            return model.segment(image, clicks=torch.from_numpy(known)[None])[0].numpy()

        def choosing(known: np.ndarray, samples: np.ndarray = samples) -> np.ndarray:
            agreed = (samples == known).sum((1, 2))
            return best_expected_dice(samples[agreed == agreed.max()], 2)

        for name, draw in (("`clicks=`", obeying), ("Choosing among 64 samples", choosing)):
            known = np.full(truth.shape, -1, np.int8)
            for count in range(4):
                mask = draw(known) > 0
                scores[name, count].append((case.patient, dice(mask, truth)))
                click(mask, truth, known)
    header("Dice with one reader", "No click", "1", "2", "3")
    for name in dict.fromkeys(name for name, _ in scores):
        line(name, *(shown(scores[name, count], "{:.3f}") for count in range(4)))


def main() -> None:
    parts = {job.__name__: job for job in (bands, reviewer, clicks, volumes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    slices = Slices(diffoseg.load(arguments.model), arguments.data, arguments.split)
    for part in arguments.parts:
        parts[part](slices)


if __name__ == "__main__":
    main()
