"""The settings that decide what a data set leaves open."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from diffoseg.data.tables import read_table
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Overrides, Settings

MAX_LABEL = 65535


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _task_number(value: Any) -> Any:
    return value.lower().removeprefix("task") if isinstance(value, str) else value


def _absolute(value: Any) -> Any:
    """A model keeps the path, and may be scored from another folder."""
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


class DataOptions(Settings):
    """The `data` section of the settings.

    Attributes:
        image: Names or patterns of the image files in a case's folder, in channel order.
        raters: The raters to read, in order. Empty means all.
        structures: The named structures to read, in order. Empty means all.
        rename: The name to give each structure's name in the files, or a table of `from` and `to`.
        observers: The raters whose names are part of the structures' or the files' names, as in
            GTV_ana or GTV(AB). "none" says that files' names hold no structures either.
        task: Which of QUBIQ's tasks to read.
        series: The SeriesInstanceUID or SeriesNumber to read where a folder holds several.
        channels: The channel count, for files that store channels as slices or grey as RGB.
        legend: The label of each Slicer segment name or mask colour ("#ff0000").
        overlap: Which of two overlapping Slicer segments wins.
        threshold: Make masks binary: values at or above this are foreground.
        background: The value that stands for background in the masks, or "border" for the
            commonest value along each mask's border. None takes 0, and refuses white borders.
        exif: Whether pictures are turned as their EXIF orientation says. None turns them, unless
            the masks fit only the picture as it is stored.
        fill_gaps: Accept a DICOM series that lacks slices, repeating the nearest one instead.
        align: How a mask finds its place. "space" uses its position, "pad" also accepts a smaller
            mask with the image's origin, and "index" ignores positions.
        frame: "ignore" matches a structure set or a SEG to the scan by position alone, though
            its frame of reference differs.
        lidc: Whether the images are LIDC crops. None leaves it to the layout.
        rank: Replace the raters by size ranks. None leaves it to the layout.
        patient: A regular expression that finds the patient in a case's id.
        cases: A table of the cases or patients to keep.
        allow_duplicates: Accept cases with identical images.
        fold: The cross-validation fold, from 0, that serves as the test split.
        folds: The number of folds.
        split_seed: Seed of every split that the data does not give.
    """

    image: Names = ()
    raters: Names = ()
    structures: Names = ()
    rename: Annotated[dict[str, str], BeforeValidator(_renaming)] = Field(default_factory=dict)
    observers: Names = ()
    task: Annotated[NonNegativeInt | None, BeforeValidator(_task_number)] = None
    series: str | None = None
    channels: PositiveInt | None = None
    legend: dict[str, Annotated[int, Field(ge=0, le=MAX_LABEL)]] = Field(default_factory=dict)
    overlap: Literal["error", "first", "last"] = "error"
    threshold: float | None = None
    background: Annotated[int, Field(ge=0, le=MAX_LABEL)] | Literal["border"] | None = None
    exif: bool | None = None
    fill_gaps: bool = False
    align: Literal["space", "pad", "index"] = "space"
    frame: Literal["match", "ignore"] = "match"
    lidc: bool | None = None
    rank: bool | None = None
    patient: str | None = None
    cases: Annotated[str | None, BeforeValidator(_absolute)] = None
    allow_duplicates: bool = False
    fold: NonNegativeInt | NamedFold | None = None
    folds: int = Field(default=4, ge=2)
    split_seed: NonNegativeInt = 0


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
