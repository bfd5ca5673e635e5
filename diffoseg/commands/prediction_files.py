"""Writing one case's folder: the samples, what they say as a whole, and the raters' masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffoseg import __version__
from diffoseg.commands.cases import Sampling
from diffoseg.data.case import Case
from diffoseg.data.io.writing import write_map, write_mask
from diffoseg.evaluation.report.overlay import Overlay
from diffoseg.inference.model import Model, Rater
from diffoseg.inference.point_prompts.outlining import Outliner, check_takes_points
from diffoseg.inference.point_prompts.points import Point, from_ras, parse_point, point_text
from diffoseg.inference.point_prompts.sizes import headline, longest_diameter
from diffoseg.inference.raters.names import raters_by_name
from diffoseg.inference.sizes import size_of, size_unit, spread
from diffoseg.metrics.fusion import VoteMaps, most_frequent
from diffoseg.metrics.packing import pack
from diffoseg.utils.boxes import Box
from diffoseg.utils.console import log
from diffoseg.utils.files import safe_name, write_json
from diffoseg.utils.outputs import ResultKind, beside

SUMMARY_FORMAT = 1
_ONE_CASE = beside(
    "summary.json",
    *("sample_[0-9][0-9].*", "sample_[0-9][0-9][0-9].*", "consensus.*", "rater_*"),
    *("probability.*", "uncertainty.*", "overlay.png"),
)
PREDICTIONS = ResultKind(
    "predictions", lambda out: [file for case in out.glob("[!.]*/") for file in _ONE_CASE(case)]
)


@dataclass(frozen=True)
class PredictionWriter:
    model: Model
    sampling: Sampling
    raters: dict[str, Rater]
    at: Point | None

    @classmethod
    def checked(
        cls,
        model: Model,
        sampling: Sampling,
        rater: Rater | Sequence[Rater],
        at: str | Sequence[float] | None,
    ) -> Self:
        sampling = replace(sampling, steps=model.steps_or_default(sampling.steps))
        raters, point = raters_by_name(model, rater), None if at is None else parse_point(at)
        if point is not None:
            check_takes_points(model)
        return cls(model, sampling, raters, point)

    def write(self, case: Case, folder: Path) -> None:
        results = _Results(folder, case, self.model.labels, diameters=self.at is not None)
        if self.at is None:
            self._whole_image(case, results)
        else:
            self._one_lesion(case, self.at, results)

    def _whole_image(self, case: Case, results: "_Results") -> None:
        model, sampling = self.model, self.sampling
        image = model.prepare(case)
        samples = [model.sample_case(image, **vars(sampling)).numpy()]
        for name, rater in self.raters.items():
            mask = model.segment_case(image, rater=rater, steps=sampling.steps, seed=sampling.seed)
            results.save_rater(name, mask.numpy())
        # Both are let go before the maps are made, which takes the most memory.
        del image
        results.save_samples(samples.pop())
        results.save_summary(self._settings(case))

    def _one_lesion(self, case: Case, at: Point, results: "_Results") -> None:
        outliner = Outliner(self.model, case, at)
        sampling, scans = self.sampling, self.model.profile.scans
        box, samples = outliner.sample(
            sampling.num_samples, None, sampling.steps, sampling.seed, sampling.representative
        )
        consensus = results.save_samples(samples, box)
        raters = {
            name: outliner.segment(rater, sampling.steps, sampling.seed)
            for name, rater in self.raters.items()
        }
        for name, (where, mask) in raters.items():
            results.save_rater(name, mask, where)
        results.save_summary({**self._settings(case), "at": list(at)})
        overlay = Overlay(
            case,
            outliner.index,
            (box, samples),
            consensus,
            raters,
            scans.display_window if scans else None,
        )
        overlay.save(results.folder / "overlay.png", headline(results.folder))
        if not consensus.any():
            log.warning(
                "%s at %s, so the consensus is empty. overlay.png shows where that is. "
                "If the point is RAS, as in 3D Slicer, pass it as LPS: --at %s",
                "Most samples mark nothing" if samples.any() else "No lesion was found",
                point_text(at),
                point_text(from_ras(at)),
            )

    def _settings(self, case: Case) -> dict[str, Any]:
        return {
            "diffoseg": __version__,
            "model": str(self.model.path),
            "input": str(case.path),
            "samples": self.sampling.num_samples,
            "sampling": self.sampling.kind,
            "steps": self.sampling.steps,
            "seed": self.sampling.seed,
        }


class _Results:
    """Saves masks and keeps their sizes. A mask fills the image, or a 3-D box of it."""

    def __init__(
        self, folder: Path, case: Case, labels: tuple[int, ...], *, diameters: bool
    ) -> None:
        self.folder, self._case, self._labels = folder, case, labels
        self._diameters = diameters
        # Each is (classes, measures), the second measure being the diameter.
        self._samples: list[np.ndarray] = []
        self._consensus = np.empty(0)
        self._raters: dict[str, np.ndarray] = {}

    def save_samples(self, samples: np.ndarray, box: Box | None = None) -> np.ndarray:
        """Also saves their maps, and their consensus, which it returns."""
        digits = max(len(str(len(samples) - 1)), 2)
        self._samples = [
            self._save(f"sample_{number:0{digits}d}", samples[number], box)
            for number in range(len(samples))
        ]
        consensus = most_frequent(pack(samples, len(self._labels))).labels(0)
        votes = VoteMaps(samples, len(self._labels))
        del samples
        self._consensus = self._save("consensus", consensus, box)
        probability = self._whole(votes.probability(), box)
        if box is not None and len(self._labels) > 2:
            probability[0] = 1 - probability[1:].sum(0)
        write_map(self.folder / "probability", probability, self._case.geometry)
        del probability
        uncertainty = self._whole(votes.uncertainty(), box)
        write_map(self.folder / "uncertainty", uncertainty, self._case.geometry)
        return consensus

    def save_rater(self, name: str, mask: np.ndarray, box: Box | None = None) -> None:
        self._raters[name] = self._save(f"rater_{safe_name(name)}", mask, box)

    def save_summary(self, settings: dict[str, Any]) -> None:
        classes = {}
        for k, label in enumerate(self._labels[1:]):
            classes[str(label)] = sizes = self._sizes(k, 0)
            if self._diameters:
                sizes["diameter"] = {"unit": "mm", **self._sizes(k, 1)}
        summary = {
            "format": SUMMARY_FORMAT,
            "case": self._case.id,
            "settings": settings,
            "measure": "area" if self._case.image.ndim == 3 else "volume",
            "unit": size_unit(self._case.geometry),
            "classes": classes,
        }
        write_json(self.folder / "summary.json", summary)

    def _sizes(self, *at: int) -> dict[str, Any]:
        return {
            **spread([float(sample[at]) for sample in self._samples]),
            "consensus": float(self._consensus[at]),
            "raters": {name: float(sizes[at]) for name, sizes in self._raters.items()},
        }

    def _save(self, name: str, mask: np.ndarray, box: Box | None) -> np.ndarray:
        geometry, count = self._case.geometry, len(self._labels)
        values = np.array(self._labels, dtype=np.min_scalar_type(max(self._labels)))
        renumbered = self._labels != tuple(range(count))
        labels = values[mask] if renumbered else mask
        write_mask(self.folder / name, self._whole(labels, box), geometry)
        return np.array(
            [
                [
                    size_of(mask, k, geometry),
                    longest_diameter(mask == k, geometry) if self._diameters else 0,
                ]
                for k in range(1, count)
            ]
        )

    def _whole(self, values: np.ndarray, box: Box | None) -> np.ndarray:
        if box is None:
            return values
        shape, channels = self._case.image.shape[1:], values.shape[:-3]
        # NumPy's zeros take no memory until written.
        whole = np.zeros((*channels, *(1, *shape)[-3:]), values.dtype)
        whole[(slice(None),) * len(channels) + box] = values
        return whole.reshape(*channels, *shape)
