"""Writing one case's folder: the samples, what they say as a whole, and the raters' masks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from diffoseg import __version__
from diffoseg.bands import LEVELS, Bands, level_index
from diffoseg.bundle.pipeline import reading_options
from diffoseg.bundle.record import weights_digest
from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.options import DataOptions
from diffoseg.evaluation.authorship import authorship
from diffoseg.io.regions import members
from diffoseg.io.structures import check_format
from diffoseg.metrics.features import CONTRACT, Features, is_feature
from diffoseg.model import Model, Rater
from diffoseg.named_raters.blending import raters_by_name
from diffoseg.networks.methods import is_built_in, method_named
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.panel import PanelSamples, image_kind
from diffoseg.prediction.files import SUMMARY_FORMAT, CaseResults
from diffoseg.scoring.cases import CaseLoop, Sampling
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides

_ONE_CASE = beside(
    "summary.json",
    *("sample_[0-9][0-9].*", "sample_[0-9][0-9][0-9].*", "consensus.*", "rater_*"),
    *("probability.*", "uncertainty.*", "overlay.png"),
)
PREDICTIONS = ResultKind(
    "predictions", lambda out: [file for case in out.glob("[!.]*/") for file in _ONE_CASE(case)]
)


def image_options(
    model: Model, overrides: Overrides | None, unused: Mapping[str, str] | None = None
) -> DataOptions:
    """How to read the inputs. A setting that could not act on them is an error.

    Args:
        unused: More such settings, each with the reason.
    """
    options = reading_options(model.spec, overrides)
    of_masks = dict.fromkeys(("raters", "observers", "structures", "task"), "no masks are read")
    for key, reason in {**of_masks, **(unused or {})}.items():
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
    format: str = "nifti"
    coverage: float | None = None
    features: Features | None = None

    @classmethod
    def checked(
        cls,
        model: Model,
        sampling: Sampling,
        rater: Rater | Sequence[Rater],
        format: str = "nifti",
        coverage: float | None = None,
        features: Features | None = None,
    ) -> Self:
        check_format(format)
        if coverage is not None:
            coverage = LEVELS[level_index(coverage)]
            model.outlines.of(None)
        if features is not None and not (
            isinstance(features, Mapping)
            and all(
                isinstance(n, str) and callable(f) and is_feature(f) for n, f in features.items()
            )
        ):
            raise DiffosegError("metrics must hold features, by name.", CONTRACT)
        kind = model.config.network.kind
        is_single = is_built_in(kind) and not method_named(kind).diffuses
        if is_single and sampling.steps not in (None, 1, model.config.diffusion.steps):
            cause = f"--steps would have no effect, because {kind} draws a mask in one pass."
            raise DiffosegError(cause, "Leave --steps out.", model.path)
        sampling = replace(sampling, steps=model.steps_or_default(sampling.steps))
        raters = raters_by_name(rater, model.raters, model.path)
        return cls(model, sampling, raters, format, coverage, features)

    def write(self, entry: CaseFiles, folder: Path) -> None:
        case = entry.load()
        results = CaseResults(folder, case, self.model, self.format, features=self.features)
        model, sampling = self.model, self.sampling
        image = model.prepare(case)
        if widths := self.band_widths(image_kind(case.image.ndim - 1)):
            save_bands(results, model.panels(image, case.image, case.geometry.spacing), widths)
        samples = [model.sample_case(image, **vars(sampling)).numpy()]
        for name, rater in self.raters.items():
            mask = model.segment_case(image, rater=rater, steps=sampling.steps, seed=sampling.seed)
            results.save_rater(name, mask.numpy())
        # Both are let go before the maps are made, which takes the most memory.
        del image
        results.save_samples(samples.pop())
        results.save_summary(self.settings(case))

    def band_widths(self, kind: str) -> dict[str, float]:
        """By structure, if bands are wanted."""
        if self.coverage is None:
            return {}
        model = self.model
        names = list(members(model.labels, model.structures))
        # `calibrate` has said which structures had too few patients.
        known = [name for name in names if name in model.outlines.of(kind).widths] or names
        return {name: model.outlines.band_width(kind, name, self.coverage) for name in known}

    @cached_property
    def _weights(self) -> str:
        return weights_digest(self.model.network)

    def settings(self, case: Case) -> dict[str, Any]:
        return {
            "diffoseg": __version__,
            **authorship(self.model, case),
            "weights": self._weights,
            "input": str(case.path.absolute()),
            "samples": self.sampling.num_samples,
            "sampling": self.sampling.kind,
            "steps": self.sampling.steps,
            "seed": self.sampling.seed,
            **({} if self.coverage is None else {"coverage": self.coverage}),
        }


def save_bands(
    results: CaseResults, panels: Mapping[str, PanelSamples], widths: Mapping[str, float]
) -> None:
    for name, width in widths.items():
        results.save_band(name, *Bands(panels[name]).at(width))


def write_cases(
    entries: Sequence[CaseFiles],
    write: Callable[[CaseFiles, Path], None],
    inputs: StrPath,
    out: StrPath,
    force: bool,
    loop: CaseLoop,
    keep: Collection[str] = (),
) -> list[Path]:
    """Have `write` fill a folder for each entry. One that fails does not stop the others.

    With `force`, earlier cases of `inputs` that get no new folder go, but for those in `keep`.
    """
    ids = [entry.id for entry in entries]
    problems: list[DiffosegError] = []
    with Output(out, PREDICTIONS, force=force) as output:
        folder = output.folder
        if not force and len({entry.load for entry in entries}) == 1:
            _refuse_other_image(Path(inputs), folder / ids[0])
        superseded = _earlier_of(Path(inputs), output, [*ids, *keep]) if force else []
        output.update([*ids, *superseded], inputs=files_of(entries))

        def work(entry: CaseFiles) -> dict[str, Any]:
            with collect(problems), output.writing(entry.id) as scratch:
                write(entry, scratch / entry.id)
            return {"id": entry.id, "folder": folder / entry.id}

        loop(work, progress(entries, "Predicting"), len(entries))
        if superseded and not problems:
            with output.writing(*superseded):
                pass
    if problems and len(entries) > 1:
        log.info("Wrote %d of %d cases to %s.", len(entries) - len(problems), len(entries), folder)
    raise_all(problems)
    return [folder / name for name in ids]


def _earlier_of(inputs: Path, output: Output, ids: Sequence[str]) -> list[str]:
    """The folders from the same input that get no new one, such as that of a third point."""
    names = {name.partition("/")[0] for name in output.earlier()} - set(ids)
    sources = {name: settings_in(output.folder / name).get("input") for name in sorted(names)}
    paths = {name: Path(source) for name, source in sources.items() if source}
    return [
        name
        for name, path in paths.items()
        # Releases stored the path as it was typed, perhaps in another folder.
        if (path.is_absolute() or path.exists()) and path.resolve().is_relative_to(inputs.resolve())
    ]


def settings_in(folder: Path) -> dict[str, Any]:
    summary = folder / "summary.json"
    found = read_versioned_json(summary, newest=SUMMARY_FORMAT) if summary.is_file() else {}
    return found.get("settings", {})


def _refuse_other_image(image: Path, folder: Path) -> None:
    """The usual advice, to pass --force, would replace the masks of another image."""
    earlier = Path(settings_in(folder).get("input", image))
    if earlier.name == image.name and earlier.resolve() != image.resolve():
        raise DiffosegError(
            f"holds the masks of another image of that name, {earlier}.",
            "Choose another --out, or predict on the folder above both. --force replaces them.",
            folder,
        )
