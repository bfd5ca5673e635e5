"""`fill`: from each case's real mask, draw what other raters would have drawn."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffoseg import __version__
from diffoseg.bundle.record import RECORD, WEIGHTS
from diffoseg.bundle.reopening import named_in, reopen
from diffoseg.commands.fill_plans import FillRequest, Plan
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import files_digest
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options
from diffoseg.data.prepared import PreparedFolder, write_rater
from diffoseg.data.validation.survey import survey
from diffoseg.evaluation.selection import select_cases
from diffoseg.io.regions import Region, Structures, members
from diffoseg.model import Model, load
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.problems import collect, raise_all, some
from diffoseg.utils.settings import Overrides

_FORMAT = 1
_SUMMARY = "summary.json"
_CASE_RECORD = "model-made.json"


def fill(
    model: StrPath | Model,
    data: StrPath,
    out: StrPath,
    *,
    rater: str | Sequence[str] | None = None,
    num_samples: int = 0,
    given: str | Sequence[str] | None = None,
    split: str = "all",
    steps: int | None = None,
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write `data` as `prepare` does, with a `<rater>.model-made.nii.gz` for each mask drawn.

    With neither `rater` nor `num_samples`, it draws the model's raters whom a case lacks. The same
    call again writes only the cases that are missing.

    Args:
        rater: Draw the best mask of this rater, of several, or of "all".
        num_samples: Draw this many of the panel's samples.
        given: Whose mask to start from where a case has several: a name, or names by preference.
        overrides: `data.` settings, over those that the model was trained with.

    Returns:
        The content of summary.json.
    """
    model = load(model, device=device)
    model.check_takes_given()
    # The model's choice of raters and ranks would rename a lone reader, or miss the absent ones.
    trained_with = model.config.data.model_copy(update={"raters": (), "rank": None})
    options = data_options(overrides, trained_with)
    drawing = {"steps": model.steps_or_default(steps), "seed": whole_number("seed", seed, least=0)}
    named, patients = named_in(overrides), model.training_patients
    cohort = reopen(DataSource(Path(data), real_only=True), options, named, model.spec, patients)
    cohort = cohort.as_classes()
    model.check_structures(cohort)
    request = FillRequest.checked(model, cohort, rater, num_samples, given)
    settings = {
        "diffoseg": __version__,
        "model": str(model.path),
        "weights_sha256": hashlib.sha256((model.path / WEIGHTS).read_bytes()).hexdigest(),
        "raters": list(request.raters),
        "samples": len(request.samples),
        "given": list(request.given),
        "split": split,
        **drawing,
    }
    entries = select_cases(cohort, split)
    job = _Job(model, request, drawing, settings)
    problems: list[DiffosegError] = []
    drawn_by = files_digest([model.path / RECORD, (model.path / WEIGHTS).parent])
    with PreparedFolder(
        data, out, options, force=force, recipe=ascii(settings), model=drawn_by
    ) as prepared:
        if not prepared.resuming:
            prepared.output.update([_SUMMARY])
        _refuse_if_nothing_to_draw(request, entries, cohort.path)
        survey(cohort, entries, mixed=True).raise_if_cases_clash()
        everyone = request.everyone(cohort.raters)
        for entry in progress(
            prepared.begin(replace(cohort, entries=entries, raters=everyone)), "Filling"
        ):
            with collect(problems):
                case = entry.load()
                prepared.write(case, entry.details, partial(job.write, case))
        summary = _summary(prepared, entries, settings)
        with prepared.output.writing() as folder:
            write_json(folder / _SUMMARY, summary)
        prepared.finish(problems)
    _tell(summary, len(entries), prepared.folder)
    raise_all(problems)
    return summary


def _refuse_if_nothing_to_draw(request: FillRequest, entries: list[CaseFiles], path: Path) -> None:
    problems: list[DiffosegError] = []
    for entry in entries:
        with collect(problems):
            if request.samples or request.plan(entry.load()).raters:
                return
    raise_all(problems)
    raise DiffosegError(
        "leaves nothing to draw: every case has the masks asked for.",
        "Ask for others with --rater or --samples, or read only some raters with "
        "--set data.raters=NAME.",
        path,
    )


@dataclass(frozen=True)
class _Job:
    model: Model
    request: FillRequest
    drawing: dict[str, Any]
    settings: dict[str, Any]

    def write(self, case: Case, folder: Path) -> None:
        plan = self.request.plan(case)
        values = np.array(self.model.labels, dtype=np.min_scalar_type(max(self.model.labels)))
        tables = members(self.model.labels, case.structure_names)

        def as_written(mask: np.ndarray) -> np.ndarray | Structures:
            if not case.structures:
                return values[mask]
            return {name: Region.of(inside[mask]) for name, inside in tables.items()}

        files = [
            write_rater(folder, name, as_written(mask), case, model_made=True).name
            for name, mask in self._draw(case, plan)
        ]
        record = {
            "format": _FORMAT,
            "real": list(case.masks),
            "given": plan.given,
            "given_by": plan.given_by,
            "model_made": files,
            "settings": self.settings,
        }
        write_json(folder / _CASE_RECORD, record)

    def _draw(self, case: Case, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
        given = case.stack([plan.given], self.model.labels)[0]
        image = self.model.with_given(
            self.model.prepare(case), torch.from_numpy(given), plan.given_by
        )
        for name, rater in plan.raters.items():
            yield name, self.model.segment_case(image, rater=rater, **self.drawing).numpy()
        if names := self.request.samples:
            samples = self.model.sample_case(image, num_samples=len(names), **self.drawing)
            yield from zip(names, samples.numpy(), strict=True)


def _summary(
    prepared: PreparedFolder, entries: list[CaseFiles], settings: dict[str, Any]
) -> dict[str, Any]:
    """From the cases' own records, so that it covers those of an interrupted run too."""
    cases = {}
    for entry in entries:
        if folder := prepared.case_folder(entry.id):
            record = read_versioned_json(folder / _CASE_RECORD, newest=_FORMAT)
            cases[entry.id] = {k: v for k, v in record.items() if k not in ("format", "settings")}
    drawn = sum(len(case["model_made"]) for case in cases.values())
    return {"format": _FORMAT, "model_made": drawn, "settings": settings, "cases": cases}


def _tell(summary: dict[str, Any], total: int, folder: Path) -> None:
    filled = [case for case in summary["cases"].values() if case["model_made"]]
    if unknown := list(dict.fromkeys(case["given"] for case in filled if not case["given_by"])):
        log.info(
            f"The model does not know {some(unknown)}, so it took those masks as any one rater's."
        )
    asked = summary["settings"]["given"]
    chosen = Counter(c["given"] for c in filled if len(c["real"]) > 1 and c["given"] not in asked)
    if chosen:
        counts = [f"{rater} in {counted(count, 'case')}" for rater, count in chosen.items()]
        log.info(f"Among several real masks it started from {some(counts)}. --given chooses.")
    if len(summary["cases"]) < total:
        log.info(f"Wrote {len(summary['cases'])} of {total} cases to {folder}.")
