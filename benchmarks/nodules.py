"""`measure`: how its ranges, growth and warnings hold up.

    python benchmarks/nodules.py MODEL DATA coverage growth real_growth vessels robustness speed

DATA holds lidc-dicom/, LIDC-IDRI-slices/ and lidc-nodules.csv. These use test patients, and the two
real scans, which are validation patients.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from clicks import header, line
from nodule_data import (
    CHANGES,
    Nodule,
    reconstructed,
    rescanned,
    scan_nodules,
    stacked_nodules,
    vessel_points,
    with_lung_beyond,
)
from processes import timed
from scipy.stats import binomtest

import diffoseg
from diffoseg.data.case import Case
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.nodules.growth import RESIDUAL, Comparison, Growth, Measured
from diffoseg.nodules.measuring import (
    Measurement,
    Volume,
)
from diffoseg.nodules.points import point_at

# How the later scan is reconstructed, and the true ratio of volumes.
SCENARIOS = (
    *(("None", truth) for truth in (1.25, 2)),
    *((change, 1) for change in CHANGES),
    ("Slices of 5 mm and a smooth kernel", 2),
)


def measured(model: diffoseg.Model, scan: Case, index: np.ndarray) -> Measurement:
    return Measurement(model, scan, point_at(scan, index))


def stacks(data: Path, split: str, every: int = 1):
    return map(with_lung_beyond, stacked_nodules(data, split, every))


def estimates(patients: list[str], totals: list, counts: list) -> list[str]:
    bootstrap = Bootstrap(patients, np.array(totals, float), np.array(counts, float))
    cells = []
    for column, is_log in enumerate((False, True, True, False, True)):
        figures = [bootstrap.estimate(column)[key] for key in ("mean", "low", "high")]
        cells.append("{:.2f} ({:.2f}, {:.2f})".format(*(np.exp(figures) if is_log else figures)))
    return cells


def coverage(model: diffoseg.Model, data: Path, split: str) -> None:
    rows, chances = [], []
    for nodule in stacks(data, split):
        found, readers = measured(model, nodule.scan, nodule.centre), nodule.volumes
        totals, counts = [0.0] * 5, [len(readers), 0, 0, len(readers), 0]
        if volume := found.volume:
            own = Volume.of(found.volumes, 1, 0, None)
            held = [((v.low <= readers) & (readers <= v.high)).sum() for v in (volume, own)]
            bias = volume.estimate / np.median(readers)
            widths = [np.log(each.high / each.low) for each in (volume, own)]
            totals = [held[0], widths[0], np.log(bias), held[1], widths[1]]
            counts = [len(readers), 1, 1, len(readers), 1]
            chances.append(
                (found.probability, len(readers) / 4, "likely a vessel" in found.warnings)
            )
        diameter = (6 * np.median(readers) / np.pi) ** (1 / 3)
        size = "Under 6 mm" if diameter < 6 else "6 to 10 mm" if diameter < 10 else "Over 10 mm"
        texture = (
            "Ground glass"
            if nodule.texture <= 2
            else "Part solid"
            if nodule.texture <= 4
            else "Solid"
        )
        large = {"Ground glass over 8 mm"} if nodule.texture <= 3 and diameter > 8 else set()
        rows.append(({"All", size, texture, *large}, nodule.patient, totals, counts))
    header(
        "Nodules",
        "n",
        "Coverage",
        "High over low",
        "Volume over the median reader's",
        "Not calibrated: coverage",
        "High over low",
    )
    for group in (
        "All",
        "Under 6 mm",
        "6 to 10 mm",
        "Over 10 mm",
        "Ground glass",
        "Ground glass over 8 mm",
        "Part solid",
        "Solid",
    ):
        own = [row[1:] for row in rows if group in row[0]]
        line(group, len(own), *estimates(*map(list, zip(*own, strict=True))))
    chance, share, vessel = np.array(chances).T
    print(f"\nFound {len(chance)} of {len(rows)}, and took {vessel.sum():.0f} for vessels.")
    header("Probability", "Nodules", "Mean", "Share of readers who outlined it")
    for low, high in ((0, 0.5), (0.5, 0.75), (0.75, 1)):
        own = (low < chance) & (chance <= high)
        line(f"{low} to {high}", own.sum(), f"{chance[own].mean():.2f}", f"{share[own].mean():.2f}")


def share(hits: int, total: int) -> str:
    low, high = binomtest(hits, total).proportion_ci(method="wilson")
    return f"{hits / total:.0%} ({low:.0%} to {high:.0%})"


def comparisons(model: diffoseg.Model, nodules: list[Nodule]) -> dict[tuple, list[tuple]]:
    """For each of `SCENARIOS`, each nodule's growth as the scans are, and its `Comparison`."""
    random, found = np.random.default_rng(1), {scenario: [] for scenario in SCENARIOS}

    def visit(scan: Case, index: np.ndarray) -> Measured | None:
        own = measured(model, scan, index)
        return own.volume and Measured(scan, own.middle, own.diameter, own.volume)

    for nodule in nodules:
        earlier = visit(*rescanned(nodule, 1, random))
        for change, truth in SCENARIOS if earlier else ():
            if later := visit(*reconstructed(*rescanned(nodule, truth, random), change, random)):
                plain = Growth.between(earlier.volume, later.volume)
                found[change, truth].append((plain, Comparison(model, earlier, later)))
    return found


def growth_table(found: dict[tuple, list[tuple]], residual: float = RESIDUAL) -> None:
    figures = ("Median ratio (least, greatest)", "The interval holds the truth")
    header(
        "Change", "True ratio", "Pairs", *figures, "It holds 1", *(f"Plain: {f}" for f in figures)
    )
    for (change, truth), pairs in found.items():
        matched = [growth for _, each in pairs if (growth := each.growth(residual))]
        cells = []
        for growths in (matched, [plain for plain, _ in pairs]):
            ratios = np.quantile([each.ratio for each in growths], [0.5, 0, 1])
            held = sum(each.low <= truth <= each.high for each in growths)
            cells += ["{:.2f} ({:.2f}, {:.2f})".format(*ratios), share(held, len(growths))]
        still = share(sum(each.low <= 1 <= each.high for each in matched), len(matched))
        line(change, truth, len(matched), *cells[:2], still, *cells[2:])


def growth(model: diffoseg.Model, data: Path, split: str) -> None:
    growth_table(comparisons(model, list(stacks(data, split, every=15))))


def real_growth(model: diffoseg.Model, data: Path, split: str) -> None:
    growth_table(comparisons(model, scan_nodules(data)))


def vessels(model: diffoseg.Model, data: Path, split: str) -> None:
    found = [measured(model, *point) for point in vessel_points(scan_nodules(data), 100, seed=0)]
    outlined = [each for each in found if each.volume]
    silent = sum("likely a vessel" not in each.warnings for each in outlined)
    header("Points on vessels", "Outlined", "Outlined and not called a vessel")
    line(len(found), share(len(outlined), len(found)), share(silent, len(found)))


def robustness(model: diffoseg.Model, data: Path, split: str) -> None:
    header("Nodule", "Readers, mm^3", "Measured", "Metal", "Bone", "Contrast", "Warnings")
    for nodule in scan_nodules(data):
        scan, clean, changes = nodule.scan, measured(model, nodule.scan, nodule.centre), []
        _, row, column = nodule.centre.astype(int)
        row -= int(np.sign(row - 256) * 40 / scan.geometry.spacing[1])
        for density, half in ((8000, 1), (1500, 4), (400, 4)):
            image = scan.image.copy()
            image[..., row - half : row + half + 1, column - half : column + half + 1] = density
            found = measured(model, replace(scan, image=image), nodule.centre)
            changes.append(f"{found.volume.estimate / clean.volume.estimate - 1:+.1%}")
        readers, volume = ", ".join(f"{v:.0f}" for v in sorted(nodule.volumes)), clean.volume
        figures = f"{volume.estimate:.0f} ({volume.low:.0f} to {volume.high:.0f})"
        line(nodule.name, readers, figures, *changes, "; ".join(clean.warnings))


def speed(model: diffoseg.Model, data: Path, split: str) -> None:
    nodules = [nodule for nodule in scan_nodules(data) if len(nodule.volumes) == 4][::-1]
    scan = (data / "lidc-dicom" / nodules[0].patient).resolve()
    header("Points", "Seconds", "Each further point, over the first", "Peak GB")
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 10, 200):
            points = (point_at(n.scan, n.centre) for n in (nodules * count)[:count])
            table = Path(folder, f"{count}.csv")
            table.write_text(
                "scan,x,y,z\n" + "".join(f"{scan},{x},{y},{z}\n" for x, y, z in points)
            )
            seconds, peak = timed(
                "-m", "diffoseg", "measure", model.path, table, "--out", table.with_suffix("")
            )
            if count == 1:
                first = seconds
            further = f"{(seconds - first) / (count - 1) / first:.3f}" if count > 1 else ""
            line(count, f"{seconds:.1f}", further, f"{peak:.2f}")


def main() -> None:
    jobs = (coverage, growth, real_growth, vessels, robustness, speed)
    parts = {job.__name__: job for job in jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    model = diffoseg.load(arguments.model)
    for part in arguments.parts:
        parts[part](model, arguments.data, arguments.split)


if __name__ == "__main__":
    main()
