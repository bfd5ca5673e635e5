"""Writing one case's folder: the samples, what they say as a whole, and the raters' masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from diffoseg import __version__
from diffoseg.commands.case_results import CaseResults
from diffoseg.commands.cases import Sampling
from diffoseg.data.case import Case
from diffoseg.data.structures.writing import check_format
from diffoseg.evaluation.report.overlay import Overlay
from diffoseg.inference.model import Model, Rater
from diffoseg.inference.point_prompts.outlining import Outliner, check_takes_points
from diffoseg.inference.point_prompts.points import Point, from_ras, parse_point, point_text
from diffoseg.inference.point_prompts.sizes import headline
from diffoseg.inference.raters.names import raters_by_name
from diffoseg.utils.console import log
from diffoseg.utils.outputs import ResultKind, beside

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
    format: str = "nifti"

    @classmethod
    def checked(
        cls,
        model: Model,
        sampling: Sampling,
        rater: Rater | Sequence[Rater],
        at: str | Sequence[float] | None,
        format: str = "nifti",
    ) -> Self:
        check_format(format)
        sampling = replace(sampling, steps=model.steps_or_default(sampling.steps))
        raters, point = raters_by_name(model, rater), None if at is None else parse_point(at)
        if point is not None:
            check_takes_points(model)
        return cls(model, sampling, raters, point, format)

    def write(self, case: Case, folder: Path) -> None:
        results = CaseResults(folder, case, self.model, self.format, diameters=self.at is not None)
        if self.at is None:
            self._whole_image(case, results)
        else:
            self._one_lesion(case, self.at, results)

    def _whole_image(self, case: Case, results: CaseResults) -> None:
        model, sampling = self.model, self.sampling
        (image,) = model.batched([model.prepare(case)])
        samples = [model.sample_case(image, **vars(sampling)).numpy()]
        for name, rater in self.raters.items():
            mask = model.segment_case(image, rater=rater, steps=sampling.steps, seed=sampling.seed)
            results.save_rater(name, mask.numpy())
        # Both are let go before the maps are made, which takes the most memory.
        del image
        results.save_samples(samples.pop())
        results.save_summary(self._settings(case))

    def _one_lesion(self, case: Case, at: Point, results: CaseResults) -> None:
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
