"""The settings that decide what a data set leaves open."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from diffoseg.data.tables import read_table
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Overrides, Settings, setting

MAX_LABEL = 65535


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _task_number(value: Any) -> Any:
    return value.lower().removeprefix("task") if isinstance(value, str) else value


def _absolute(value: Any) -> Any:
    """A benchmark keeps the path, and may be resumed from another folder."""
    return str(Path(value).expanduser().absolute()) if isinstance(value, str | Path) else value


def _renaming(value: Any) -> Any:
    """A model keeps the table's content, and not its path."""
    if not isinstance(value, str | Path):
        return value
    path, names = Path(value).expanduser(), dict[str, str]()
    for row in read_table(path, ("from", "to")):
        old, new = row.cells["from"], row.cells["to"]
        if old and new and names.setdefault(old, new) != new:
            cause = f"line {row.line} renames {old!r} a second time."
            raise DiffosegError(cause, "Keep one of the lines.", path)
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
NamedFold = Literal["dpersona-0", "dpersona-1", "dpersona-2", "dpersona-3"]
Label = Annotated[int, Field(ge=0, le=MAX_LABEL)]


class DataOptions(Settings):
    """The `data` section of the settings."""

    image: Names = setting((), "Names or patterns of a case's image files, in channel order")
    prior: str | None = setting(None, "The name of each case's probability map by another model")
    raters: Names = setting((), "The raters to read, in order. Empty means all.")
    structures: Names = setting((), "The named structures to read, in order. Empty means all.")
    rename: Annotated[dict[str, str], BeforeValidator(_renaming)] = setting(
        {}, "New names for structures, or a table with the columns `from` and `to`"
    )
    observers: Names = setting((), "Raters named within names such as `GTV_ana`, or `none`")
    task: Annotated[NonNegativeInt | None, BeforeValidator(_task_number)] = setting(
        None, "Which of QUBIQ's tasks to read"
    )
    series: str | None = setting(None, "The DICOM series to read among several, by UID or number")
    channels: PositiveInt | None = setting(None, "Their count, if stored as slices or grey as RGB")
    legend: dict[str, Label] = setting({}, "The label of each Slicer segment or colour (`#ff0000`)")
    overlap: Literal["error", "first", "last"] = setting("error", "Which Slicer segment wins")
    threshold: float | None = setting(None, "Make masks binary: values from this up are inside")
    background: Label | Literal["border"] | None = setting(
        None, "The masks' background, or `border` for each mask's own. Unset: 0, unless in doubt."
    )
    exif: bool | None = setting(None, "Turn pictures as EXIF says. Unset: if masks then fit.")
    fill_gaps: bool = setting(False, "Accept missing DICOM slices, and repeat the nearest")
    align: Literal["space", "pad", "index"] = setting(
        "space", "Place masks by position. `pad` also takes smaller ones; `index` ignores position."
    )
    frame: Literal["match", "ignore"] = setting(
        "match", "`ignore` reads DICOM outlines whatever their frame of reference"
    )
    lidc: bool | None = setting(None, "The images are LIDC crops. Unset: the layout decides.")
    rank: bool | None = setting(None, "Replace raters by ranks of size. Unset: the layout decides.")
    patient: str | None = setting(None, "A regular expression that finds the patient in a case id")
    cases: Annotated[str | None, BeforeValidator(_absolute)] = setting(
        None, "A table of the cases or patients to keep"
    )
    attributes: Annotated[str | None, BeforeValidator(_absolute)] = setting(
        None, "A table of the cases' or patients' attributes, by which scores are split"
    )
    allow_duplicates: bool = setting(False, "Accept cases with identical images")
    fold: NonNegativeInt | NamedFold | None = setting(None, "The fold, from 0, to test on")
    folds: int = setting(4, "The number of folds", ge=2)
    split_seed: NonNegativeInt = setting(0, "Seed of every split that the data does not give")


class _Sections(Settings):
    data: DataOptions


def data_options(overrides: Overrides | None, base: DataOptions | None = None) -> DataOptions:
    """`base`, or the defaults, with overrides such as `{"data.task": 1}` applied."""
    return _Sections(data=base or DataOptions()).updated(overrides).data


def data_settings(options: DataOptions) -> dict[str, Any]:
    """The overrides that give `options`."""
    return {f"data.{k}": v for k, v in options.model_dump(exclude_defaults=True).items()}


def set_flag(key: str, value: object) -> str:
    """What to type to give a setting its value, for a message."""
    text = json.dumps(value) if isinstance(value, dict) else value
    return f"--set {shlex.quote(f'data.{key}={text}')}"
