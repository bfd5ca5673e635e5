"""Predictions that any tool has saved: a folder of samples, or one mask, for each case."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import existing
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.masks import labels_in, read_mask
from diffoseg.data.reading.structures import Parts, read_parts
from diffoseg.evaluation.authorship import Origin
from diffoseg.evaluation.locating import Place, visible
from diffoseg.evaluation.masks import packed
from diffoseg.evaluation.measures import SCORES_FILE
from diffoseg.evaluation.per_case import Prediction
from diffoseg.evaluation.saved_outlines import AUTHORED, NOT_MASKS, SOLE, own_name
from diffoseg.evaluation.saved_structures import Legend, Targets, saved_parts
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.regions import Region, label_name, nothing
from diffoseg.io.structures import dicom_kind, is_slicers
from diffoseg.metrics.packing import PackedMasks, join, pack
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import safe_name
from diffoseg.utils.names import composed, folded, natural
from diffoseg.utils.problems import some, warn_of
from diffoseg.utils.publishing import settle

LAYOUT = "Save <case>/sample_00.nii.gz and so on, or one <case>.nii.gz. PNG, NRRD and MHA work too."
# All that a tool may leave in the folder of a case in which it found nothing.
_NOTES = (".json", ".log", ".txt")


@dataclass(frozen=True)
class SavedCase:
    """The files of one case.

    Attributes:
        prompted: Each `rater_<name>` by name.
        parts: For named structures, where each author's are. The samples and the prompted masks
            are then authors, and not files.
        absent: The tool saved nothing for the case, which reads as empty masks.
        relabel: The data's label for each of a model's, where their named classes differ in order.
    """

    path: Path
    samples: Sequence[Any]
    prompted: Mapping[str, Any]
    origin: Origin = field(default_factory=Origin)
    parts: Parts | None = None
    absent: bool = False
    relabel: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def of_nothing(cls, path: Path, like: "SavedCase | None" = None) -> "SavedCase":
        """With as many samples and prompts as `like`."""
        samples = [SOLE] * (len(like.samples) if like else 1)
        prompted = dict.fromkeys(like.prompted if like else (), SOLE)
        origin = Origin(sampling=like.origin.sampling) if like else Origin()
        return cls(path, samples, prompted, origin, {SOLE: {}}, absent=True)

    @property
    def files(self) -> list[Path]:
        if self.parts is None:
            return [*self.samples, *self.prompted.values()]
        parts = (part for own in self.parts.values() for each in own.values() for part in each)
        return list(dict.fromkeys(part.path for part in parts))

    def regions(self, case: Case, options: DataOptions) -> dict[str, dict[str, Region]]:
        """By author and structure."""
        self.origin.check_image(case, self.path)
        warnings: list[DiffosegError] = []
        found = read_parts(self.parts or {}, case, self._reading(options), warnings)
        warn_of(warnings)
        return found

    def read_structures(self, case: Case, options: DataOptions) -> dict[str, Prediction]:
        """A structure that a tool leaves out is one that it did not find."""
        found, shape = self.regions(case, options), case.image.shape[1:]

        def masks(name: str, *authors: str) -> PackedMasks:
            return packed((found[each].get(name) or nothing(len(shape)) for each in authors), shape)

        predictions = {}
        for name in case.structure_names:
            prompted = {rater: masks(name, author) for rater, author in self.prompted.items()}
            predictions[name] = Prediction(masks(name, *self.samples), prompted)
        return predictions

    def _reading(self, options: DataOptions) -> DataOptions:
        # A threshold meant for the raters' files must not let probabilities pass as masks.
        options = options.model_copy(update={"threshold": None})
        # diffoseg's own have the background 0, whatever the raters' files are like.
        return options.model_copy(update={"background": 0}) if self.origin.model else options

    def read(self, case: Case, labels: Sequence[int], options: DataOptions) -> Prediction:
        """One file is unpacked at a time, so a volume's samples need not fit in memory."""
        if self.parts is None:
            self.origin.check_image(case, self.path)
        found = {} if self.parts is None else self.regions(case, options)
        back = {theirs: mine for mine, theirs in self.relabel.items()}
        own = [back.get(label, label) for label in labels]

        def one(source: Any) -> PackedMasks:
            if self.parts is None:
                return _read(source, case, own, self._reading(options))
            classes = self._flattened(found[source], case, own, options.overlap)
            return pack(classes[None], len(labels))

        samples = join([one(source) for source in self.samples])
        return Prediction(samples, {name: one(source) for name, source in self.prompted.items()})

    def _flattened(
        self, regions: Mapping[str, Region], case: Case, labels: Sequence[int], overlap: str
    ) -> np.ndarray:
        classes = np.zeros(case.image.shape[1:], np.uint8)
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
        return classes


def predicted_cases(folder: Path) -> dict[str, Path]:
    """Each case's folder or file, by the case id that its name gives."""
    if not existing(folder).is_dir():
        raise DiffosegError("is a file, not a folder of predictions.", LAYOUT, folder)
    settle(folder)
    found = _masks_in(folder)
    for path in visible(folder):
        if path.is_dir() and not (path / SCORES_FILE).exists():
            _add_once(found, composed(path.name), path)
    if not found:
        raise DiffosegError("holds no predictions.", LAYOUT, folder)
    return found


def list_cases(
    places: Mapping[str, Place],
    cohort: Dataset,
    labels: Sequence[int],
    legend: Legend | None = None,
) -> dict[str, SavedCase]:
    """By case id, as `places` is. Whatever a file names is matched to the data's by that name."""
    targets = Targets.of(cohort, labels, legend or {})
    named = [place for place in places.values() if cohort.structures or _has_names(place, targets)]
    parts = saved_parts(named, targets)

    def listed(place: Place) -> SavedCase:
        path = place.path
        is_bare = path.is_dir() and all(file.suffix.lower() in _NOTES for file in visible(path))
        if is_bare and not place.dicom:
            return SavedCase.of_nothing(path)
        if place in parts:
            saved = _list_structures(place, parts[place])
        else:
            saved = _list_masks(path, cohort.raters)
        return replace(saved, relabel=_relabelling(saved, targets))

    return {case: listed(place) for case, place in places.items()}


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


def _has_names(place: Place, targets: Targets) -> bool:
    path = place.path
    if place.dicom or any(map(is_slicers, visible(path) if path.is_dir() else [path])):
        return True
    if not (targets.legend and path.is_dir()):
        return False
    # A folder may hold a file for each class, named as the raters' segments are.
    names = [own_name(file, path.name) for file in _masks_in(path).values()]
    if any(map(targets.find, names)):
        return True
    masks = [name for name in names if name not in NOT_MASKS]
    is_plain = len(targets.names) == 1 and not any(map(AUTHORED.fullmatch, masks))
    return is_plain and any(map(targets.is_other, masks))


def _list_structures(place: Place, parts: Parts) -> SavedCase:
    path = place.path
    prompted = {author[6:]: author for author in parts if author.startswith("rater_")}
    samples = [author for author in parts if author.startswith("sample_")]
    samples = samples or [author for author in parts if author not in prompted.values()]
    if len(samples) > 1 and not samples[0].startswith("sample_"):
        raise DiffosegError(f"holds {some(samples, 3)}, but no sample_*.", LAYOUT, path)
    if not samples:
        if prompted or not (place.dicom or _holds_masks(path)):
            raise DiffosegError("holds zero samples.", LAYOUT, path)
        return SavedCase.of_nothing(path)
    used = {author: parts[author] for author in (*samples, *prompted.values())}
    return SavedCase(path, sorted(samples, key=natural), prompted, Origin.of(path), used)


def _holds_masks(path: Path) -> bool:
    files = visible(path) if path.is_dir() else [path]
    files = [file for file in files if split_suffix(file.name)[0] not in NOT_MASKS]
    return any(file.is_dir() or file_kind(file) for file in files)


def _list_masks(path: Path, raters: Sequence[str]) -> SavedCase:
    if not path.is_dir():
        return SavedCase(path, [path], {})
    # MONAI's SaveImage starts each name with the case's.
    files = {s.removeprefix(f"{composed(path.name)}_"): f for s, f in _masks_in(path).items()}
    prompts = {stem[6:]: file for stem, file in files.items() if stem.startswith("rater_")}
    prompted = {r: prompts.pop(safe_name(r)) for r in raters if safe_name(r) in prompts}
    prompted |= {unquote(name): file for name, file in prompts.items()}
    samples = [file for stem, file in files.items() if stem.startswith("sample_")]
    if not samples:
        samples = [f for s, f in files.items() if s not in NOT_MASKS and f not in prompted.values()]
        if len(samples) > 1:
            names = some([file.name for file in samples], 3)
            raise DiffosegError(f"holds {names}, but no sample_* files.", LAYOUT, path)
    if not samples:
        only = ", only probabilities" if "probability" in files else ""
        raise DiffosegError(f"holds zero samples{only}.", LAYOUT, path)
    return SavedCase(path, samples, prompted, Origin.of(path))


def check_alike(cases: Sequence[SavedCase]) -> None:
    """Scores depend on the samples' count and kind, so a mean over unlike cases means nothing."""
    first = cases[0]
    for case in cases:
        if len(case.samples) != len(first.samples):
            raise DiffosegError(
                f"holds {len(case.samples)} samples, but {first.path} holds {len(first.samples)}.",
                "Save the same number of samples for every case.",
                case.path,
            )
        if (own := case.origin.sampling) != first.origin.sampling:
            raise DiffosegError(
                f"holds {own} samples, but {first.path} holds {first.origin.sampling} ones.",
                "Predict every case with --representative, or every case without. "
                "Samples with no summary.json count as independent.",
                case.path,
            )
        if odd := sorted(set(case.prompted) ^ set(first.prompted)):
            raise DiffosegError(
                f"only one of this and {first.path} holds rater_{odd[0]}.",
                "Save the same raters' masks for every case.",
                case.path,
            )


def _masks_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in visible(folder):
        stem, kind = split_suffix(path.name)
        if not path.is_dir() and (kind or dicom_kind(path)):
            _add_once(found, composed(stem), path)
    return found


def _add_once(found: dict[str, Path], name: str, path: Path) -> None:
    if found.setdefault(name, path) != path:
        raise DiffosegError(f"has the same name as {found[name].name}.", "Remove one.", path)


def _read(path: Path, case: Case, labels: Sequence[int], options: DataOptions) -> PackedMasks:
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
