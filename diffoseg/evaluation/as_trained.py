"""The data that saved masks are scored on, with the patients and splits that their model had."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffoseg.bundle.patients import pattern_withheld
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options, data_settings
from diffoseg.evaluation.authorship import GROUPING, Origin
from diffoseg.evaluation.matching import class_names_of
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Overrides


def cases_for_saved(
    folder: Path,
    saved: Mapping[str, Path],
    source: DataSource,
    split: str | None,
    overrides: Overrides | None,
) -> Dataset:
    """As `cases_to_score` gives them to `evaluate`, if `predict` saved the masks."""
    settings = class_names_of(saved) | dict(overrides or {})
    origins = {each.author: each for each in map(Origin.of, saved.values()) if each.model}
    if not origins or source.options is not None:
        return source.to_score(settings, need_images=False, leave_out=folder)
    from diffoseg.bundle.private_names import restored
    from diffoseg.bundle.reopening import listed_cases, named_in, with_own_split  # Imports MONAI.

    named, records = named_in(overrides), [origin.record() for origin in origins.values()]
    groupings = [
        record.config.data.model_dump(include=set(GROUPING)) if record else origin.grouping
        for origin, record in zip(origins.values(), records, strict=True)
    ]
    withheld = {key for origin in origins.values() for key in origin.withheld} - named
    if "patient" in withheld:
        raise pattern_withheld(source.path)
    # Other data may have too few patients for the model's folds, so they count only if asked for.
    is_split = split not in (None, "all")
    keys = [key for key in GROUPING if key not in named and (is_split or key == "patient")]
    options = data_options(settings, data_options(_shared(groupings, keys, folder)))
    record = next(filter(None, records), None)
    if record and "legend" in withheld:
        others = {"rename", *named}
        options = restored(options, others, record.config.data, record.patients, source.path)
    elif "legend" in withheld:
        raise DiffosegError(
            f"its model is no longer at {next(iter(origins.values())).model}, and only that "
            "knows the labels of the segments that are named after patients.",
            "Put it back, or give the data.legend that it was trained with.",
            folder,
        )
    own = record.patients if record and is_split and len(records) == 1 else None
    if own and "cases" in set(own.withheld) - named:
        source = replace(source, keep=listed_cases(own))
    cohort = source.to_score(data_settings(options), need_images=False, leave_out=folder)
    return with_own_split(cohort, own, named) if own else cohort


def _shared(
    groupings: Sequence[Mapping[str, Any]], keys: Sequence[str], folder: Path
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in keys:
        for value in (each[key] for each in groupings if key in each):
            if (first := settings.setdefault(f"data.{key}", value)) != value:
                fix = "Give the one that fits this data with --set data.patient=PATTERN."
                raise DiffosegError(
                    f"holds the masks of models with different data.{key}: {first} and {value}.",
                    fix if key == "patient" else "Leave --split out to score every saved case.",
                    folder,
                )
    return settings
