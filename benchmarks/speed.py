"""How long users wait, and the peak memory, beside another revision in the same run.

    python benchmarks/speed.py DATA OUT [ROW ...] [--beside REVISION] [--turns 3]

DATA holds LIDC-IDRI-slices/, lidc-dicom/ and named-raters/. Each measurement has a process of its
own, and the two revisions take turns. The models that `image` and `volume` need are trained into
OUT once, by the other revision, so that both sample from the same weights.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median

from processes import timed

ROOT, WORK = Path(__file__).resolve().parents[1], Path(__file__).resolve().with_name("workloads.py")
ROWS = ("slice", "paper", "image", "volume", "click", "evaluate", "training")


class Rows:
    def __init__(self, data: Path, out: Path, beside: str | None, turns: int) -> None:
        self.data, self.out, self.turns = data.resolve(), out.resolve(), turns
        self.slices, self.sources = self.data / "LIDC-IDRI-slices", [ROOT]
        self.out.mkdir(parents=True, exist_ok=True)
        if beside:
            self.sources.append(folder := self.out / beside)
            if not folder.exists():
                subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
                subprocess.run(["git", "-C", folder, "checkout", "--quiet", beside], check=True)

    def work(self, source: Path, name: str, *arguments: object) -> dict:
        result = self.out / "result.json"
        _, peak = timed(WORK, result, name, *arguments, source=source)
        return json.loads(result.read_bytes()) | {"peak": peak}

    def row(self, title: str, measure: Callable[[Path], dict], sources: int = 2) -> None:
        turns = [[measure(source) for source in self.sources[:sources]] for _ in range(self.turns)]
        cells = [title]
        for own in zip(*turns, strict=True):
            ged = f" (GED {own[0]['ged']:.4f})" if "ged" in own[0] else ""
            cells.append(f"{median(each['seconds'] for each in own):.3g}{ged}")
            cells.append(f"{median(each['peak'] for each in own):.3f}")
        if len(turns[0]) > 1:
            ratios = [ours["seconds"] / theirs["seconds"] for ours, theirs in turns]
            cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print("|", " | ".join(cells), "|", flush=True)

    def workload(self, title: str, name: str, *arguments: object, sources: int = 2) -> None:
        self.row(title, lambda source: self.work(source, name, *arguments), sources)

    def trained(self, name: str, *arguments: object) -> Path:
        if not (run := self.out / name).exists():
            self.work(self.sources[-1], f"train_{name}", run, *arguments)
        return run

    def slice(self) -> None:
        self.workload("16 masks of a LIDC slice, ten slices a call", "slice", self.slices)

    def paper(self) -> None:
        self.workload("16 masks of a LIDC slice by `paper`, 250 steps scaled from 2", "paper")

    def image(self) -> None:
        cases = self.data / "named-raters/cfos"
        run = self.trained("image", cases)
        self.workload("16 masks of a 1024 x 1024 cFOS image", "image", run, cases, 1)
        self.workload("The same at ten times the pixels", "image", run, cases, 10)
        self.workload("One pass of `BasicUNet`, 1024 x 1024", "unet", 1024, 1024, sources=1)

    def volume(self) -> None:
        if not (scans := self.out / "scans").exists():
            self.work(ROOT, "whole_scans", self.data, scans)
        run = self.trained("volume", scans)
        self.workload("16 masks of a 512 x 512 x 300 CT, 3-D model", "volume", run, scans)
        self.workload("A sliding-window pass of `BasicUNet`", "unet", 300, 512, 512, sources=1)

    def click(self) -> None:
        scan, long = self.data / "lidc-dicom/LIDC-IDRI-0003", self.out / "long-scan"
        if not long.exists():
            self.work(ROOT, "long_scan", scan, long)

        def predict(source: Path) -> dict:
            out = self.out / f"click-{self.sources.index(source)}"
            options = ("--at", "23.5,-47.6,-172.2", "--out", out, "--force")
            found = timed("-m", "diffoseg", "predict", "lidc", long, *options, source=source)
            return dict(zip(("seconds", "peak"), found, strict=True))

        self.row("`predict --at` on a DICOM folder of 300 slices", predict)

    def evaluate(self) -> None:
        self.workload("`evaluate` on LIDC's validation patients", "evaluate", self.slices)

    def training(self) -> None:
        self.workload("`train` on LIDC for 100 iterations", "train", self.slices, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS, help=", ".join(ROWS))
    parser.add_argument("--beside", metavar="REVISION")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    rows = Rows(arguments.data, arguments.out, arguments.beside, arguments.turns)
    columns = ["Work", "Seconds", "Peak GB"]
    columns += ["Its seconds", "Its peak GB", "Ratio of times"] if arguments.beside else []
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in arguments.rows:
        getattr(rows, name)()


if __name__ == "__main__":
    main()
