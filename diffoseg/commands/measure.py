"""`measure`: the volumes of the lesions at a list of points, and their growth."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.bundle.record import WEIGHTS
from diffoseg.commands.case_results import CaseResults, write_outline
from diffoseg.commands.prediction_files import image_options
from diffoseg.data.case import Case
from diffoseg.data.digests import case_digest, digest_of, files_digest
from diffoseg.data.opening import open_scan
from diffoseg.data.options import DataOptions
from diffoseg.io.structures import StructureWriter, check_format
from diffoseg.model import Model, load
from diffoseg.nodules.growth_table import growth_rows
from diffoseg.nodules.measurement_tables import (
    FORMAT,
    MEASUREMENT,
    TABLES,
    Lesion,
    growth_counts,
    write_tables,
)
from diffoseg.nodules.measuring import VESSEL, Measurement, measure_lesion
from diffoseg.nodules.outlining import Outliner, check_takes_points
from diffoseg.nodules.overlay import BOLD, THIN, Outlines, draw_overlay
from diffoseg.nodules.point_lists import ListedPoint, read_points
from diffoseg.nodules.points import index_in
from diffoseg.nodules.scan_finding import ScanPlace, only_volume
from diffoseg.nodules.sizes import in_words
from diffoseg.nodules.visits import header_of
from diffoseg.outputs import Output, ResultKind
from diffoseg.outputs.manifest import digest
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.names import case_id, distinct
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

MEASUREMENTS = ResultKind("measurements", lambda folder: [])
# DICOM's limit is the second.
_LONGEST_FOLDER, _LONGEST_NAME = 80, 64
_FIGURES = ("probability", "volume", "volume_low", "volume_high", "diameter", "calibrated")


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
            patient, lesion and date. Or LUNA16's table, or 3D Slicer's markups.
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
    num_samples, seed = (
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
    lesions = [Lesion(point, folder=name) for point, name in zip(listed, names, strict=True)]
    options = image_options(loaded, overrides, at_points=True)
    measurer = _Measurer(loaded, options, format, num_samples, seed, force)
    with Output(out, MEASUREMENTS, force=force) as output:
        output.update((), inputs=[path, *(point.scan.path for point in listed if point.scan)])
        if force:
            output.replace([*TABLES, *names])
        else:
            _resume(output, lesions, measurer, path)
        waiting = [each for each in lesions if not (each.listed.problem or each.result)]
        for _ in progress(measurer.each(waiting, output), "Measuring", len(waiting)):
            pass
        growth = growth_rows(lesions, loaded, measurer.read)
        with output.writing(*TABLES) as scratch:
            rows = write_tables(scratch, lesions, growth, [output.staging, output.folder], loaded)
        output.commit(_problems([e for e in lesions if e.result is None], path))
    measured = sum(lesion.result is not None for lesion in lesions)
    warned = sum(bool(row["warning"]) for row in rows) - (len(rows) - measured)
    grown = f"Growth: {growth_counts(growth)}. " if growth else ""
    log.info(
        f"Measured {measured:,} of {counted(len(rows), 'point')}, {warned:,} with a warning. "
        f"{grown}Report: {Path(out) / 'report.html'}"
    )
    return rows, growth, _problems(lesions, path)


def _problems(lesions: Sequence[Lesion], table: Path) -> list[DiffosegError]:
    problems = []
    for point in (lesion.listed for lesion in lesions):
        if error := point.problem:
            cause = f"{error.path}: {error.cause}" if error.path else error.cause
            problems.append(DiffosegError(f"{point.place} ({point.id}): {cause}", error.fix, table))
    return problems


@dataclass
class _Measurer:
    model: Model
    options: DataOptions
    format: str
    num_samples: int
    seed: int
    force: bool

    def __post_init__(self) -> None:
        # Of the model in memory, which a caller may have changed since it was loaded.
        weights = [own.cpu().numpy() for own in self.model.network.state_dict().values()]
        spec = self.model.spec
        settings = (part.model_dump(mode="json") for part in (spec.config, spec.fingerprint))
        self._model = digest_of(*weights, *settings, self.model.calibration)
        self._digests: dict[ScanPlace | None, str] = {}
        self._copies = f".diffoseg-earlier-{uuid.uuid4().hex[:8]}"

    def request(self, point: ListedPoint) -> dict[str, Any]:
        """All that a lesion's files depend on. Its scan must have been read."""
        return {
            "diffoseg": __version__,
            "model": self._model,
            "scan": self._digests[point.scan],
            "at": list(point.point),
            "settings": self.options.model_dump(mode="json", exclude_defaults=True),
            "masks": [self.format, self.num_samples, self.seed if self.num_samples else None],
        }

    def read(self, place: ScanPlace) -> Case:
        series = place.series or self.options.series
        path = place.path if series or self.options.image else only_volume(place.path)
        scan = open_scan(path, self.options.model_copy(update={"series": series})).load()
        if scan.image.ndim < 4:
            cause = "is one slice, which has no volume."
            raise DiffosegError(cause, "Name the whole scan, or use `predict --at`.", path)
        return scan

    def scans(self, lesions: Sequence[Lesion]) -> Iterator[tuple[Case | None, list[Lesion]]]:
        """Each scan with its lesions. If it cannot be read it is None, and they get the problem."""
        by_scan = defaultdict(list)
        for lesion in lesions:
            if place := lesion.listed.scan:
                by_scan[place._replace(path=place.path.resolve())].append(lesion)
        for place, own in by_scan.items():
            scan, problems = None, list[DiffosegError]()
            with collect(problems):
                scan = self.read(own[0].listed.scan or place)
                content, header = _scan_digest(scan), header_of(scan)
                for lesion in own:
                    self._digests[lesion.listed.scan], lesion.header = content, header
            for lesion in own if problems else ():
                lesion.listed.problem = problems[0]
            yield None if problems else scan, own

    def each(self, lesions: Sequence[Lesion], output: Output) -> Iterator[None]:
        for scan, own in self.scans(lesions):
            writer = None
            for lesion in own:
                problems: list[DiffosegError] = []
                if scan is not None:
                    with collect(problems):
                        writer = writer or StructureWriter(scan, self.format)
                        lesion.result = self._measure(lesion, scan, writer, output)
                lesion.listed.problem = next(iter(problems), lesion.listed.problem)
                yield
            del scan

    def _measure(
        self, lesion: Lesion, scan: Case, writer: StructureWriter, output: Output
    ) -> dict[str, Any]:
        point, folder = lesion.listed, lesion.folder
        index_in(scan, point.point, given_as="x,y,z =")
        outliner = Outliner(self.model, scan, point.point)
        found = measure_lesion(self.model, scan, outliner)
        result = {
            "format": FORMAT,
            **found.summary(),
            "for_growth": found.volume and asdict(found.volume),
            "middle": found.volume and found.middle(scan),
            "part_missing": found.part_missing,
            "request": self.request(point),
        }
        earlier = {} if self.force else _stored(output, folder)
        if earlier and self.may_be_same(point, earlier):
            if all(earlier[key] == result[key] for key in _FIGURES):
                return result
            output.update([folder], force=True, staged=False)
            shutil.copytree(output.folder / folder, copy := output.folder / self._copies / folder)
            log.info(f"{point.id} measures differently now. The earlier result is kept in {copy}.")
        with output.writing(folder) as scratch:
            self._write(point, scan, writer, outliner, found, scratch / folder)
            write_json(scratch / folder / MEASUREMENT, result)
        return result

    def may_be_same(self, point: ListedPoint, stored: dict[str, Any]) -> bool:
        """Format 1 has no digest of its scan, so only measuring again shows whether it holds."""
        if stored["format"] > 1 or point.scan is None:
            return False
        earlier, now = stored["request"], self.request(point)
        return (
            all(earlier[key] == now[key] for key in ("at", "settings", "masks"))
            and earlier["scan"][0] == point.scan.path.absolute().name
            and earlier["model"][0] == digest(self.model.path / WEIGHTS)
        )

    def shares_a_scan(self, lesions: Sequence[Lesion], earlier: Iterable[dict[str, Any]]) -> bool:
        """Whether one of these scans was measured before, with this model and these settings."""
        by_scan = {str(request["scan"]): request for request in earlier}
        for scan, (first, *_) in self.scans(lesions) if by_scan else ():
            now = self.request(first.listed) if scan else {}
            if now and by_scan.get(now["scan"], {}) | {"at": now["at"]} == now:
                return True
        return False

    def _write(
        self,
        point: ListedPoint,
        scan: Case,
        writer: StructureWriter,
        outliner: Outliner,
        found: Measurement,
        folder: Path,
    ) -> None:
        name = point.id
        if self.format in ("seg", "rtstruct"):
            # The end is kept, since that is where UIDs and the points of one scan differ.
            name = name.replace("\\", "/")[-_LONGEST_NAME:]
        write_outline(writer, folder, found.outline, name)
        if self.num_samples:
            results = CaseResults(folder, scan, self.model, self.format, diameters=True)
            box, samples = outliner.sample(self.num_samples, None, None, self.seed, False)
            results.save_samples(samples, box, found.consensus(box, samples))
            settings = {"at": list(point.point), "samples": self.num_samples, "seed": self.seed}
            results.save_summary(settings, lesion=found.summary())
        self._draw(found, scan, outliner.index, point.id, folder / "overlay.png")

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


def _scan_digest(scan: Case) -> str:
    """A DICOM series' bytes are quicker to read than its pixels are to decode."""
    series = scan.geometry.grid and scan.geometry.grid.series
    return files_digest(dict.fromkeys(series.files)) if series else case_digest(scan)


def _resume(output: Output, lesions: Sequence[Lesion], measurer: _Measurer, table: Path) -> None:
    """Take over the lesions that are done, and claim the folders of the others."""
    earlier = {name.partition("/")[0] for name in output.earlier()} - set(TABLES)
    stored = {name: _stored(output, name) for name in sorted(earlier)}
    requests = {name: found["request"] for name, found in stored.items() if found}
    points = {tuple(request["at"]) for request in requests.values()}
    known = [each for each in lesions if each.folder in earlier or each.listed.point in points]
    for _ in measurer.scans(known):
        pass
    _keep_ids(lesions, stored, measurer)
    usable = {lesion.folder: lesion for lesion in lesions if not lesion.listed.problem}
    if earlier and not usable:
        raise_all(_problems(lesions, table))
    same, unsure = set(), set()
    for name in requests.keys() & usable:
        if requests[name] == measurer.request(usable[name].listed):
            same.add(name)
        elif measurer.may_be_same(usable[name].listed, stored[name]):
            unsure.add(name)
    # A row may be corrected or taken out. With no scan in common, it is another list altogether.
    is_related = bool(same or unsure) or measurer.shares_a_scan(lesions, requests.values())
    for name in sorted(earlier - same - unsure):
        if not (_missed(stored[name]) or (is_related and name not in usable)):
            raise_all(_problems([each for each in lesions if each.folder == name], table))
            fix = "Choose another --out, or pass --force to replace all that is there."
            if is_related:
                fix = f"To keep it, give {usable[name].listed.place} a new name in a column `id`."
                fix += " Or pass --force to replace all that is there."
            cause = "holds the measurement of another point, scan, model or setting."
            raise DiffosegError(cause, fix, output.folder / name)
    kept = [name for name in same if _is_whole(output, name)]
    for name in kept:
        usable[name].result = stored[name]
    if kept:
        log.info(f"Keeping {counted(len(kept), 'point')} from before.")
    for name, lesion in usable.items():
        if lesion.result is None and name not in unsure:
            output.update([name], force=name in earlier)
    # The tables are made from the lesions' folders, so each lesion can be moved in when it is done.
    output.update(TABLES, force=True, staged=False)


def _keep_ids(
    lesions: Sequence[Lesion], stored: dict[str, dict[str, Any]], measurer: _Measurer
) -> None:
    """Default ids shift when rows come and go, so a point that was measured keeps the id it had."""
    by_point = defaultdict(list)
    for name, found in stored.items():
        if found:
            by_point[tuple(found["request"]["at"])].append(name)
    taken = {each.folder for each in lesions if each.listed.has_own_id}
    new = []
    for lesion in (each for each in lesions if not each.listed.has_own_id):
        point, stem = lesion.listed, lesion.folder.rpartition("-")[0]
        own = [
            name
            for name in by_point[point.point]
            if name.rpartition("-")[0] == stem and not (name in taken or point.problem)
            if stored[name]["request"] == measurer.request(point)
            or measurer.may_be_same(point, stored[name])
        ]
        if not own:
            new.append(lesion)
            continue
        if lesion.folder not in own:
            point.id = lesion.folder = own[0]
        taken.add(lesion.folder)
    used = {name.casefold() for name in (*stored, *(each.folder for each in lesions))}
    for lesion in (each for each in new if each.folder in taken):
        names = (f"{lesion.folder.rpartition('-')[0]}-{number}" for number in count(1))
        lesion.listed.id = lesion.folder = next(n for n in names if n.casefold() not in used)
        used.add(lesion.folder.casefold())


def _stored(output: Output, name: str) -> dict[str, Any]:
    record = output.folder / name / MEASUREMENT
    return read_versioned_json(record, newest=FORMAT) if record.is_file() else {}


def _is_whole(output: Output, name: str) -> bool:
    """Whether its figures are as they were written, and it still has its outline."""
    return output.may_write(f"{name}/{MEASUREMENT}") and any(
        (output.folder / name).glob("outline*")
    )


def _missed(found: dict[str, Any]) -> bool:
    """Whether the earlier point was on no nodule, so that correcting it loses nothing."""
    return bool(found) and (found["volume"] is None or VESSEL in found["warnings"])
