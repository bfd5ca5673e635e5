"""`fill`: from each case's real mask, draw what other raters would have drawn."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffoseg import __version__
from diffoseg.bundle.record import RECORD, WEIGHTS
from diffoseg.bundle.reopening import named_in, reopen
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import files_digest
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options
from diffoseg.data.prepared import PreparedFolder, write_rater
from diffoseg.data.validation.survey import Survey
from diffoseg.evaluation.selection import select_cases
from diffoseg.io.regions import Region, Structures, members
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.names import identity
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

    Example:
        >>> run, data = "diffoseg-demo/run", "diffoseg-demo/phantoms"
        >>> summary = diffoseg.fill(run, data, "filled", split="val", rater="halo", given="tight")
        >>> {case["given"] for case in summary["cases"].values()}
        {'tight'}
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
    filler = _Filler(model, cohort, _listed(rater), num_samples, _listed(given), drawing)
    settings = {
        "diffoseg": __version__,
        "model": str(model.path),
        "weights_sha256": hashlib.sha256((model.path / WEIGHTS).read_bytes()).hexdigest(),
        "raters": list(filler.raters),
        "samples": len(filler.samples),
        "given": list(filler.given),
        "split": split,
        **drawing,
    }
    entries = select_cases(cohort, split)
    problems: list[DiffosegError] = []
    drawn_by = files_digest([model.path / RECORD, (model.path / WEIGHTS).parent])
    with PreparedFolder(
        data, out, options, force=force, recipe=ascii(settings), model=drawn_by
    ) as prepared:
        if not prepared.resuming:
            prepared.output.update([_SUMMARY])
        filler.refuse_if_idle(entries, cohort.path)
        Survey(cohort, entries, mixed=True).raise_if_cases_clash()
        everyone = tuple(dict.fromkeys((*filler.known, *cohort.raters, *filler.samples)))
        due = prepared.begin(replace(cohort, entries=entries, raters=everyone))
        for entry in progress(due, "Filling"):
            with collect(problems):
                case = entry.load()
                prepared.write(case, entry.details, partial(filler.write, case, settings))
        summary = _summary(prepared, entries, settings)
        with prepared.output.writing() as folder:
            write_json(folder / _SUMMARY, summary)
        prepared.finish(problems)
    _tell(summary, len(entries), prepared.folder)
    raise_all(problems)
    return summary


def _listed(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


class _Filler:
    """Which masks to draw for a case, from which real one. Raters are spelt as in the data.

    Attributes:
        known: The model's name for each of its raters.
        samples: A rater's name for each of the panel's samples.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        wanted: Sequence[str],
        num_samples: int,
        given: Sequence[str],
        drawing: dict[str, Any],
    ) -> None:
        self.model, self.given, self.drawing = model, given, drawing
        spellings = {identity(rater): rater for rater in dataset.raters}
        self.known = {spellings.get(identity(rater), rater): rater for rater in model.raters}
        if "all" in wanted and self.known and "all" not in self.known:
            wanted = [*(name for name in wanted if name != "all"), *self.known]
        for name in wanted:
            model.blend_for(self.known.get(name, name))
        for name in given:
            if name not in dataset.raters:
                cause = f"has no real mask by {name!r} to start from."
                raise DiffosegError(cause, suggest(str(name), dataset.raters), dataset.path)
        self.raters = list(dict.fromkeys(spellings.get(identity(name), name) for name in wanted))
        count = whole_number("num_samples", num_samples, least=0)
        self.samples = [f"panel{number:02d}" for number in range(count)]

    def plan(self, case: Case) -> tuple[str, list[str]]:
        """The rater to start from, and those to draw."""
        # Failing a choice, a rater whom the model knows says most, and one to be drawn least.
        usual = sorted(case.masks, key=lambda name: (name in self.raters, name not in self.known))
        given = next(name for name in (*self.given, *usual) if name in case.masks)
        lacking = [name for name in self.known if name not in case.raters]
        wanted = self.raters if self.raters or self.samples else lacking
        return given, [name for name in wanted if name != given]

    def refuse_if_idle(self, entries: list[CaseFiles], path: Path) -> None:
        problems: list[DiffosegError] = []
        for entry in entries:
            with collect(problems):
                if self.samples or self.plan(entry.load())[1]:
                    return
        raise_all(problems)
        raise DiffosegError(
            "leaves nothing to draw: every case has the masks asked for.",
            "Ask for others with --rater or --samples, or read only some raters with "
            "--set data.raters=NAME.",
            path,
        )

    def write(self, case: Case, settings: dict[str, Any], folder: Path) -> None:
        model, (given, raters) = self.model, self.plan(case)
        values = np.array(model.labels, dtype=np.min_scalar_type(max(model.labels)))
        tables = members(model.labels, case.structure_names)

        def save(name: str, classes: np.ndarray) -> str:
            mask: np.ndarray | Structures = values[classes]
            if case.structures:
                mask = {key: Region.of(inside[classes]) for key, inside in tables.items()}
            return write_rater(folder, name, mask, case, model_made=True).name

        start = torch.from_numpy(case.stack([given], model.labels)[0])
        image = model.with_given(model.prepare(case), start, self.known.get(given))
        files = [
            save(name, model.segment_case(image, rater=self.known[name], **self.drawing).numpy())
            for name in raters
        ]
        if self.samples:
            samples = model.sample_case(image, num_samples=len(self.samples), **self.drawing)
            files += map(save, self.samples, samples.numpy())
        record = {"format": _FORMAT, "real": list(case.masks), "given": given}
        record |= {"given_by": self.known.get(given), "model_made": files, "settings": settings}
        write_json(folder / _CASE_RECORD, record)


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
