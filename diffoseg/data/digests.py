"""Digests of what inputs hold, wherever they lie. Equal digests let a resume keep its results."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import LABEL_MAP, Case, CaseFiles
from diffoseg.outputs.manifest import digest
from diffoseg.utils.boxes import whole_box


def digest_of(*parts: Any) -> str:
    """Of arrays, and of anything else by its `repr`, which must be the same in every process."""
    total = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        total.update(f"{(part.dtype.str, part.shape) if is_array else part!a}\n".encode())
        if is_array:
            total.update(np.ascontiguousarray(part).data)
    return total.hexdigest()


def case_digest(case: Case) -> str:
    """Of the image, its place in space, and each rater's name and masks. Not of the case's id."""
    image = case.block(whole_box(case.volume_shape)) if case.has_image else None
    place = (case.geometry.affine.round(4) + 0.0, case.geometry.physical, case.centred_crop)
    parts = [image, case.image.shape[1:], *place, sorted(case.raters), sorted(case.model_made)]
    parts += sorted(item for item in case.undrawn.items() if item[1])
    parts += [] if case.prior is None else [case.prior]
    for name in sorted(case.structure_names) or [LABEL_MAP]:
        for rater, region in sorted(case.regions(name).items()):
            ends = [(int(side.start), int(side.stop)) for side in region.box]
            smallest = np.min_scalar_type(region.inside.max(initial=0))  # Whatever the file's type.
            parts += [name, rater, ends, region.inside.astype(smallest, copy=False)]
    return digest_of(*parts)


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
