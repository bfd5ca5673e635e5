"""Whether a generator's cases are right, and whether they help.

    python benchmarks/counterfactuals.py DATA OUT phantoms|digits|bias|lidc

DATA holds morpho-mnist/, LIDC-IDRI-slices/ and lidc-nodules.csv. What is finished in OUT is kept.
"""

import argparse
import csv
import logging
import resource
import time
from itertools import product
from pathlib import Path

import counterfactual_data as sets
import numpy as np

import diffoseg
from diffoseg.data.opening import open_data
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.utils.defaults import CONDITIONINGS, MODES


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def mean(values: list[float], digits: int = 2) -> str:
    column = np.reshape(values, (-1, 1))
    patients = list(map(str, range(len(values))))
    return shown(Bootstrap(patients, column, np.ones_like(column)).estimate(0), digits)


def pairs(folder: Path) -> list:
    """Each made case, its source, and the attributes that the table gives that."""
    entries = {entry.id: entry for entry in open_data(folder).entries}
    made = [(entry, entries[entry.source]) for entry in entries.values() if entry.source]
    return [(own.load(), source.load(), source.attributes) for own, source in made]


def generator(data: Path, table: Path, out: Path, causes: list[str], **budget: float) -> Path:
    settings = {"data.attributes": table}
    return diffoseg.generator(data, out, causes=causes, overrides=settings, resume=True, **budget)


def phantoms(_: Path, out: Path) -> None:
    table = sets.save(data := out / "sized", sets.sized(400, seed=1))
    made_by = generator(data, table, out / "sized-generator", ["size:brightness"], minutes=4)
    row("Radius asked for", "Its error, pixels", "Brightness's error", "Unedited")
    for size in (4, 6.5, 9):
        diffoseg.augment(made_by, data, more := out / f"sized-{size}", do={"size": size}, count=120)
        errors = []
        for made, source, old in pairs(more):
            change = sets.brightness_of(size) - sets.brightness_of(float(old["size"]))
            found = [np.median(case.image[0][case.masks["a"] > 0]) for case in (made, source)]
            radius = np.sqrt(made.masks["b"].sum() / np.pi)
            errors.append([radius - size, *(np.array(found) - float(old["brightness"]) - change)])
        row(size, *map(mean, np.abs(errors).T))


def digits(data: Path, out: Path) -> None:
    table = sets.save(folder := out / "digits", sets.digits(data / "morpho-mnist", 1000))
    graphs = {"": "thickness:intensity", ", arrow reversed": "intensity:thickness"}
    row("Set", "Conditioning", "Thickness after", "Its change", "Intensity after", "Its change")
    for (note, arrow), (name, value) in product(
        graphs.items(), {"thickness": 3.5, "intensity": 220}.items()
    ):
        made_by = generator(folder, table, out / arrow.replace(":", "-"), [arrow], minutes=1.5)
        for conditioning in CONDITIONINGS[: 1 if note else None]:
            more = out / f"{made_by.name}-{name}-{conditioning}"
            diffoseg.augment(
                made_by, folder, more, do={name: value}, count=100, conditioning=conditioning
            )
            cases = (case for pair in pairs(more) for case in pair[:2])
            found = np.array([sets.thickness_and_intensity(case.image[0]) for case in cases])
            after, change = found[::2].T, (found[::2] - found[1::2]).T
            cells = [mean(own[n], 2 - 2 * n) for n in (0, 1) for own in (after, change)]
            row(f"{name} {value}", conditioning + note, *cells)


def scored(data: Path, tested: Path, table: Path, out: Path, settings: dict, **budget) -> None:
    """Stage I alone, which is all that GED depends on."""
    if not (out / "scores.json").exists():
        run = out.with_name(f"{out.name}-run")
        model = diffoseg.train(data, run, stage=1, overrides=settings, resume=True, **budget)
        diffoseg.evaluate(
            model, tested, out=out, split="test", overrides={"data.attributes": table}
        )


def by_group(runs: dict[str, list[Path]], attribute: str, against: str) -> None:
    """GED in all cases and in each group, and its paired difference from the run `against`."""
    for name, folders in runs.items():
        own = diffoseg.compare(runs[against], folders, measures=["ged"])["runs"][1]
        split = own["groups"][attribute]
        parts = {"all": own} | {k: v for k, v in split["values"].items() if v["patients"] > 1}
        if name == next(iter(runs)):
            row("GED", *parts, "Gap")
        row(
            name,
            *(shown(part["metrics"]["ged"]) for part in parts.values()),
            shown(split["gap"]["ged"]),
        )
        if name != against:
            row(
                f"... minus {against}",
                *(shown(p["differences"]["ged"], sign="+") for p in parts.values()),
                "",
            )


def bias(_: Path, out: Path, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    """Each seed has other training phantoms. All are tested on the same ones."""
    tested = sets.biased(seed=9, training=0, tested=120)
    causes = ["size:blur", "texture:blur", "texture:contrast"]
    runs: dict[str, list[Path]] = {}
    for seed, known in product(seeds, (1, 0.1)):
        folder = out / f"bias-{seed}-{known}"
        cases = [*tested, *sets.biased(seed, tested=0)[:-10]]
        table, data = sets.save(folder / "data", cases, known), folder / "data"
        made_by = generator(data, table, folder / "generator", causes, iterations=1000, seed=seed)
        balance = {"data.attributes": table, "train.balance": "size,texture"}
        # The longer run has the time of the generator and of `augment` too.
        rows = {"no remedy": (data, {}, 300)} if known == 1 else {}
        if known == 1:  # What no remedy can be expected to beat.
            fair = [(*case[:3], "train") for case in sets.biased(seed, 0, 300)[10:]]
            sets.save(folder / "unbiased", [*tested, *fair])
            rows["real cases with no bias"] = folder / "unbiased", {}, 300
        rows[f"train.balance, {known:.0%} known"] = data, balance, 300
        rows[f"the same at equal time, {known:.0%} known"] = data, balance, 1000
        for how in product(CONDITIONINGS, MODES):
            more = folder / "-".join(how)
            choice = dict(zip(("conditioning", "mode"), how, strict=True))
            if not (more / "report.html").exists():
                diffoseg.augment(made_by, data, more, balance="size,texture", seed=seed, **choice)
            rows[f"{' '.join(how)}, {known:.0%} known"] = more, {}, 300
        for name, (own, settings, count) in rows.items():
            runs.setdefault(name, []).append(scores := folder / f"scores of {name}")
            settings = settings | {"train.batch_size": 8}
            scored(own, data, table, scores, settings, iterations=count, seed=seed)
    for known in ("100%", "10%"):
        chosen = {name: own for name, own in runs.items() if "%" not in name or known in name}
        for against in ("train.balance", "the same at equal time"):
            by_group(chosen, "group", f"{against}, {known} known")


def lidc(data: Path, out: Path, minutes: float = 9) -> None:
    """Each remedy has the same minutes, of which `generator` and `augment` use some."""
    slices, table = data / "LIDC-IDRI-slices", data / "lidc-nodules.csv"
    causes = ["size:spiculation", "size:margin", "texture:margin", "spiculation:margin"]
    if not (spent := out / "lidc-seconds.txt").exists():
        started = time.monotonic()
        made_by = generator(slices, table, out / "lidc-generator", causes, minutes=0.3 * minutes)
        print(f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
        diffoseg.augment(made_by, slices, out / "lidc-more", balance="texture", count=3000)
        spent.write_text(str(time.monotonic() - started))
    left = minutes - float(spent.read_text()) / 60
    rows = {
        "no remedy": (slices, {}, minutes),
        "train.balance": (slices, {"data.attributes": table, "train.balance": "texture"}, minutes),
        f"causal edits, and {left:.1f} minutes of training": (out / "lidc-more", {}, left),
    }
    runs = {name: [out / f"lidc-{number}"] for number, name in enumerate(rows)}
    for name, (own, settings, budget) in rows.items():
        scored(own, slices, textures(table, out), runs[name][0], settings, minutes=budget)
    by_group(runs, "texture", "no remedy")


def textures(table: Path, out: Path) -> Path:
    """The readers' mean rating, under LIDC's three names."""
    with table.open() as file, (named := out / "textures.csv").open("w") as written:
        print("patient,nodule,texture", file=written)
        for own in csv.DictReader(file):
            rating = float(own["texture"])
            name = ("ground glass", "part solid", "solid")[(rating > 2) + (rating >= 4)]
            print(own["patient"], own["nodule"], name, sep=",", file=written)
    return named


if __name__ == "__main__":
    parts = {part.__name__: part for part in (phantoms, digits, bias, lidc)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    logging.getLogger("diffoseg").setLevel(logging.ERROR)
    for name in arguments.parts:
        parts[name](arguments.data, arguments.out)
