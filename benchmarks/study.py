"""`raters` against the surface-distance package, and its doses against known ones.

    python benchmarks/study.py DATA speed memory analytic

DATA holds head-neck-oars/ and dose-dvh/.
"""

import argparse
import csv
import shutil
import tempfile
from pathlib import Path

from processes import timed

# The same pairs and the same measures of surfaces, with the reader that diffoseg uses.
BASELINE = """
import sys, pathlib, SimpleITK as sitk, surface_distance as package
for first in sorted(pathlib.Path(sys.argv[1]).glob("*/oncologist/*.nrrd")):
    images = [sitk.ReadImage(f) for f in (first, first.parents[1] / "radiographer" / first.name)]
    masks = [sitk.GetArrayViewFromImage(image) > 0 for image in images]
    if not (masks[0].any() and masks[1].any()):
        continue
    distances = package.compute_surface_distances(*masks, images[0].GetSpacing()[::-1])
    package.compute_dice_coefficient(*masks)
    package.compute_surface_dice_at_tolerance(distances, 2)
    package.compute_robust_hausdorff(distances, 95)
    package.compute_average_surface_distance(distances)
"""
METRICS = {"mean": "Dmean", "D99": "D99", "D95": "D95", "D5": "D5", "D1": "D1"}


def speed(data: Path, scratch: Path) -> None:
    scans = sorted(each for each in (data / "head-neck-oars").iterdir() if each.is_dir())
    study = ("-m", "diffoseg", "raters", "--force", "--out", scratch / "out")
    print("| Work | Seconds | Peak GB |\n|---|---|---|")
    for name, arguments in {
        f"`raters`, {len(scans)} scans": (*study, data / "head-neck-oars"),
        "The surface-distance package": ("-c", BASELINE, data / "head-neck-oars"),
    }.items():
        print("| {} | {:.0f} | {:.2f} |".format(name, *timed(*arguments)), flush=True)


def memory(data: Path, scratch: Path) -> None:
    """The same two scans, since the largest scan sets the peak."""
    scans = sorted(each for each in (data / "head-neck-oars").iterdir() if each.is_dir())[:2]
    for count in (2, 20):
        for number in range(count):
            shutil.copytree(scans[number % 2], scratch / f"{count}/p{number}")
        study = ("raters", scratch / str(count), "--force", "--out", scratch / "out")
        print(f"{count} patients: {timed('-m', 'diffoseg', *study)[1]:.2f} GB", flush=True)


def analytic_errors(source: Path, scratch: Path) -> dict[tuple[str, str, str], float]:
    """By object, gradient and metric, as a share of the analytic value."""
    import diffoseg

    with (source / "analytic.csv").open(encoding="utf-8-sig") as file:
        rows = {f"row{number}": row for number, row in enumerate(csv.DictReader(file))}
    for name, row in rows.items():
        gradient = "AntPost" if "AP" in row["Gradient direction"] else "SupInf"
        dose = f"doses/Linear_{gradient}_{row['Dose Voxel (mm)']}mm_Aligned.dcm"
        (folder := scratch / "objects" / name).mkdir(parents=True)
        shutil.copy(source / "structures" / f"{row['Structure name']}.dcm", folder / "nelms.dcm")
        shutil.copy(source / dose, folder / "dose.dcm")
    errors = {}
    for name, row in rows.items():
        out = scratch / "out" / name
        diffoseg.raters(scratch / "objects" / name, out=out, dose_metrics=["D5", "D1"])
        with (out / "dose.csv").open(encoding="utf-8") as file:
            (found,) = csv.DictReader(file)
        wanted = {key: float(row[column]) / 100 for key, column in METRICS.items()}
        for key, value in {"volume_cc": float(row["Total Volume (cc)"]), **wanted}.items():
            errors[row["Structure name"], row["Gradient direction"], key] = (
                float(found[key]) / value - 1
            )
    return errors


def analytic(data: Path, scratch: Path) -> None:
    errors = analytic_errors(data / "dose-dvh/nelms-analytic", scratch)
    misses = {key: error for key, error in errors.items() if abs(error) > 0.03}
    print(f"Within 3%: {len(errors) - len(misses)} of {len(errors)}.")
    for key, error in misses.items():
        print(*key, f"{error:+.1%}")


def main() -> None:
    parts = {job.__name__: job for job in (speed, memory, analytic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](arguments.data, Path(scratch))


if __name__ == "__main__":
    main()
