"""`measure`: the volumes of the lesions at a list of points, and their growth."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.bundle.pipeline import reading_options
from diffoseg.bundle.record import RECORD, WEIGHTS
from diffoseg.commands.case_results import CaseResults, write_outline
from diffoseg.commands.measurement_tables import FORMAT, MEASUREMENT, TABLES, Lesion, write_tables
from diffoseg.data.case import Case
from diffoseg.data.cohort import open_scan
from diffoseg.data.io import file_kind
from diffoseg.data.layouts.found import case_id, distinct
from diffoseg.data.listing import list_tree
from diffoseg.data.options import DataOptions
from diffoseg.data.point_lists import ListedPoint, read_points
from diffoseg.data.structures.writing import StructureWriter, check_format
from diffoseg.evaluation.report.overlay import BOLD, THIN, Outlines, draw_overlay
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.inference.point_prompts.measuring import VESSEL, Measurement, measure_lesion
from diffoseg.inference.point_prompts.outlining import Outliner, check_takes_points
from diffoseg.inference.point_prompts.sizes import in_words
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.ledger import digest
from diffoseg.utils.outputs import Output, ResultKind
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

MEASUREMENTS = ResultKind("measurements", lambda folder: [])
_LONGEST_FOLDER = 80


def measure(
    model: StrPath | Model,
    points: StrPath,
    out: StrPath,
    *,
    scans: StrPath | None = None,
    num_samples: int = 0,
    seed: int = SEED,
    format: str = "nifti",
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Measure the lesion at each point, and return the rows of measurements.csv.

    A point that cannot be measured does not stop the others. One error at the end lists all such.
    Called again with the same `out`, it keeps what is done and goes on.

    Args:
        points: A table with the columns scan, x, y and z (LPS millimetres), and optionally id,
            lesion and date. Or LUNA16's table, or 3D Slicer's markups.
        scans: The folder that the scans are in, if not the table's. For markups, their scan.
        num_samples: Also write this many independent samples of each lesion.
        seed: Of those samples. No measurement depends on it.
        format: Of the masks: "nifti", "seg", "rtstruct" or "slicer".
    """
    options = (scans, num_samples, seed, format, overrides, device, force)
    rows, _, problems = measure_points(model, points, out, *options)
    raise_all(problems)
    return rows


def measure_points(
    model: StrPath | Model,
    points: StrPath,
    out: StrPath,
    scans: StrPath | None,
    num_samples: int,
    seed: int,
    format: str,
    overrides: Overrides | None,
    device: DeviceName,
    force: bool,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[DiffosegError]]:
    """The rows of both tables, and what is wrong with single points."""
    check_format(format)
    count, seed = (
        whole_number("num_samples", num_samples, least=0),
        whole_number("seed", seed, least=0),
    )
    path = Path(points)
    listed = read_points(path, None if scans is None else Path(scans))
    loaded = load(model, device=device)
    check_takes_points(loaded)
    if loaded.calibration is None:
        log.warning(
            "this model's ranges are not calibrated, so they may hold under 90% of readers."
        )
    names = distinct([*TABLES, *(case_id(p.id[:_LONGEST_FOLDER]) for p in listed)])[len(TABLES) :]
    lesions = [Lesion(point, name) for point, name in zip(listed, names, strict=True)]
    measurer = _Measurer(loaded, reading_options(loaded.spec, overrides), format, count, seed)
    with Output(out, MEASUREMENTS, force=force) as output:
        output.protect([path], (point.scan for point in listed if point.scan))
        waiting = _resumed(output, lesions, measurer)
        for _ in progress(measurer.each(waiting, output), "Measuring", len(waiting)):
            pass
        with output.writing(*TABLES) as scratch:
            rows, growth = write_tables(scratch, lesions, [output.pending, output.folder], loaded)
    measured = sum(lesion.result is not None for lesion in lesions)
    warned = sum(bool(row["warning"]) for row in rows) - (len(rows) - measured)
    log.info(
        f"Measured {measured:,} of {counted(len(rows), 'point')}, {warned:,} with a warning. "
        f"Report: {Path(out) / 'report.html'}"
    )
    problems = [
        DiffosegError(f"{point.place} ({point.id}): {_whole(error)}", error.fix, path)
        for point in listed
        if (error := point.problem)
    ]
    return rows, growth, problems


def _whole(error: DiffosegError) -> str:
    return f"{error.path}: {error.cause}" if error.path else error.cause


@dataclass
class _Measurer:
    model: Model
    options: DataOptions
    format: str
    num_samples: int
    seed: int

    def __post_init__(self) -> None:
        self._model = [digest(self.model.path / name) for name in (WEIGHTS, RECORD)]
        self._stamps: dict[Path, list[int]] = {}

    def request(self, point: ListedPoint) -> dict[str, Any]:
        """All that a lesion's files depend on."""
        scan = point.scan or Path()
        if scan not in self._stamps:
            self._stamps[scan] = _stamp(scan)
        return {
            "diffoseg": __version__,
            "model": self._model,
            "scan": [scan.absolute().name, *self._stamps[scan]],
            "at": list(point.point),
            "settings": self.options.model_dump(mode="json", exclude_defaults=True),
            "masks": [self.format, self.num_samples, self.seed if self.num_samples else None],
        }

    def each(self, lesions: Sequence[Lesion], output: Output) -> Iterator[None]:
        by_scan = defaultdict(list)
        for lesion in lesions:
            by_scan[(lesion.listed.scan or Path()).resolve()].append(lesion)
        for own in by_scan.values():
            yield from self._one_scan(own, output)

    def _one_scan(self, lesions: list[Lesion], output: Output) -> Iterator[None]:
        unreadable: list[DiffosegError] = []
        with collect(unreadable):
            scan = self._read(lesions[0].listed.scan or Path())
            writer = StructureWriter(scan, self.format)
        for lesion in lesions:
            problems = unreadable[:1]
            if not problems:
                with collect(problems), output.writing(lesion.folder) as scratch:
                    lesion.result = self._write(
                        lesion.listed, scan, writer, scratch / lesion.folder
                    )
            if problems:
                lesion.listed.problem, lesion.result = problems[0], None
            yield

    def _read(self, path: Path) -> Case:
        scan = open_scan(path, self.options).load()
        if scan.image.ndim < 4:
            cause = "is one slice, which has no volume."
            raise DiffosegError(cause, "Name the whole scan, or use `predict --at`.", path)
        return scan

    def _write(
        self, point: ListedPoint, scan: Case, writer: StructureWriter, folder: Path
    ) -> dict[str, Any]:
        outliner = Outliner(self.model, scan, point.point)
        found = measure_lesion(self.model, scan, outliner)
        write_outline(writer, folder, found.outline, point.id)
        if self.num_samples:
            results = CaseResults(folder, scan, self.model, self.format, diameters=True)
            box, samples = outliner.sample(self.num_samples, None, None, self.seed, False)
            results.save_samples(samples, box)
            settings = {"at": list(point.point), "samples": self.num_samples, "seed": self.seed}
            results.save_summary(settings, lesion=found.summary())
        self._draw(found, scan, outliner.index, point.id, folder / "overlay.png")
        result = {
            "format": FORMAT,
            **found.summary(),
            "for_growth": found.volume and asdict(found.volume),
            "request": self.request(point),
        }
        write_json(folder / MEASUREMENT, result)
        return result

    def _draw(
        self, found: Measurement, scan: Case, index: np.ndarray, name: str, path: Path
    ) -> None:
        (box, panel), scans = found.panel, self.model.profile.scans
        marked = panel[panel.any((1, 2, 3))]
        ends = marked[[len(marked) // 10, -1 - len(marked) // 10]] if len(marked) else marked
        layers = [
            Outlines("A tight and a generous reader (model-made)", box, ends, THIN),
            Outlines("Measured outline", found.outline.box, found.outline.inside[None], BOLD, 2),
        ]
        caption = "\n".join(
            [in_words(found.summary()), *(f"Warning: {w}." for w in found.warnings)]
        )
        window = scans.display_window if scans else None
        draw_overlay(scan, index, layers, window, name, caption).save(path, compress_level=1)


def _stamp(scan: Path) -> list[int]:
    """Changes when a scan's files do, the pixels beside a header included."""
    if scan.is_dir():
        listing = list_tree(scan).items()
        files = [scan.joinpath(*parts, name) for parts, names in listing for name in names]
        files = [file for file in files if file_kind(file)]
    else:
        files = [scan, *map(scan.with_suffix, (".raw", ".zraw", ".img"))]
    stats = [file.stat() for file in files if file.is_file()]
    return [sum(s.st_size for s in stats), int(max((s.st_mtime for s in stats), default=0))]


def _resumed(output: Output, lesions: Sequence[Lesion], measurer: _Measurer) -> list[Lesion]:
    """Take over the lesions that are done, and return the others."""
    usable = {lesion.folder: lesion for lesion in lesions if lesion.listed.scan}
    earlier = {name.partition("/")[0] for name in output.earlier()} - set(TABLES)
    other = (
        []
        if output.force
        else [n for n in sorted(earlier) if not _kept(output, usable.get(n), measurer)]
    )
    # A row may be corrected or taken out. With nothing in common, it is another list altogether.
    amended = any(lesion.result for lesion in usable.values())
    for name in other:
        if not (_missed(output, name) or (amended and name not in usable)):
            raise DiffosegError(
                "holds the measurement of another point, scan, model or setting.",
                "Give this row a new id, choose another --out, or pass --force to redo all.",
                output.folder / name,
            )
    waiting = [lesion for lesion in usable.values() if lesion.result is None]
    if amended:
        log.info(f"Keeping {counted(len(usable) - len(waiting), 'point')} from before.")
    output.claim(TABLES, force=True)
    # The tables are made from the lesions' folders, so adding a lesion replaces nothing.
    output.holding = False
    for lesion in waiting:
        output.claim([lesion.folder], force=output.force or lesion.folder in other)
    if output.force and earlier:
        output.claim(earlier)
        output.retire(earlier)
    return waiting


def _stored(output: Output, name: str) -> dict[str, Any]:
    record = output.folder / name / MEASUREMENT
    return read_versioned_json(record, newest=FORMAT) if record.is_file() else {}


def _kept(output: Output, lesion: Lesion | None, measurer: _Measurer) -> bool:
    if lesion is None:
        return False
    found = _stored(output, lesion.folder)
    if found.get("request") == measurer.request(lesion.listed):
        lesion.result = found
    return lesion.result is not None


def _missed(output: Output, name: str) -> bool:
    """Whether the earlier point was on no nodule, so that correcting it loses nothing."""
    found = _stored(output, name)
    return bool(found) and (found["volume"] is None or VESSEL in found["warnings"])
