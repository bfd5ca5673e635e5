"""One case's predicted masks as files, and their sizes as summary.json."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region, members
from diffoseg.io.structures import StructureWriter, file_for
from diffoseg.io.writing import write_map, write_mask
from diffoseg.metrics.features import Features, as_numbers, feature_values, mean_and_deviation
from diffoseg.metrics.fusion import VoteMaps, most_frequent
from diffoseg.metrics.packing import pack
from diffoseg.model import Model
from diffoseg.utils.boxes import Box, whole_box
from diffoseg.utils.defaults import BAND
from diffoseg.utils.files import safe_name, write_json
from diffoseg.utils.names import case_id

SUMMARY_FORMAT = 1
_CONSENSUS = "consensus"


class CaseResults:
    """A mask holds classes, and fills the image or a 3-D box of it.

    Its author is "consensus", or such as "sample_00" or "rater_ana".

    Args:
        diameter: Gives a mask's diameter in millimetres, if the summary is to have those.
    """

    def __init__(
        self,
        folder: Path,
        case: Case,
        model: Model,
        format: str,
        *,
        diameter: Callable[[np.ndarray, Geometry], float] | None = None,
        features: Features | None = None,
    ) -> None:
        self._features = features or {}
        # By structure, feature and author.
        self._values: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        self.folder, self._case, self._diameter = folder, case, diameter
        self._labels, self._named = model.labels, bool(model.structures)
        self._members = members(model.labels, model.structures)
        self._several = len(model.structures) > 1
        self.writer = StructureWriter(format, case.geometry, case.image.shape[1:], case.path)
        # By structure and author. Regions wait here only for formats with many to a file.
        self._sizes: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        self._regions: dict[str, dict[str, Region]] = defaultdict(dict)

    def save_samples(
        self,
        samples: np.ndarray,
        box: Box | None = None,
        consensus: tuple[Box, np.ndarray] | None = None,
    ) -> None:
        """Also saves their maps, and their consensus: the one given, else their majority."""
        digits = max(len(str(len(samples) - 1)), 2)
        for number, sample in enumerate(samples):
            self._save(f"sample_{number:0{digits}d}", sample, box)
        if consensus is not None:
            self._save(_CONSENSUS, consensus[1], consensus[0])
        if not self._several:
            if consensus is None:
                majority = most_frequent(pack(samples, len(self._labels))).labels(0)
                self._save(_CONSENSUS, majority, box)
                del majority
            votes = VoteMaps(samples, len(self._labels))
            del samples, sample
            self._save_maps(votes, "", box)
            return
        # Structure by structure, since a pixel's votes may be split among combinations.
        for name, inside in self._members.items():
            votes = VoteMaps(samples, len(inside), inside)
            if consensus is None:
                self._save_structure(_CONSENSUS, name, votes.probability() >= 0.5, box)
            self._save_maps(votes, name, box)

    def save_rater(self, name: str, mask: np.ndarray, box: Box | None = None) -> None:
        self._save(f"rater_{name}", mask, box)

    def save_band(self, name: str, inner: Region, outer: Region) -> None:
        """Of one structure. The bands of several may overlap, so they are never one label map."""
        for author, region in zip(BAND, (inner, outer), strict=True):
            if self.writer.format == "nifti":
                several = len(self._members) > 1
                self.writer.write(self.folder / author, {name: region}, author, several=several)
            else:
                self._regions[name][author] = region
            size = round(region.size * float(np.prod(self._case.geometry.spacing)), 3)
            self._sizes[name][author] = (size, 0.0)

    def save_summary(self, settings: dict[str, Any], **more: Any) -> None:
        """Ends the case."""
        for stem, title, regions in self._sets():
            self.writer.write(self.folder / stem, regions, title, several=self._several)
        keys = self._members if self._named else map(str, self._labels[1:])
        classes = {}
        for key, name in zip(keys, self._members, strict=True):
            classes[key] = self._summary(name, 0)
            if band := {edge: own[0] for edge, own in self._sizes[name].items() if edge in BAND}:
                classes[key]["band"] = band
            if features := self._values.get(name):
                classes[key]["features"] = {k: _feature_summary(v) for k, v in features.items()}
            if self._diameter:
                classes[key]["diameter"] = {"unit": "mm", **self._summary(name, 1)}
        dims, physical = len(self._case.geometry.spacing), self._case.geometry.physical
        summary = {
            "format": SUMMARY_FORMAT,
            "case": self._case.id,
            "settings": settings,
            "measure": "area" if self._case.image.ndim == 3 else "volume",
            "unit": f"mm^{dims}" if physical else {2: "pixels", 3: "voxels"}[dims],
            "classes": classes,
            **more,
        }
        write_json(self.folder / "summary.json", summary)

    def _sets(self) -> Iterator[tuple[str, str, dict[str, Region]]]:
        """The files of the formats that hold many masks: each one's stem, title and segments."""
        found = self._regions
        if self.writer.format == "slicer":
            segments = {f"{n}_{a}": region for n in found for a, region in found[n].items()}
            first = sorted(segments, key=lambda name: not name.endswith(_CONSENSUS))
            yield "masks", "", {n: segments[n] for n in first}
        elif found:
            yield _CONSENSUS, _CONSENSUS, {name: own[_CONSENSUS] for name, own in found.items()}
            for name, own in found.items():
                for kind in ("sample", "rater"):
                    stem = f"{kind}s_{case_id(name)}" if len(found) > 1 else f"{kind}s"
                    if segments := {f"{name}_{a}": own[a] for a in own if a.startswith(kind)}:
                        yield stem, f"{kind}s", segments
            edges = {f"{n}_{a}": own[a] for n, own in found.items() for a in BAND if a in own}
            if edges:
                yield "bands", "bands", edges

    def _summary(self, name: str, measure: int) -> dict[str, Any]:
        sizes = {author: own[measure] for author, own in self._sizes[name].items()}
        return {
            **_spread([size for author, size in sizes.items() if author.startswith("sample_")]),
            "consensus": sizes[_CONSENSUS],
            "raters": {a[6:]: size for a, size in sizes.items() if a.startswith("rater_")},
        }

    def _save(self, author: str, mask: np.ndarray, box: Box | None) -> None:
        for name, inside in self._members.items():
            own = np.flatnonzero(inside).tolist()
            self._save_structure(
                author, name, mask == own[0] if len(own) == 1 else inside[mask], box
            )
        if self.writer.format == "nifti" and not self._several:
            values = np.array(self._labels, dtype=np.min_scalar_type(max(self._labels)))
            labels = mask if self._labels == tuple(range(len(values))) else values[mask]
            stem, whole = self.folder / safe_name(author), self._whole(labels, box)
            write_mask(stem, whole, self._case.geometry, model_made=True)

    def _save_structure(self, author: str, name: str, inside: np.ndarray, box: Box | None) -> None:
        geometry = self._case.geometry
        diameter = self._diameter(inside, geometry) if self._diameter else 0.0
        size = round(float(np.count_nonzero(inside) * np.prod(geometry.spacing)), 3)
        self._sizes[name][author] = (size, diameter)
        for key, feature in self._features.items():
            masks = [self._whole(inside, box).copy()]
            (value,) = feature_values(key, feature, self._image, masks, geometry.spacing)
            self._values[name].setdefault(key, {})[author] = value
        if self.writer.format != "nifti":
            self._regions[name][author] = Region.of(self._whole(inside, box))
        elif self._several:
            stem = file_for(self.folder / safe_name(author), name, several=True)
            write_mask(stem, self._whole(inside, box), geometry, model_made=True)

    def _save_maps(self, votes: VoteMaps, name: str, box: Box | None) -> None:
        def save(kind: str, values: np.ndarray) -> None:
            stem = file_for(self.folder / kind, name, several=self._several)
            write_map(stem, values, self._case.geometry)

        probability = self._whole(votes.probability(), box)
        if box is not None and probability.ndim == self._case.image.ndim:
            np.subtract(1, probability[1:].sum(0), out=probability[0])
        save("probability", probability)
        del probability
        save("uncertainty", self._whole(votes.uncertainty(), box))

    @cached_property
    def _image(self) -> np.ndarray:
        case = self._case
        return as_numbers(case.block(whole_box(case.volume_shape)).reshape(case.image.shape))

    def _whole(self, values: np.ndarray, box: Box | None) -> np.ndarray:
        if box is None:
            return values
        shape, channels = self._case.image.shape[1:], values.shape[:-3]
        # NumPy's zeros take no memory until written.
        whole = np.zeros((*channels, *self._case.volume_shape), values.dtype)
        whole[(slice(None),) * len(channels) + box] = values
        return whole.reshape(*channels, *shape)


def _feature_summary(values: dict[str, float]) -> dict[str, Any]:
    """An empty mask has no value."""
    known = {author: None if math.isnan(value) else value for author, value in values.items()}
    samples = [author for author in values if author.startswith("sample_")]
    mean, deviation = mean_and_deviation([values[author] for author in samples])
    return {
        "mean": None if math.isnan(mean) else mean,
        "std": None if math.isnan(deviation) else deviation,
        "samples": [known[author] for author in samples],
        "consensus": known[_CONSENSUS],
        "raters": {a[6:]: value for a, value in known.items() if a.startswith("rater_")},
    }


def _spread(sizes: Sequence[float]) -> dict[str, Any]:
    return {
        "mean": round(float(np.mean(sizes)), 3),
        "std": round(float(np.std(sizes, ddof=1)), 3) if len(sizes) > 1 else None,
        "min": min(sizes),
        "median": round(float(np.median(sizes)), 3),
        "max": max(sizes),
        "samples": list(sizes),
    }
