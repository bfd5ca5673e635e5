"""`predict --at`: clicks on nodules, beside them and in clear lung.

    python benchmarks/clicks.py MODEL DATA [scans] [inside] [clear] [stacks] [--points N]

DATA holds lidc-dicom/ and LIDC-IDRI-slices/. Only validation patients are read. The baseline is
the same model without the rules that follow a lesion: it draws every slice near the click.
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from nodule_data import Nodule, lung_voxels, scan_nodules, stacked_nodules, within
from scipy import ndimage
from scipy.stats import binomtest

import diffoseg
from diffoseg.data.case import Case
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.nodules.measuring import Measurement
from diffoseg.nodules.outlining import Outliner
from diffoseg.nodules.points import point_at
from diffoseg.transforms.lesion_crops import Crops
from diffoseg.utils.defaults import NUM_SAMPLES

# In millimetres.
SHIFT, AWAY, CLEAR, BASELINE_DEPTH = 2.0, 3.0, 20.0, 20.0


def with_rules(model: diffoseg.Model, scan: Case, index: np.ndarray, seed: int) -> tuple:
    return Outliner(model, scan, point_at(scan, index)).sample(NUM_SAMPLES, seed=seed)


def without_rules(model: diffoseg.Model, scan: Case, index: np.ndarray, seed: int) -> tuple:
    crops = Crops(scan, model.spec.fingerprint)
    at, *centre = np.rint(crops.working_index(index)).astype(int)
    depth = round(BASELINE_DEPTH / crops.spacing[0])
    slices = range(max(at - depth, 0), min(at + depth + 1, crops.slices))
    samples = model.sample(crops.cut(slices, centre)[None], seed=seed)[0].numpy()
    return crops.on_scan(samples, (slices.start, *crops.corner(centre)))


METHODS = {"`--at`": with_rules, "Baseline": without_rules}


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    print()
    line(*names)
    print("|---" * len(names) + "|")


def consensus(scan: Case, box: tuple, samples: np.ndarray) -> np.ndarray:
    """The majority of the samples that are not empty."""
    whole = np.zeros(scan.image.shape[1:], bool)
    marking = samples[samples.any((1, 2, 3))]
    if len(marking):
        whole[box] = marking.mean(0) >= 0.5
    return whole


def dice(first: np.ndarray, second: np.ndarray) -> float:
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else 1.0


def shifted(nodule: Nodule, direction: np.ndarray) -> np.ndarray:
    step = SHIFT * direction / np.linalg.norm(direction) / nodule.scan.geometry.spacing
    return np.clip(nodule.centre + step, 0, np.subtract(nodule.readers.shape[1:], 1))


def at_home(nodule: Nodule, nodules: Iterable[Nodule]) -> np.ndarray:
    """Where a mask is not away: near any reader's outline, or in a nodule that touches it."""
    near = within(nodule.readers.any(0), nodule.scan, AWAY)
    others = [other.readers.any(0) for other in nodules if other.scan is nodule.scan]
    return np.any([near, *(other for other in others if (other & near).any())], 0)


def scans(model: diffoseg.Model, data: Path, methods: Sequence[str]) -> None:
    nodules = scan_nodules(data)
    header("Nodule", "Readers", "Method", "Dice", "Share away", "Agreement 2 mm off, least of 6")
    for nodule in nodules:
        scan, readers = nodule.scan, np.count_nonzero(nodule.readers.any((1, 2, 3)))
        allowed = at_home(nodule, nodules)
        for name in methods if readers > 1 else ():
            clicks = [nodule.centre, *(shifted(nodule, d) for d in [*np.eye(3), *-np.eye(3)])]
            mask, *others = (consensus(scan, *METHODS[name](model, scan, c, 0)) for c in clicks)
            away = np.count_nonzero(mask & ~allowed) / max(np.count_nonzero(mask), 1)
            least = min(dice(mask, other) for other in others)
            overlap = dice(mask, nodule.majority)
            line(nodule.name, readers, name, f"{overlap:.2f}", f"{away:.1%}", f"{least:.2f}")


def inside(model: diffoseg.Model, data: Path, count: int = 24) -> None:
    """Seeded clicks on voxels that two readers marked, or the only one."""
    header("Nodule", "Clicks", "The same volume and range as from its centre", "The others")
    for nodule in scan_nodules(data):
        scan = nodule.scan
        voxels = np.argwhere(nodule.readers.sum(0) >= min(len(nodule.volumes), 2))
        chosen = voxels[np.random.default_rng(0).choice(len(voxels), count, replace=False)]
        points = (point_at(scan, c) for c in (nodule.centre, *chosen))
        first, *found = (Measurement(model, scan, each).volume for each in points)
        others = [each and round(each.estimate) for each in found if each != first]
        line(nodule.name, count, count - len(others), others)


def lung_points(nodules: list[Nodule], count: int) -> list[tuple[Case, np.ndarray]]:
    pools = [(scan, np.argwhere(lungs)) for scan, lungs in lung_voxels(nodules, CLEAR)]
    random = np.random.default_rng(0)
    turns = (pools[number % len(pools)] for number in range(count))
    return [(scan, pool[random.integers(len(pool))]) for scan, pool in turns]


def clear(model: diffoseg.Model, data: Path, methods: Sequence[str], count: int) -> None:
    points = lung_points(scan_nodules(data), count)
    header("Method", "Points", "Most samples empty", "Every sample empty")
    for name in methods:
        # The baseline draws some 25 slices at every point, so it gets fewer.
        chosen = points if name == "`--at`" else points[:20]
        drawn = (METHODS[name](model, scan, index, 0)[1] for scan, index in chosen)
        empty = np.array([(each.mean(0).max() < 0.5, not each.any()) for each in drawn])
        for number in sorted({20, len(chosen)}):
            cells = []
            for total in empty[:number].sum(0):
                low, high = binomtest(total, number).proportion_ci(method="wilson")
                cells.append(f"{total} ({low:.0%} to {high:.0%})")
            line(name, number, *cells)


def stacks(model: diffoseg.Model, data: Path, methods: Sequence[str]) -> None:
    random, rows, patients = np.random.default_rng(0), [], []
    for seed, nodule in enumerate(stacked_nodules(data)):
        scan, row = nodule.scan, {}
        readers, aside = nodule.volumes, shifted(nodule, random.normal(size=3))
        agreed = int(np.count_nonzero(readers) >= 3)
        for name in methods:
            (box, samples), other = (
                METHODS[name](model, scan, click, seed) for click in (nodule.centre, aside)
            )
            mask, off = consensus(scan, box, samples), consensus(scan, *other)
            pieces = [ndimage.label(sample)[1] for sample in samples if sample.any()]
            values = {
                "3+ readers: consensus not empty": mask.any(),
                "3+ readers: Dice": dice(mask, nodule.majority),
                "3+ readers: Dice, 2 mm off": dice(off, nodule.majority),
                "3+ readers: agreement of the two clicks": dice(mask, off),
            }
            measures = {key: (agreed * value, agreed) for key, value in values.items()}
            measures["nodules that any sample outlines"] = (samples.any(), 1)
            measures["pieces per sample"] = (sum(pieces), len(pieces))
            row |= {(name, key): value for key, value in measures.items()}
        rows.append(row)
        patients.append(nodule.patient)
    table = np.array([list(row.values()) for row in rows], float)
    bootstrap = Bootstrap(patients, table[..., 0], table[..., 1])
    cells, counts = {}, {}
    for column, (name, key) in enumerate(rows[0]):
        cells[name, key] = "{mean:.2f} ({low:.2f}, {high:.2f})".format(**bootstrap.estimate(column))
        counts.setdefault(key, f"{table[:, column, 1].sum():.0f}")
    names = list(methods)
    header(f"{len(rows)} nodules of {len(set(patients))} patients", "n", *names)
    for key, count in counts.items():
        line(key[0].upper() + key[1:], count, *(cells.get((name, key), "") for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["scans", "clear", "stacks"])
    parser.add_argument("--points", type=int, default=300)
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    model, data = diffoseg.load(arguments.model), arguments.data
    methods = ["`--at`"] if arguments.no_baseline else list(METHODS)
    parts = {
        "scans": lambda: scans(model, data, methods),
        "inside": lambda: inside(model, data),
        "clear": lambda: clear(model, data, methods, arguments.points),
        "stacks": lambda: stacks(model, data, methods),
    }
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
