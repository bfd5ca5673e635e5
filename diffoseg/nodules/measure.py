"""`measure`: the volumes of the lesions at a list of points, and their growth."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.record import WEIGHTS, weights_digest
from diffoseg.data.case import Case
from diffoseg.data.digests import digest_of
from diffoseg.io.structures import StructureWriter, check_format
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.nodules import tables
from diffoseg.nodules.measuring import VESSEL, Measurement, in_words
from diffoseg.nodules.overlay import Outlines, save_overlay
from diffoseg.nodules.points import ListedPoint, index_in, problems_of, read_points, trying
from diffoseg.nodules.predicting import save_samples, scan_options, write_outline
from diffoseg.nodules.scans import ScanPlace, header_of, scan_digest
from diffoseg.nodules.tables import TABLES, Row
from diffoseg.outputs import Output, ResultKind
from diffoseg.outputs.manifest import digest
from diffoseg.scoring.cases import Sampling
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.names import case_id, distinct
from diffoseg.utils.problems import raise_all
from diffoseg.utils.settings import Overrides

FORMAT, MEASUREMENT = 2, "measurement.json"
_FIGURES = ("probability", "volume", "volume_low", "volume_high", "diameter", "calibrated")
MEASUREMENTS = ResultKind("measurements", lambda folder: [])
# DICOM's limit is the second.
_LONGEST_FOLDER, _LONGEST_NAME = 80, 64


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

    Example:
        A synthetic nodule of 10 mm, in a CT with voxels of 0.8 x 0.8 x 2 mm:

        >>> import pathlib, nibabel, numpy as np
        >>> x, y, z = np.ogrid[-32:32:0.8, -32:32:0.8, -8:9:2]
        >>> ct = np.where(x**2 + y**2 + z**2 < 5**2, 30.0, -850.0)
        >>> nibabel.Nifti1Image(ct, np.diag([-0.8, -0.8, 2, 1])).to_filename("ct.nii")
        >>> _ = pathlib.Path("points.csv").write_text("scan,x,y,z\\nct.nii,32,32,8")
        >>> (row,) = diffoseg.measure("lidc", "points.csv", "measured")
        >>> 9 < row["diameter_mm"] < 12
        True
    """
    measurer = Measurer(load(model, device=device), num_samples, seed, format, overrides)
    rows, _, problems = measurer.run(points, scans, out, force)
    raise_all(problems)
    return rows


class Measurer:
    def __init__(
        self, model: Model, num_samples: int, seed: int, format: str, overrides: Overrides | None
    ) -> None:
        check_format(format)
        self.num_samples = whole_number("num_samples", num_samples, least=0)
        self.seed = whole_number("seed", seed, least=0)
        self.model, self.format, self._options = model, format, scan_options(model, overrides)
        # Of the model in memory, which a caller may have changed since it was loaded.
        settings = (part.model_dump(mode="json") for part in (model.config, model.spec.fingerprint))
        self._digest = digest_of(weights_digest(model.network), *settings, model.calibration)

    def run(
        self, table: StrPath, scans: StrPath | None, out: StrPath, force: bool
    ) -> tuple[list[Row], list[Row], list[DiffosegError]]:
        """The rows of both tables, and what is wrong with single points."""
        table = Path(table)
        points = read_points(table, None if scans is None else Path(scans))
        if self.model.calibration is None:
            log.warning(
                "this model's ranges are not calibrated, so they may hold few readers. "
                "Run `diffoseg calibrate`."
            )
        names = distinct([*TABLES, *(case_id(point.id[:_LONGEST_FOLDER]) for point in points)])
        for point, name in zip(points, names[len(TABLES) :], strict=True):
            point.folder = name
        with Output(out, MEASUREMENTS, force=force) as output:
            output.update((), inputs=[table, *(point.scan.path for point in points if point.scan)])
            earlier = None if force else EarlierResults(output, self)
            if earlier:
                earlier.take_over(points, table)
            else:
                output.replace(names)
            waiting = [point for point in points if not (point.problem or point.result)]
            for _ in progress(self._each(waiting, output, earlier), "Measuring", len(waiting)):
                pass
            growth = tables.growth_rows(points, self.model, self._read)
            rows = [tables.measurement_row(point) for point in points]
            tables.write(output, rows, growth, self.model)
            output.commit(problems_of((point for point in points if not point.result), table))
        warnings = [row["warning"] for row in rows if row["folder"]]
        grown = f"Growth: {tables.growth_counts(growth)}. " if growth else ""
        log.info(
            f"Measured {len(warnings):,} of {counted(len(rows), 'point')}, "
            f"{sum(map(bool, warnings)):,} with a warning. {grown}Report: {Path(out) / TABLES[2]}"
        )
        return rows, growth, problems_of(points, table)

    def _read(self, place: ScanPlace) -> Case:
        scan = place.open(self._options).load()
        if scan.image.ndim < 4:
            cause = "is one slice, which has no volume."
            raise DiffosegError(cause, "Name the whole scan, or use `predict --at`.", scan.path)
        return scan

    def by_scan(self, points: Sequence[ListedPoint]) -> Iterator[tuple[Case, list[ListedPoint]]]:
        """Each scan with its points, which get their requests, or why it cannot be read."""
        listed, seed = defaultdict(list), self.seed if self.num_samples else None
        for point in points:
            if place := point.scan:
                listed[place._replace(path=place.path.resolve())].append(point)
        for place, own in listed.items():
            with trying(*own):
                scan = self._read(own[0].scan or place)
                header = header_of(scan)
                request = {
                    "diffoseg": __version__,
                    "model": self._digest,
                    "scan": scan_digest(scan),
                    "at": None,
                    "settings": self._options.model_dump(mode="json", exclude_defaults=True),
                    "masks": [self.format, self.num_samples, seed],
                }
                for point in own:
                    point.header, point.request = header, request | {"at": list(point.point)}
                yield scan, own
                del scan

    def _each(
        self, points: Sequence[ListedPoint], output: Output, earlier: "EarlierResults | None"
    ) -> Iterator[None]:
        """Measures a point at each step, with one scan in memory."""

        def measured(point: ListedPoint, scan: Case, writer: StructureWriter) -> dict[str, Any]:
            index_in(scan, point.point, given_as="x,y,z =")
            found = Measurement(self.model, scan, point.point)
            result = {
                "format": FORMAT,
                **found.summary(),
                "for_growth": found.volume and asdict(found.volume),
                "middle": found.volume and found.middle,
                "part_missing": found.part_missing,
                "request": point.request,
            }
            if not (earlier and earlier.confirms(point, result)):
                with output.writing(point.folder) as scratch:
                    self._write(found, point.id, writer, scratch / point.folder)
                    write_json(scratch / point.folder / MEASUREMENT, result)
            return result

        for scan, own in self.by_scan(points):
            writer = None
            for point in own:
                with trying(point):
                    writer = writer or StructureWriter(
                        self.format, scan.geometry, scan.image.shape[1:], scan.path
                    )
                    point.result = measured(point, scan, writer)
                yield
            del scan

    def _write(self, found: Measurement, name: str, writer: StructureWriter, folder: Path) -> None:
        # The end is kept, since that is where UIDs and the points of one scan differ.
        short = name.replace("\\", "/")[-_LONGEST_NAME:]
        write_outline(writer, folder, found, short if self.format in ("seg", "rtstruct") else name)
        if self.num_samples:
            sampling = Sampling(self.num_samples, False, None, self.seed)
            results, _ = save_samples(found, folder, sampling, self.format)
            settings = {"at": found.outliner.point, "samples": self.num_samples, "seed": self.seed}
            results.save_summary(settings, lesion=found.summary())
        box, panel = found.panel
        marked = panel[panel.any((1, 2, 3))]
        ends = marked[[len(marked) // 10, -1 - len(marked) // 10]] if len(marked) else marked
        readers = Outlines("A tight and a generous reader (model-made)", box, ends)
        save_overlay(folder, found, [readers], name, in_words(found.summary()))


class EarlierResults:
    """What is kept, done again or refused in a folder that `measure` has written to.

    Each measurement.json holds the request that it answers. A result is kept if its point makes the
    same request now, and it is replaced without --force only where that loses nothing.
    """

    def __init__(self, output: Output, measurer: Measurer) -> None:
        self._output, self._measurer = output, measurer
        self._copies = output.folder / f".diffoseg-earlier-{uuid.uuid4().hex[:8]}"
        self._names = {name.partition("/")[0] for name in output.earlier()} - set(TABLES)
        records = {name: output.folder / name / MEASUREMENT for name in sorted(self._names)}
        self._stored = {
            name: read_versioned_json(record, newest=FORMAT)
            for name, record in records.items()
            if record.is_file()
        }

    def take_over(self, points: Sequence[ListedPoint], table: Path) -> None:
        """Give the points that are done their results, and claim the folders of the others."""
        places = {tuple(stored["request"]["at"]) for stored in self._stored.values()}
        known = [each for each in points if each.folder in self._names or each.point in places]
        for _ in self._measurer.by_scan(known):
            pass
        self._keep_ids(points)
        usable = {point.folder: point for point in points if not point.problem}
        if self._names and not usable:
            raise_all(problems_of(points, table))
        same = {name for name, point in usable.items() if self._may_answer(name, point)}
        # A row may be corrected or taken out. With no scan in common, it is another list.
        is_related = bool(same) or self._shares_a_scan(points)
        for name in sorted(self._names - same):
            if not (self._missed(name) or (is_related and name not in usable)):
                raise_all(problems_of([each for each in points if each.folder == name], table))
                fix = "Choose another --out, or pass --force to replace all that is there."
                if is_related:
                    fix = f"To keep it, give {usable[name].place} a new name in a column `id`."
                    fix += " Or pass --force to replace all that is there."
                cause = "holds the measurement of another point, scan, model or setting."
                raise DiffosegError(cause, fix, self._output.folder / name)
        for name, point in usable.items():
            if name in same and self._stored[name]["format"] == 1:
                continue  # `confirms` decides.
            if name in same and self._is_whole(name):
                point.result = self._stored[name]
            else:
                self._output.update([name], force=name in self._names)
        if kept := sum(point.result is not None for point in points):
            log.info(f"Keeping {counted(kept, 'point')} from before.")
        # The tables are made from the points' folders, so each can be moved in when it is done.
        self._output.update(TABLES, force=True, staged=False)

    def confirms(self, point: ListedPoint, result: dict[str, Any]) -> bool:
        """Whether its folder of format 1 has these figures. If it has others, a copy is kept."""
        name, stored = point.folder, self._stored.get(point.folder)
        if not (stored and stored["format"] == 1 and self._may_answer(name, point)):
            return False
        if all(stored[key] == result[key] for key in _FIGURES):
            return True
        self._output.update([name], force=True, staged=False)
        copy = shutil.copytree(self._output.folder / name, self._copies / name)
        log.info(f"{point.id} measures differently now. The earlier result is kept in {copy}.")
        return False

    def _may_answer(self, name: str, point: ListedPoint) -> bool:
        """Format 1 has no digest of its scan, so only measuring again shows whether it holds."""
        if name not in self._stored or point.problem or not point.scan:
            return False
        earlier = self._stored[name]["request"]
        return earlier == point.request or (
            self._stored[name]["format"] == 1
            and all(earlier[key] == point.request[key] for key in ("at", "settings", "masks"))
            and earlier["scan"][0] == point.scan.path.absolute().name
            and earlier["model"][0] == digest(self._measurer.model.path / WEIGHTS)
        )

    def _shares_a_scan(self, points: Sequence[ListedPoint]) -> bool:
        """Whether one of these scans was measured before, with this model and these settings."""
        earlier = [stored["request"] | {"at": None} for stored in self._stored.values()]
        return bool(earlier) and any(
            first.request | {"at": None} in earlier
            for _, (first, *_) in self._measurer.by_scan(points)
        )

    def _keep_ids(self, points: Sequence[ListedPoint]) -> None:
        """Default ids shift when rows come and go, so a measured point keeps the id that it had."""
        by_place = defaultdict(list)
        for name, stored in self._stored.items():
            by_place[name.rpartition("-")[0], *stored["request"]["at"]].append(name)
        taken, new = {point.folder for point in points if point.has_own_id}, []
        for point in (each for each in points if not each.has_own_id):
            names = by_place[point.folder.rpartition("-")[0], *point.point]
            if own := [n for n in names if n not in taken and self._may_answer(n, point)]:
                if point.folder not in own:
                    point.id = point.folder = own[0]
                taken.add(point.folder)
            else:
                new.append(point)
        used = {name.casefold() for name in (*self._names, *(each.folder for each in points))}
        for point in (each for each in new if each.folder in taken):
            free = (f"{point.folder.rpartition('-')[0]}-{number}" for number in count(1))
            point.id = point.folder = next(n for n in free if n.casefold() not in used)
            used.add(point.folder.casefold())

    def _is_whole(self, name: str) -> bool:
        """Whether its figures are as they were written, and it still has its outline."""
        outlines = (self._output.folder / name).glob("outline*")
        return self._output.may_write(f"{name}/{MEASUREMENT}") and any(outlines)

    def _missed(self, name: str) -> bool:
        """Whether the earlier point was on no nodule, so that correcting it loses nothing."""
        stored = self._stored.get(name)
        return stored is not None and (stored["volume"] is None or VESSEL in stored["warnings"])
