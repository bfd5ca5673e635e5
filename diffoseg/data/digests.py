"""Digests of what inputs hold, wherever they lie. Equal digests let a resume keep its results."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case, CaseFiles
from diffoseg.outputs.manifest import digest
from diffoseg.utils.boxes import bounding_box, whole_box


def digest_of(*parts: Any) -> str:
    """Of arrays, and of anything else by its `repr`, which must be the same in every process."""
    total = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        total.update(f"{(part.dtype.str, part.shape) if is_array else part!a}\n".encode())
        if is_array:
            total.update(np.ascontiguousarray(part).data)
    return total.hexdigest()


def rater_digests(case: Case) -> dict[str, str]:
    """Of what each rater drew, whatever the format and the number type of the files."""
    digests = {}
    for rater in case.raters:
        if case.structures:
            drawn = sorted(case.structures[rater].items())
            parts = [part for name, own in drawn for part in (name, _ends(own.box), own.inside)]
        else:
            box = bounding_box(case.masks[rater])
            parts = [_ends(box), case.masks[rater][box].astype("<u2")]
        digests[rater] = digest_of(case.image.shape[1:], *parts)
    return digests


def case_digest(case: Case) -> str:
    """Of the image, its place in space, and each rater's name and masks. Not of the case's id."""
    image = case.block(whole_box(case.volume_shape)) if case.has_image else None
    place = (case.geometry.affine.round(4) + 0.0, case.geometry.physical, case.centred_crop)
    return digest_of(image, *place, sorted(rater_digests(case).items()), sorted(case.model_made))


def cases_digest(entries: Iterable[CaseFiles]) -> str:
    """Of the cases' ids, patients, splits and content, in their order. It reads each case once."""
    return digest_of(*((e.id, e.patient, e.split, case_digest(e.load())) for e in entries))


def files_digest(paths: Iterable[Path]) -> str:
    """Of the bytes of files, and of all that is not hidden in folders, with the names in there."""
    parts = []
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path).parts
            if file.is_file() and not any(part.startswith(".") for part in name):
                parts.append((name, digest(file)))
    return digest_of(*parts)


def _ends(box: tuple[slice, ...]) -> list[tuple[int, int]]:
    return [(int(side.start), int(side.stop)) for side in box]
