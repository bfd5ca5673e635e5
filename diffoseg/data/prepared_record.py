"""The file in which `prepare` keeps what a folder per case cannot show."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json
from diffoseg.utils.names import case_id

RECORD_FILE = "diffoseg-data.json"
_FORMAT = 1


class CaseRecord(BaseModel):
    patient: str
    attributes: dict[str, str] = {}


class ScanRecord(BaseModel):
    patients: dict[str, str]
    raters: list[str]


class FolderRecord(BaseModel):
    """What a prepared folder holds.

    Attributes:
        source: A digest of the source's path and settings, which tells a rerun from other work.
        complete: Every case has been tried.
        raters: The names of the raters' files, in order.
        rater_names: Each rater's own name, by the name of their files.
        structures: Each named structure, by the name of its files.
        scans: The finished scans of a LIDC download, by folder, with each case's patient.
    """

    format: int = _FORMAT
    source: str
    complete: bool = False
    raters: list[str] = []
    rater_names: dict[str, str] = {}
    structures: dict[str, str] = {}
    lidc: bool = False
    ranked: bool = False
    cases: dict[str, CaseRecord] = {}
    scans: dict[str, ScanRecord] = {}


def read_record(folder: Path) -> FolderRecord | None:
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    try:
        return FolderRecord.model_validate(read_versioned_json(path, newest=_FORMAT))
    except ValidationError as error:
        field = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise DiffosegError(
            f"has a missing or wrong field, {field}.",
            "Delete it and run `diffoseg prepare` again.",
            path,
        ) from None


def record_over(folder: Path, cases: list[CaseFiles]) -> FolderRecord | None:
    """The record of a prepared folder, also when `folder` is just one of its cases."""
    alone = [case.id for case in cases] == [case_id(full_path(folder).name)]
    return read_record(folder) or (read_record(full_path(folder).parent) if alone else None)


def as_prepared(dataset: Dataset, record: FolderRecord | None) -> Dataset:
    """`dataset`, with what the record keeps of its raters and patients."""
    if record is None:
        return dataset
    if not record.complete:
        cause = "`diffoseg prepare` or `fill` was interrupted here, so cases are missing."
        fix = "Run the same command again to finish it."
        dataset.problems.append(DiffosegError(cause, fix, dataset.folder))
    dataset.raters = tuple(record.rater_names.get(stem, stem) for stem in record.raters)
    dataset.lidc, dataset.ranked = record.lidc, record.ranked
    # A prepared case's folder is named by its id, which must not be escaped a second time.
    ids = {case_id(name): name for name in record.cases}
    for case in dataset.entries:
        case.id = ids.get(case.id, case.id)
        if own := record.cases.get(case.id):
            case.patient, case.attributes = own.patient, own.attributes
            case.own_patient = False
    return dataset
