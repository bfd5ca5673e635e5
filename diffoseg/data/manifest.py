"""The file in which `prepare` keeps what a folder per case cannot show."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from diffoseg.data.layouts.found import Found
from diffoseg.data.listing import full_path
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json, write_json
from diffoseg.utils.names import case_id

MANIFEST = "diffoseg-data.json"
_FORMAT = 1


class CaseRecord(BaseModel):
    patient: str
    attributes: dict[str, str] = {}


class ScanRecord(BaseModel):
    patients: dict[str, str]
    raters: list[str]


class Manifest(BaseModel):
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


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        return Manifest.model_validate(read_versioned_json(path, newest=_FORMAT))
    except ValidationError as error:
        field = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise DiffosegError(
            f"has a missing or wrong field, {field}.",
            "Delete it and run `diffoseg prepare` again.",
            path,
        ) from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest.model_dump())


def manifest_over(folder: Path, ids: list[str]) -> Manifest | None:
    """The manifest of a prepared folder, also when `folder` is just one of its cases."""
    alone = ids == [case_id(full_path(folder).name)]
    return read_manifest(folder) or (read_manifest(full_path(folder).parent) if alone else None)


def order_as_prepared(found: Found) -> None:
    if manifest := manifest_over(found.folder, [item.id for item in found.items]):
        _order_raters(found, manifest)


def _order_raters(found: Found, manifest: Manifest) -> None:
    order = {manifest.rater_names.get(s, s): index for index, s in enumerate(manifest.raters)}
    found.raters = sorted(found.raters, key=lambda rater: order.get(rater, len(order)))


def apply_manifest(found: Found) -> None:
    manifest = manifest_over(found.folder, [item.id for item in found.items])
    if manifest is None:
        return
    if not manifest.complete:
        found.problems.append(
            DiffosegError(
                "`diffoseg prepare` or `fill` was interrupted here, so cases are missing.",
                "Run the same command again to finish it.",
                found.folder,
            )
        )
    _order_raters(found, manifest)
    found.lidc, found.ranked = manifest.lidc, manifest.ranked
    # A prepared case's folder is named by its id, which must not be escaped a second time.
    ids = {case_id(name): name for name in manifest.cases}
    for item in found.items:
        item.id = ids.get(item.id, item.id)
        if record := manifest.cases.get(item.id):
            item.patient, item.attributes = record.patient, record.attributes
            item.own_patient = False
