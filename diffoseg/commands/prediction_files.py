"""Writing one case's folder: the samples, what they say as a whole, and the raters' masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, Self

from diffoseg import __version__
from diffoseg.bundle.checkpoint import weights_digest
from diffoseg.bundle.pipeline import reading_options
from diffoseg.commands.case_results import CaseResults
from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.evaluation.authorship import authorship
from diffoseg.io.structures import check_format
from diffoseg.model import Model, Rater
from diffoseg.named_raters.blending import raters_by_name
from diffoseg.networks.methods import is_built_in, method_named
from diffoseg.nodules.measuring import measure_lesion
from diffoseg.nodules.outlining import Outliner, check_takes_points
from diffoseg.nodules.overlay import BOLD, RATER_COLOURS, THIN, Outlines, draw_overlay
from diffoseg.nodules.points import Point, parse_points, point_text
from diffoseg.nodules.sizes import headline
from diffoseg.outputs import ResultKind, beside
from diffoseg.scoring.cases import Sampling
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Overrides

Points = str | Sequence[float] | Sequence[str | Sequence[float]]

_ONE_CASE = beside(
    "summary.json",
    *("sample_[0-9][0-9].*", "sample_[0-9][0-9][0-9].*", "consensus.*", "rater_*"),
    *("probability.*", "uncertainty.*", "overlay.png"),
)
PREDICTIONS = ResultKind(
    "predictions", lambda out: [file for case in out.glob("[!.]*/") for file in _ONE_CASE(case)]
)


def image_options(model: Model, overrides: Overrides | None, *, at_points: bool) -> DataOptions:
    """How to read the inputs. A setting that could not act on them is an error."""
    options = reading_options(model.spec, overrides)
    unused = dict.fromkeys(("raters", "observers", "structures", "task"), "no masks are read")
    if at_points:
        unused |= dict.fromkeys(("exif", "lidc"), "a point lies in a scan, and not in a picture")
    for key, reason in unused.items():
        usual = getattr(model.config.data, key), getattr(DataOptions(), key)
        if getattr(options, key) not in usual:
            cause = f"data.{key} would have no effect, because {reason}."
            raise DiffosegError(cause, f"Leave data.{key} out.")
    return options


@dataclass(frozen=True)
class PredictionWriter:
    model: Model
    sampling: Sampling
    raters: dict[str, Rater]
    points: tuple[Point, ...]
    format: str = "nifti"

    @classmethod
    def checked(
        cls,
        model: Model,
        sampling: Sampling,
        rater: Rater | Sequence[Rater],
        at: Points | None,
        format: str = "nifti",
    ) -> Self:
        check_format(format)
        kind = model.config.network.kind
        is_single = is_built_in(kind) and not method_named(kind).diffuses
        if is_single and sampling.steps not in (None, 1, model.config.diffusion.steps):
            cause = f"--steps would have no effect, because {kind} draws a mask in one pass."
            raise DiffosegError(cause, "Leave --steps out.", model.path)
        sampling = replace(sampling, steps=model.steps_or_default(sampling.steps))
        raters, points = (
            raters_by_name(rater, model.raters, model.path),
            () if at is None else parse_points(at),
        )
        if points:
            check_takes_points(model)
        return cls(model, sampling, raters, points, format)

    def write(self, case: Case, folder: Path, at: Point | None) -> None:
        results = CaseResults(folder, case, self.model, self.format, diameters=at is not None)
        if at is None:
            self._whole_image(case, results)
        else:
            self._one_lesion(case, at, results)

    def _whole_image(self, case: Case, results: CaseResults) -> None:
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

    def _one_lesion(self, case: Case, at: Point, results: CaseResults) -> None:
        outliner = Outliner(self.model, case, at)
        sampling, scans = self.sampling, self.model.profile.scans
        box, samples = outliner.sample(
            sampling.num_samples, None, sampling.steps, sampling.seed, sampling.representative
        )
        found = measure_lesion(self.model, case, outliner)
        results.save_samples(samples, box, found.consensus(box, samples))
        raters = {
            name: outliner.segment(rater, sampling.steps, sampling.seed)
            for name, rater in self.raters.items()
        }
        for name, (where, mask) in raters.items():
            results.save_rater(name, mask, where)
        results.save_outline(found.outline)
        results.save_summary({**self._settings(case), "at": list(at)}, lesion=found.summary())
        layers = [
            Outlines("Samples", box, samples, THIN),
            Outlines("Measured outline", found.outline.box, found.outline.inside[None], BOLD, 2),
        ]
        for (name, (where, mask)), colour in zip(raters.items(), cycle(RATER_COLOURS)):
            layers.append(Outlines(f"As {name}", where, mask[None], colour))
        window = scans.display_window if scans else None
        caption = "\n".join([headline(results.folder), *(f"Warning: {w}." for w in found.warnings)])
        picture = draw_overlay(case, outliner.index, layers, window, results.folder.name, caption)
        picture.save(results.folder / "overlay.png", compress_level=1)
        if found.volume is None:
            log.warning(
                f"No lesion was found at {point_text(at)}, so the consensus is empty. overlay.png "
                "shows where that is. --at takes LPS: of a point from 3D Slicer, negate x and y."
            )
        for warning in found.warnings[found.volume is None :]:
            log.warning(f"At {point_text(at)}: {warning}.")

    @cached_property
    def _weights(self) -> str:
        return weights_digest(self.model.network)

    def _settings(self, case: Case) -> dict[str, Any]:
        return {
            "diffoseg": __version__,
            **authorship(self.model, case),
            "weights": self._weights,
            "input": str(case.path.absolute()),
            "samples": self.sampling.num_samples,
            "sampling": self.sampling.kind,
            "steps": self.sampling.steps,
            "seed": self.sampling.seed,
        }
