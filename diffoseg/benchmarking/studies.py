"""The folder of a study that trains and scores several models, and can be resumed."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.writing import MODEL, PROMPTS
from diffoseg.data.case import CaseFiles
from diffoseg.data.digests import cases_digest, digest_of, files_digest
from diffoseg.data.options import DataOptions
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import FORMAT, SCORES_FILE
from diffoseg.evaluation.results import SCORES
from diffoseg.model import Model
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.evaluate import score_model
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.outputs import Output, ResultKind, beside
from diffoseg.utils.problems import some
from diffoseg.utils.publishing import settle
from diffoseg.utils.settings import Overrides

_FORMAT = 1


def started_with(out: StrPath, name: str, *, resume: bool) -> dict[str, Any] | None:
    """The record of the study in `out`. One that is replacing it counts when resuming."""
    places = [Output(out, _kind(name, ())).pending] * resume + [Path(out)]
    path = next((place / name for place in places if (place / name).is_file()), None)
    return read_versioned_json(path, newest=_FORMAT) if path else None


@contextmanager
def study(
    out: StrPath,
    name: str,
    record: dict[str, Any],
    files: Sequence[str],
    folders: Sequence[str],
    *,
    resume: bool,
    force: bool,
    inputs: Iterable[Path] = (),
    may_grow: Sequence[str] = (),
    assumed: Mapping[str, Any] | None = None,
) -> Iterator[Output]:
    """Own `out`, where all results come from the settings in `record`, which is saved as `name`.

    Args:
        files: What the study writes itself.
        folders: The runs and scores, which go into the output's `working_folder()`.
        may_grow: The keys of `record` that list rows, to which a resumed study may add.
        assumed: The values of the keys that an older record lacks.
    """
    if resume and force:
        raise DiffosegError("both resume and force are given.", "Continue the run, or replace it.")
    record = json.loads(json.dumps({"format": _FORMAT, **record}))
    with Output(out, _kind(name, files), force=force, resume=resume) as output:
        output.protect(inputs)
        stored = started_with(out, name, resume=resume)
        if resume and stored:
            fixed = {k: v for k, v in {**(assumed or {}), **stored}.items() if k not in may_grow}
            if differing := list(dict.fromkeys(_differences(fixed, record, name))):
                raise DiffosegError(
                    f"was started with other data or settings: {some(differing, 3)}.",
                    "Resume it as it was, or start again with --force.",
                    Path(out) / name,
                )
            output.holding = (output.pending / name).is_file()
            if any(record[key] != stored.get(key, []) for key in may_grow):
                with output.writing() as scratch:
                    write_json(scratch / name, record)
        elif stored and not force:
            raise DiffosegError(
                "is there already, from an earlier study.",
                "Pass --resume to continue it, or --force to replace it, or choose another --out.",
                Path(out) / name,
            )
        else:
            output.claim([name, *files, *filter(output.earlier, folders)])
            with output.writing() as scratch:
                write_json(scratch / name, record)
        if output.holding:
            output.resumable = True
            output.retire([*files, *folders])
        yield output
        if output.holding:  # Only now, since a replacement that fails must leave them.
            for folder in folders:
                for run in (output.folder / folder, *(output.folder / folder).glob("seed*/")):
                    RunFolder(run).abandon()


@dataclass(frozen=True)
class ScoredSplit:
    """The cases on which a study scores its models, and how they are read."""

    data: StrPath
    split: str
    options: DataOptions
    entries: Sequence[CaseFiles]
    convention: str

    @cached_property
    def _digest(self) -> str:
        attributes = [sorted(entry.attributes.items()) for entry in self.entries]
        return digest_of(cases_digest(self.entries), attributes, self.options, self.convention)

    def score(self, model: Model, sampling: Sampling, out: Path, title: str) -> None:
        """Scores in `out` are kept only if the same model, cases and settings gave them."""
        inputs = digest_of(FORMAT, __version__, self._digest, _model_digest(model), sampling)
        settle(out)
        with suppress(DiffosegError):
            stored = read_versioned_json(out / SCORES_FILE, newest=FORMAT)
            if stored.get("source", {}).get("inputs") == inputs:
                log.info(f"{title} is already scored.")
                return
        log.info(f"Scoring the {sampling.kind} samples of {title}.")
        score_model(
            model,
            self.data,
            out,
            sampling,
            split=self.split,
            metrics=None,
            device=None,
            force=True,
            overrides=every_setting(self.options),
            convention=self.convention,
            inputs=inputs,
        )


def every_setting(options: DataOptions) -> dict[str, Any]:
    """Defaults too, so that no model's own settings choose other cases than the study's."""
    return {f"data.{key}": value for key, value in options.flat().items()}


def _model_digest(model: Model) -> str:
    weights = (tensor.cpu().numpy() for tensor in model.network.state_dict().values())
    adapted = files_digest([model.path / PROMPTS])
    about = (model.raters, model.config.model_dump_json(), model.training_patients.trained)
    return digest_of(*weights, adapted, *about)


def check_given_once(overrides: Overrides | None, **flags: object) -> None:
    """A flag would silently take the place of a setting of the same meaning."""
    budget = ("train.minutes", "train.iterations")
    settings = {"minutes": budget, "iterations": budget, "folds": ("data.folds", "data.fold")}
    for flag, value in flags.items():
        for key in settings.get(flag, ("seed",)):
            if value is not None and key in (overrides or {}):
                raise DiffosegError(f"both --{flag} and {key} are given.", "Leave one out.")


def as_published(comparison: Comparison, output: Output) -> Comparison:
    """The comparison with the paths that its files have once the study is whole."""
    for run in comparison["runs"]:
        run["files"] = [f.replace(str(output.pending), str(output.folder), 1) for f in run["files"]]
    return comparison


def _kind(name: str, files: Sequence[str]) -> ResultKind:
    return ResultKind("study", beside(name, *files), parts=(MODEL, SCORES))


def _differences(stored: Any, wanted: Any, name: str) -> list[str]:
    """The keys whose values differ. A setting that only one of the records has is none."""
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return [] if stored == wanted else [name]
    return [
        found
        for key in stored
        if key in wanted or "." not in key
        for found in (_differences(stored[key], wanted[key], key) if key in wanted else [key])
    ]
