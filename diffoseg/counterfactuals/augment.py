"""`diffoseg augment`: a data set with all its cases, and synthetic ones that it lacked."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.bundle.record import WEIGHTS
from diffoseg.bundle.reopening import named_in
from diffoseg.counterfactuals.checks import Checks, doubts
from diffoseg.counterfactuals.cohort import PREDICTED, Cohort, open_cohort
from diffoseg.counterfactuals.editing import Editor
from diffoseg.counterfactuals.mechanisms import conditioned
from diffoseg.counterfactuals.record import RECORD, read_generator
from diffoseg.counterfactuals.report import page
from diffoseg.counterfactuals.requests import (
    Request,
    Setting,
    outside_the_data,
    settings_in,
    to_balance,
    variable_index,
)
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import files_digest
from diffoseg.data.options import data_options
from diffoseg.data.prepared import PreparedFolder
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CONDITIONINGS, MODES, SEED
from diffoseg.utils.devices import DeviceName, choose_device
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.groups import Groups, as_typed, number_in, two_meanings
from diffoseg.utils.names import distinct, listed
from diffoseg.utils.rng import seed_of
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import Cell, as_csv

ATTRIBUTES, OUTSIDE, SUMMARY, REPORT = FILES = (
    *("attributes.csv", "outside.csv", "augmentation.json", "report.html"),
)
MOST_CASES = 1_000_000
_FORMAT = 1


def augment(
    generator: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    balance: str | Sequence[str] = (),
    do: Mapping[str, object] | None = None,
    count: int | None = None,
    conditioning: str = CONDITIONINGS[0],
    mode: str = MODES[0],
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write `data` as `prepare` does, with synthetic cases made from its training cases.

    The same call again writes only the cases that are missing.

    Args:
        balance: Fill up the groups of these attributes, until all are as large as the largest.
        do: Or make a case of every training case, with these attributes' values.
        count: Make this many cases instead.
        conditioning: What the other attributes do. Under "causal" the effects follow, under
            "undirected" all are drawn anew, and under "deterministic" all stay.
        mode: "edit" keeps a case's own shape and look, and "sample" draws new ones.

    Returns:
        The content of augmentation.json, with `effectiveness`, `distances` and `warnings`.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=8, shape=(16, 16))
        >>> made = diffoseg.generator(data, "gen", attributes="size", iterations=2)
        >>> diffoseg.augment(made, data, "more", balance="size", count=2)["made"]
        2
    """
    for value, choices in ((conditioning, CONDITIONINGS), (mode, MODES)):
        if value not in choices:
            raise DiffosegError(f"{value!r} is not known.", suggest(str(value), choices))
    if bool(balance := listed(balance)) == bool(do):
        raise DiffosegError("one option must say what to make.", "Give either --balance or --do.")
    if count is not None and whole_number("count", count, least=1) > MOST_CASES:
        raise DiffosegError(f"count is {count:,}.", f"Ask for at most {MOST_CASES:,} cases.")
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    folder, home = Path(generator), choose_device(device)
    record, network = read_generator(folder, home)
    variables, settings = record.variables, settings_in(record.variables, do or {})
    indices = [*settings] or list(dict.fromkeys(variable_index(variables, n) for n in balance))
    options = data_options(overrides, record.config.data)
    if options.prior:
        raise DiffosegError("a synthetic case has no data.prior.", "Leave that setting out.")
    about: dict[str, Any] = {
        "set": [variables[i].name for i in indices],
        "conditioning": conditioning,
        "mode": mode,
    }
    about |= {
        "do": {variables[i].name: variables[i].text_of(v) for i, v in settings.items()},
        "seed": seed,
    }
    made_by = files_digest([folder / RECORD, folder / WEIGHTS])
    recipe = ascii([__version__, about, count, made_by])
    with PreparedFolder(data, out, options, force=force, recipe=recipe) as prepared:
        if not prepared.resuming:
            prepared.output.update(FILES)
        given, real = open_cohort(record, Path(data), options, named_in(overrides))
        editor = Editor(record, network, home, real.ranked)
        cohort = Cohort(given, real, editor)
        sources = np.resize(rng.permutation(len(cohort.training)), count or len(cohort.training))
        wanted: Iterable[Setting] = ((source, settings) for source in np.sort(sources).tolist())
        if balance:
            wanted = to_balance(variables, cohort.values, indices, count, rng)
        maker = _Maker(cohort, editor, conditioning, mode, seed)
        requests = maker.requests(wanted, rng)
        entries = [*cohort.dataset.entries, *map(maker.entry, requests)]
        learnt_from = sorted({*given.learnt_from, *cohort.patients})
        whole = replace(cohort.dataset, entries=entries, learnt_from=learnt_from)
        log.info(f"Making {counted(len(requests), 'case')} from {len(cohort.training):,}.")
        for entry in progress(prepared.begin(whole), "Writing"):
            prepared.write(entry.load(), entry.details)
        summary = {"format": _FORMAT, "diffoseg": __version__, **about}
        summary |= _checked(maker, requests, about["set"])
        outside = [[each.id, each.outside] for each in requests if each.outside]
        with prepared.output.writing() as scratch:
            write_text(scratch / ATTRIBUTES, _attributes_csv(entries, cohort.predicted))
            write_text(scratch / OUTSIDE, as_csv([["case", "reason"], *outside]))
            write_json(scratch / SUMMARY, summary)
            write_text(scratch / REPORT, page(summary, record, cohort, requests, maker.make))
        prepared.finish([])
    return summary


@dataclass(frozen=True)
class _Maker:
    cohort: Cohort
    editor: Editor
    conditioning: str
    mode: str
    seed: int

    def requests(self, wanted: Iterable[Setting], rng: np.random.Generator) -> list[Request]:
        cohort, variables = self.cohort, self.editor.record.variables
        values, counts, names, rows = cohort.values, Counter[int](), [], []
        for source, settings in wanted:
            counts[source] += 1
            names.append(f"{cohort.training[source].id}_synthetic{counts[source]}")
            new = conditioned(variables, values[source], settings, self.conditioning, values, rng)
            rows.append((source, values[source], new))
        names = distinct([*(entry.id for entry in cohort.dataset.entries), *names])[-len(names) :]
        asked = np.array([new for *_, new in rows])
        reasons = outside_the_data(variables, values, cohort.patients, asked)
        return [Request(n, *row, why) for n, row, why in zip(names, rows, reasons, strict=True)]

    def entry(self, request: Request) -> CaseFiles:
        source = self.cohort.training[request.source]
        pairs = zip(self.editor.record.variables, request.new, strict=True)
        attributes = {each.name: each.text_of(value) for each, value in pairs}
        own: dict[str, Any] = {
            "attributes": attributes,
            "source": source.id,
            "load": partial(self.make, request),
        }
        return CaseFiles(request.id, patient=source.patient, split="train", **own)

    def make(self, request: Request) -> Case:
        """It depends on the request and the seed alone, so an interrupted run can go on."""
        rng = np.random.default_rng(seed_of(self.seed, request.id))
        source, sample = self.cohort.training[request.source].load(), self.mode == "sample"
        made = self.editor.edited(source, request.old, request.new, rng, sample=sample)
        return replace(made, id=request.id, model_made=frozenset(made.raters))


def _checked(maker: _Maker, requests: Sequence[Request], names: Sequence[str]) -> dict[str, Any]:
    checks = Checks(maker.cohort, maker.editor, maker.make)
    effectiveness = checks.effectiveness(requests)
    reasons = Counter(each.outside for each in requests if each.outside)
    warnings = doubts(effectiveness, names) + [
        f"For {count:,} of the {counted(len(requests), 'made case')}, the request lies outside "
        f"the data: {reason}."
        for reason, count in reasons.most_common()
    ]
    for warning in warnings:
        log.warning(warning)
    return {
        "training": len(maker.cohort.training),
        "made": len(requests),
        "outside": reasons.total(),
        "effectiveness": effectiveness,
        "distances": checks.distances(requests),
        "warnings": warnings,
    }


def _attributes_csv(entries: Sequence[CaseFiles], predicted: Mapping[str, dict[str, str]]) -> str:
    given = [{**entry.attributes, **predicted.get(entry.id, {})} for entry in entries]
    names = sorted(dict.fromkeys(chain(*given)), key=lambda name: name.startswith(PREDICTED))
    real = [entry.attributes for entry in entries if not entry.source]
    columns = [
        _cells([own.get(name, "") for own in given], {own.get(name, "") for own in real})
        for name in names
    ]
    rows = [[e.id, e.source, *cells] for e, *cells in zip(entries, *columns, strict=True)]
    header = ["case", "source", *(f"table/{n}" if n == "source" else n for n in names)]
    return as_csv([header, *rows])


def _cells(column: Sequence[str], real: set[str]) -> Sequence[Cell]:
    """A negative number as text would get an apostrophe, lest it be taken for a formula."""
    if not Groups.of(column).of_numbers or two_meanings(real):
        return column
    spelt = {number_in(text): text for text in sorted(real)}

    def cell(text: str) -> Cell:
        number = number_in(text)
        text = text if number is None or text in real else spelt.get(number, text)
        # Such digits as 1.10 may be a code, which a number would spell otherwise.
        if number is None or (text.replace(".", "").isdigit() and text != as_typed(number)):
            return text
        return int(number) if number.is_integer() else number

    return [*map(cell, column)]
