"""How long users wait, each beside its baseline in the same run.

    python benchmarks/speed.py DATA OUT [ROW ...] [--release COMMIT]

DATA holds LIDC-IDRI-slices/, lidc-dicom/ and named-raters/. The rows are image, volume, click,
evaluate, training, slice and operations. Each measurement has a process of its own, for its peak
memory. The models that `image` and `volume` need are trained into OUT once. The release
runs in this environment, so install what it needs too: 3a57f42 needs charset-normalizer.
"""

import argparse
import json
import math
import statistics
import subprocess
from functools import cached_property
from pathlib import Path

from processes import timed

ROOT, WORK = Path(__file__).resolve().parents[1], Path(__file__).resolve().with_name("workloads.py")


class Rows:
    def __init__(self, data: Path, out: Path, release: str) -> None:
        self.data, self.out, self.release = data.resolve(), out.resolve(), release
        self.slices = self.data / "LIDC-IDRI-slices"
        self.out.mkdir(parents=True, exist_ok=True)

    @cached_property
    def earlier(self) -> Path:
        if not (folder := self.out / self.release).exists():
            subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
            subprocess.run(["git", "-C", folder, "checkout", "--quiet", self.release], check=True)
        return folder

    def work(self, name: str, *arguments: object, source: Path = ROOT) -> dict:
        result = self.out / "result.json"
        _, peak = timed(WORK, result, name, *arguments, source=source)
        return json.loads(result.read_bytes()) | {"peak": peak}

    def both(self, name: str, *arguments: object) -> tuple[dict, dict]:
        return self.work(name, *arguments), self.work(name, *arguments, source=self.earlier)

    def image(self) -> None:
        cases, run = self.data / "named-raters/cfos", self.out / "cfos"
        old = self.out / f"cfos-{self.release}"
        for folder, source in ((run, ROOT), (old, self.earlier)):
            if not folder.exists():
                timed(
                    "-m", "diffoseg", "train", cases, "--out", folder, "--minutes", 2, source=source
                )
        ours, unet = self.work("image", run, cases, 1), self.work("unet", 1024, 1024)
        line("16 masks of a 1024 x 1024 cFOS image", ours, "One pass of `BasicUNet`", unet)
        larger = self.work("image", run, cases, 10)
        line("The same at ten times the pixels", larger, "The row above", ours)
        own, everywhere = (self.work("ged", run, cases, how) for how in ("default", "everywhere"))
        theirs = self.work("ged", old, cases, source=self.earlier)
        for name, other in (("Denoising everywhere", everywhere), (self.release, theirs)):
            cells = f"{own['ged']:.4f} | | {name} | {other['ged']:.4f}"
            print(f"| GED on {own['cases']} cFOS validation images | {cells} | |", flush=True)

    def volume(self) -> None:
        if not (run := self.out / "volume").exists():
            self.work("train_volume", run)
        ours, unet = self.work("volume", run), self.work("unet", 300, 512, 512)
        line("16 masks of 512 x 512 x 300, 3-D model", ours, "A sliding-window pass", unet)

    def click(self) -> None:
        scan, long = self.data / "lidc-dicom/LIDC-IDRI-0003", self.out / "long-scan"
        if not long.exists():
            self.work("long_scan", scan, long)
        for name, folder in (("of 31 slices", scan), ("of 300 slices", long)):
            options = ("--at", "23.5,-47.6,-172.2", "--out", self.out / "click", "--force")
            predict = ("-m", "diffoseg", "predict", "lidc", folder, *options)
            turns = [(timed(*predict), timed("-c", "import monai")) for _ in range(5)]
            ours, monai = (
                {"seconds": statistics.median(t for t, _ in own), "peak": own[0][1]}
                for own in zip(*turns, strict=True)
            )
            line(f"`predict --at` on a DICOM folder {name}", ours, "`import monai`", monai)

    def evaluate(self) -> None:
        ours, theirs = self.both("evaluate", self.slices)
        name = f"`evaluate` on LIDC's validation patients, GED {ours['ged']:.3f}"
        line(name, ours, f"{self.release}, GED {theirs['ged']:.3f}", theirs)

    def training(self, goal: float = 0.22) -> None:
        """The learning rate follows the budget, so each budget is a run of its own."""
        found = []
        for source in (ROOT, self.earlier):
            runs = [self.work("train", self.slices, 2, source=source)]
            while runs[-1]["ged"] > goal and len(runs) < 4:
                runs.append(self.work("train", self.slices, 2 * 2 ** len(runs), source=source))
            before, last = (runs * 2)[-2:]
            gain = before["ged"] - last["ged"]
            halvings = min((goal - last["ged"]) / gain, 1) if gain > 0 else 0
            seconds = last["seconds"] / 2**halvings if last["ged"] <= goal else math.inf
            found.append(last | {"seconds": seconds, "geds": [round(r["ged"], 3) for r in runs]})
        name = f"Training to GED {goal}: {found[0]['geds']} from two minutes, doubling"
        line(name, found[0], f"{self.release}: {found[1]['geds']}", found[1])

    def slice(self) -> None:
        ours, theirs = self.both("slice", self.slices)
        line("16 masks of a LIDC slice, ten slices a call", ours, self.release, theirs)
        line("The same", ours, "`paper` at 250 steps, scaled from 10", self.work("paper"))

    def operations(self) -> None:
        ours, theirs = (each["operations"] for each in self.both("operations", self.slices))
        print(
            f"| Operations per image, 64 at once | {ours:.0f} | | {self.release} | {theirs:.0f} | |"
        )


def line(name: str, ours: dict, baseline: str, theirs: dict) -> None:
    own, other = ours["seconds"], theirs["seconds"]
    cells = (
        name,
        f"{own:.3g}",
        f"{ours['peak']:.2f}",
        baseline,
        f"{other:.3g}",
        f"{own / other:.3g}",
    )
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    every = ["image", "volume", "click", "evaluate", "training", "slice", "operations"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", default=every)
    parser.add_argument("--release", default="3a57f42")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(every):
        parser.error(f"there is no row {unknown.pop()}")
    rows = Rows(arguments.data, arguments.out, arguments.release)
    print("| Work | Seconds | Peak GB | Baseline | Its seconds | Ratio |\n" + "|---" * 6 + "|")
    for name in arguments.rows:
        getattr(rows, name)()


if __name__ == "__main__":
    main()
