"""`measure`: the volumes of the lesions at a list of points, and their growth."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.record import WEIGHTS, weights_digest
from diffoseg.data.case import Case
from diffoseg.data.digests import digest_of
from diffoseg.io.structures import StructureWriter, check_format
from diffoseg.model import Model, load
from diffoseg.nodules import tables
from diffoseg.nodules.measuring import Measurement, in_words, measure_lesion
from diffoseg.nodules.overlay import Outlines, save_overlay
from diffoseg.nodules.points import ListedPoint, index_in, problems_of, read_points, trying
from diffoseg.nodules.predicting import save_samples, scan_options, write_outline
from diffoseg.nodules.resuming import FORMAT, MEASUREMENT, EarlierResults
from diffoseg.nodules.scans import ScanPlace, header_of, scan_digest
from diffoseg.nodules.tables import TABLES, Row
from diffoseg.outputs import Output, ResultKind
from diffoseg.scoring.cases import Sampling
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, write_json
from diffoseg.utils.names import case_id, distinct
from diffoseg.utils.problems import raise_all
from diffoseg.utils.settings import Overrides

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


@dataclass
class Measurer:
    model: Model
    num_samples: int
    seed: int
    format: str
    overrides: Overrides | None

    def __post_init__(self) -> None:
        check_format(self.format)
        self.num_samples = whole_number("num_samples", self.num_samples, least=0)
        self.seed = whole_number("seed", self.seed, least=0)
        self._options = scan_options(self.model, self.overrides)

    def run(
        self, table: StrPath, scans: StrPath | None, out: StrPath, force: bool
    ) -> tuple[list[Row], list[Row], list[DiffosegError]]:
        """The rows of both tables, and what is wrong with single points."""
        table = Path(table)
        points = read_points(table, None if scans is None else Path(scans))
        if self.model.calibration is None:
            log.warning(
                "this model's ranges are not calibrated, so they may hold under 90% of readers."
            )
        names = distinct([*TABLES, *(case_id(point.id[:_LONGEST_FOLDER]) for point in points)])
        for point, name in zip(points, names[len(TABLES) :], strict=True):
            point.folder = name
        with Output(out, MEASUREMENTS, force=force) as output:
            output.update((), inputs=[table, *(point.scan.path for point in points if point.scan)])
            earlier = None if force else EarlierResults(output, self.model.path / WEIGHTS)
            if earlier:
                earlier.take_over(points, lambda some: (p for _, p in self._by_scan(some)), table)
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

    @cached_property
    def _model_digest(self) -> str:
        """Of the model in memory, which a caller may have changed since it was loaded."""
        spec = self.model.spec
        settings = (part.model_dump(mode="json") for part in (spec.config, spec.fingerprint))
        return digest_of(weights_digest(self.model.network), *settings, self.model.calibration)

    def _read(self, place: ScanPlace) -> Case:
        scan = place.open(self._options).load()
        if scan.image.ndim < 4:
            cause = "is one slice, which has no volume."
            raise DiffosegError(cause, "Name the whole scan, or use `predict --at`.", scan.path)
        return scan

    def _by_scan(self, points: Sequence[ListedPoint]) -> Iterator[tuple[Case, list[ListedPoint]]]:
        """Each scan with its points. Those of a scan that cannot be read get the problem."""
        by_scan = defaultdict(list)
        for point in points:
            if place := point.scan:
                by_scan[place._replace(path=place.path.resolve())].append(point)
        for place, own in by_scan.items():
            with trying(*own):
                scan = self._read(own[0].scan or place)
                content, header = scan_digest(scan), header_of(scan)
                for point in own:
                    point.header, point.request = header, self._request(point, content)
                yield scan, own
                del scan

    def _request(self, point: ListedPoint, scan: str) -> dict[str, Any]:
        return {
            "diffoseg": __version__,
            "model": self._model_digest,
            "scan": scan,
            "at": list(point.point),
            "settings": self._options.model_dump(mode="json", exclude_defaults=True),
            "masks": [self.format, self.num_samples, self.seed if self.num_samples else None],
        }

    def _each(
        self, points: Sequence[ListedPoint], output: Output, earlier: EarlierResults | None
    ) -> Iterator[None]:
        """Measures a point at each step, with one scan in memory."""

        def measured(point: ListedPoint, scan: Case, writer: StructureWriter) -> dict[str, Any]:
            index_in(scan, point.point, given_as="x,y,z =")
            found = measure_lesion(self.model, scan, point.point)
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

        for scan, own in self._by_scan(points):
            writer = None
            for point in own:
                with trying(point):
                    writer = writer or StructureWriter(scan, self.format)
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
        save_overlay(folder, found, readers, [], name, in_words(found.summary()))
