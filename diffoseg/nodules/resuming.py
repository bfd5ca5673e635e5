"""Going on in a folder that `measure` has written to: what is kept, done again, or refused.

Each measurement.json holds the request that it answers. A result is kept if its point makes the
same request now, and it is replaced without --force only where that loses nothing.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from diffoseg.nodules.measuring import VESSEL
from diffoseg.nodules.points import ListedPoint, problems_of
from diffoseg.nodules.tables import TABLES
from diffoseg.outputs import Output
from diffoseg.outputs.manifest import digest
from diffoseg.utils.console import counted, log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json
from diffoseg.utils.problems import raise_all

FORMAT, MEASUREMENT = 2, "measurement.json"
_FIGURES = ("probability", "volume", "volume_low", "volume_high", "diameter", "calibrated")

# Reads these points' scans one by one, which sets their requests, and yields each scan's points.
ReadScans = Callable[[Sequence[ListedPoint]], Iterable[list[ListedPoint]]]


class EarlierResults:
    """Args:
    weights: The model's file. Format 1 knows a model by its digest.
    """

    def __init__(self, output: Output, weights: Path) -> None:
        self._output, self._weights = output, weights
        self._copies = output.folder / f".diffoseg-earlier-{uuid.uuid4().hex[:8]}"
        self._names = {name.partition("/")[0] for name in output.earlier()} - set(TABLES)
        records = {name: output.folder / name / MEASUREMENT for name in sorted(self._names)}
        self._stored = {
            name: read_versioned_json(record, newest=FORMAT)
            for name, record in records.items()
            if record.is_file()
        }

    def take_over(self, points: Sequence[ListedPoint], read: ReadScans, table: Path) -> None:
        """Give the points that are done their results, and claim the folders of the others."""
        places = {tuple(stored["request"]["at"]) for stored in self._stored.values()}
        list(read([each for each in points if each.folder in self._names or each.point in places]))
        self._keep_ids(points)
        usable = {point.folder: point for point in points if not point.problem}
        if self._names and not usable:
            raise_all(problems_of(points, table))
        same = {name for name, point in usable.items() if self._may_answer(name, point)}
        # A row may be corrected or taken out. With no scan in common, it is another list.
        is_related = bool(same) or self._shares_a_scan(points, read)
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
            and earlier["model"][0] == digest(self._weights)
        )

    def _shares_a_scan(self, points: Sequence[ListedPoint], read: ReadScans) -> bool:
        """Whether one of these scans was measured before, with this model and these settings."""
        earlier = [stored["request"] | {"at": None} for stored in self._stored.values()]
        return bool(earlier) and any(
            first.request | {"at": None} in earlier for first, *_ in read(points)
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
