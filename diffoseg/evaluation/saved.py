"""Predictions that any tool has saved: a folder of samples, or one mask, for each case.

`locating` says which case each file is of, and `outlines` which structure each name stands for.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.blank_image import case_on, corners, covering
from diffoseg.data.reading.masks import labels_in, read_mask
from diffoseg.data.reading.structures import Part, read_parts
from diffoseg.evaluation.authorship import Origin
from diffoseg.evaluation.locating import LAYOUT, Place, locate, masks_in, visible
from diffoseg.evaluation.masks import LABEL_MAP, Prediction, packed
from diffoseg.evaluation.outlines import NOT_MASKS, SOLE, Legend, Targets, saved_parts
from diffoseg.io import file_kind, read_grid, split_suffix
from diffoseg.io.alignment import align
from diffoseg.io.regions import Region, label_name, nothing
from diffoseg.io.structures import dicom_kind, is_slicers
from diffoseg.metrics.packing import PackedMasks, join, pack
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import composed, folded, natural
from diffoseg.utils.problems import some, warn_of

# All that a tool may leave in the folder of a case in which it found nothing.
_NOTES = (".json", ".log", ".txt")

# Where one mask is: a file of labels, or the parts of each named structure.
Source = Path | Mapping[str, Sequence[Part]]
_EMPTY: Source = {}


@dataclass(frozen=True)
class SavedCase:
    """The files of one case.

    Attributes:
        prompted: Each `rater_<name>` by name.
        absent: The tool saved nothing for the case, which reads as empty masks.
        relabel: The data's label for each of a model's, where their named classes differ in order.
    """

    path: Path
    samples: Sequence[Source]
    prompted: Mapping[str, Source]
    origin: Origin = field(default_factory=Origin)
    absent: bool = False
    relabel: Mapping[int, int] = field(default_factory=dict)

    def emptied(self, path: Path) -> Self:
        """A case at `path` with nothing saved, and as many samples and prompts as this one."""
        samples, prompted = [_EMPTY] * len(self.samples), dict.fromkeys(self.prompted, _EMPTY)
        return type(self)(path, samples, prompted, Origin(sampling=self.origin.sampling), True)

    @property
    def sources(self) -> list[Source]:
        return [*self.samples, *self.prompted.values()]

    @property
    def files(self) -> list[Path]:
        named = (own for own in self.sources if not isinstance(own, Path))
        parts = dict.fromkeys(part.path for own in named for each in own.values() for part in each)
        return [*(own for own in self.sources if isinstance(own, Path)), *parts]

    def read(
        self, case: Case, labels: Sequence[int], options: DataOptions
    ) -> dict[str, Prediction]:
        """By structure, as `raters_masks` is. One that a tool leaves out is one it did not find."""
        self.origin.check_image(case, self.path)
        # A threshold meant for the raters' files must not let probabilities pass as masks.
        options = options.model_copy(update={"threshold": None})
        if self.origin.model:  # Its background is 0, whatever the raters' files are like.
            options = options.model_copy(update={"background": 0})
        back = {theirs: mine for mine, theirs in self.relabel.items()}
        labels, shape = [back.get(label, label) for label in labels], case.image.shape[1:]
        named = {str(n): own for n, own in enumerate(self.sources) if not isinstance(own, Path)}
        warnings: list[DiffosegError] = []
        regions = read_parts(named, case, options, warnings)
        warn_of(warnings)

        def mask(number: int, source: Source, structure: str) -> PackedMasks:
            """One file is unpacked at a time, so a volume's samples need not fit in memory."""
            if isinstance(source, Path):
                return _read_labels(source, case, labels, options)
            if structure == LABEL_MAP:
                return self._flattened(regions[str(number)], shape, labels, options.overlap)
            return packed([regions[str(number)].get(structure) or nothing(len(shape))], shape)

        predictions, count = {}, len(self.samples)
        for name in case.structure_names or [LABEL_MAP]:
            masks = [mask(number, source, name) for number, source in enumerate(self.sources)]
            prompted = dict(zip(self.prompted, masks[count:], strict=True))
            sole = regions.get("0", {}).get(name) if count == 1 else None
            contours = sole.contours if sole else None
            predictions[name] = Prediction(join(masks[:count]), prompted, contours)
        return predictions

    def _flattened(
        self,
        regions: Mapping[str, Region],
        shape: tuple[int, ...],
        labels: Sequence[int],
        overlap: str,
    ) -> PackedMasks:
        classes = np.zeros(shape, np.uint8)
        index = {label_name(label): place for place, label in enumerate(labels)}
        for name, region in regions.items():
            own = classes[region.box]
            if overlap == "error" and own[region.inside].any():
                raise DiffosegError(
                    "its structures overlap, but in the raters' masks a pixel has one label.",
                    "Choose which wins with --set data.overlap=first or --set data.overlap=last.",
                    self.path,
                )
            own[region.inside & (own == 0) if overlap == "first" else region.inside] = index[name]
        return pack(classes[None], len(labels))

    def widened(self, case: Case, own: Sequence[Path], options: DataOptions) -> Case:
        """`case`, read from `own`, with room for these masks if its grid only boxes the raters'."""
        if case.has_image or options.align == "index":
            return case
        is_cropped = all(is_slicers(path) or dicom_kind(path) for path in own)
        if not (is_cropped and (points := [each for path in self.files for each in _extent(path)])):
            return case
        shape = case.image.shape[1:]
        grid = case.geometry.file_grid(shape)
        target = covering(grid, np.concatenate([corners(grid), *points]), margin=0)
        if target.shape == grid.shape:
            return case
        wide = case_on(target, self.files[0])

        def moved(mask: np.ndarray) -> np.ndarray:
            placed = align(case.geometry.to_file(mask[None]), grid, target, case.path, mode="pad")
            return np.ascontiguousarray(wide.geometry.from_file(placed)[0])

        larger = replace(case, image=wide.image, geometry=wide.geometry)
        if not case.structures:
            return replace(larger, masks={rater: moved(mask) for rater, mask in case.masks.items()})
        drawn = {
            rater: {
                name: replace(Region.of(moved(region.whole(shape))), contours=region.contours)
                for name, region in regions.items()
            }
            for rater, regions in case.structures.items()
        }
        return larger.with_structures(drawn, case.structure_names)


@dataclass(frozen=True)
class SavedPredictions:
    """A tool's folder, matched to the cases of a data set.

    Attributes:
        places: By case id.
        strays: The names of the predictions that are of no case.
    """

    folder: Path
    cohort: Dataset
    places: Mapping[str, Place]
    strays: Sequence[str]

    @classmethod
    def find(cls, folder: Path, cohort: Dataset) -> Self:
        return cls(folder, cohort, *locate(folder, cohort))

    def only(self, cases: Collection[str]) -> Self:
        return replace(self, places={c: place for c, place in self.places.items() if c in cases})

    @property
    def origins(self) -> list[Origin]:
        return [Origin.of(place.path) for place in self.places.values()]

    def listed(self, labels: Sequence[int], legend: Legend) -> dict[str, SavedCase]:
        """By case id. Whatever a file names is matched to the data's by that name."""
        targets = Targets.of(self.cohort, labels, legend)
        parts = saved_parts(self.places.values(), targets)
        listed = {}
        for case, place in self.places.items():
            saved = _listed(place, parts.get(place), self.cohort.raters)
            listed[case] = replace(saved, relabel=_relabelling(saved, targets))
        return listed


def no_prediction(path: Path) -> SavedCase:
    return SavedCase(path, [_EMPTY], {}, absent=True)


def _listed(place: Place, parts: Mapping[str, Source] | None, raters: Sequence[str]) -> SavedCase:
    """`parts` are those of each author, where the files name their structures."""
    path = place.path
    files = visible(path) if path.is_dir() else [path]
    if path.is_dir() and not place.dicom and all(file.suffix.lower() in _NOTES for file in files):
        return no_prediction(path)
    sources = _label_files(path) if parts is None else parts
    prompted = {name[6:]: own for name, own in sources.items() if name.startswith("rater_")}
    prompted = {name: prompted[name] for name in (*raters, *prompted) if name in prompted}
    authors = [name for name in sources if name.startswith("sample_")]
    if not authors:
        authors = [name for name in sources if not (name.startswith("rater_") or name in NOT_MASKS)]
        if len(authors) > 1:
            names = some([getattr(sources[name], "name", name) for name in authors], 3)
            raise DiffosegError(f"holds {names}, but no sample_* files.", LAYOUT, path)
    if authors:
        samples = [sources[name] for name in sorted(authors, key=natural)]
        return SavedCase(path, samples, prompted, Origin.of(path))
    masks = [file for file in files if split_suffix(file.name)[0] not in NOT_MASKS]
    has_outlines = place.dicom or any(file.is_dir() or file_kind(file) for file in masks)
    if parts is not None and has_outlines and not prompted:  # All of other structures.
        return no_prediction(path)
    only = ", only probabilities" if "probability" in sources else ""
    raise DiffosegError(f"holds zero samples{only}.", LAYOUT, path)


def _label_files(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {SOLE: path}
    # MONAI's SaveImage starts each name with the case's.
    prefix = f"{composed(path.name)}_"
    return {unquote(stem.removeprefix(prefix)): file for stem, file in masks_in(path).items()}


def _relabelling(saved: SavedCase, targets: Targets) -> dict[int, int]:
    """A model's masks hold only numbers. Its summary.json says which name each has."""
    theirs = targets.legend or {}
    pairs = {(own, theirs.get(folded(name))) for name, own in saved.origin.legend.items()}
    shared = {own: label for own, label in pairs if own and label}
    if all(own == label for own, label in pairs if label is not None):
        return {}
    if sorted(shared) != sorted(shared.values()):
        raise DiffosegError(
            f"its model numbers the classes as {saved.origin.legend}, and the data as {theirs}.",
            f"Pass --set 'data.legend={json.dumps(saved.origin.legend)}'.",
            saved.path,
        )
    return shared


def _read_labels(
    path: Path, case: Case, labels: Sequence[int], options: DataOptions
) -> PackedMasks:
    try:
        mask = read_mask(path, case, options)
    except DiffosegError as error:
        if "data.threshold" not in error.fix:
            raise
        fix = "Save integer masks: threshold the values, or draw from them, first."
        raise DiffosegError(error.cause, fix, path) from error
    if unknown := [label for label in labels_in(mask) if label not in labels]:
        raise DiffosegError(
            f"holds the label {unknown[0]}, which is out of range: the data has {list(labels)}.",
            "Save predictions with the raters' label values.",
            path,
        )
    return pack(replace(case, masks={path.name: mask}).stack([path.name], labels), len(labels))


def _extent(path: Path) -> Iterator[np.ndarray]:
    """(n, 3) points in space that enclose all that the file marks."""
    if kind := dicom_kind(path):
        from diffoseg.io import rtstruct, seg

        if kind == "SEG":
            yield from map(corners, seg.frame_grids(path))
        else:
            yield from (points for _, own in rtstruct.named_contours(path) for points in own)
    # Slicer saves an empty segmentation as one voxel, at no place in particular.
    elif (grid := read_grid(path)).placed and max(grid.shape) > 1:
        yield corners(grid)
