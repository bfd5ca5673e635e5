"""Writing the masks that `raters --write` fuses from a case's raters."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from diffoseg.agreement.nesting import nested_labels, nested_structures
from diffoseg.agreement.study import Panel, Study
from diffoseg.data.case import Case
from diffoseg.evaluation.masks import region_of
from diffoseg.io.structures import StructureWriter, file_for
from diffoseg.io.writing import write_map, write_mask
from diffoseg.metrics.fusion import majority
from diffoseg.metrics.packing import PackedMasks
from diffoseg.metrics.staple import staple
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some


def write_fused(
    folder: Path,
    fusions: Sequence[str],
    format: str,
    case: Case,
    panels: Mapping[str, Panel],
    study: Study,
) -> None:
    if format in ("seg", "rtstruct") and not case.has_image:
        raise DiffosegError(
            f"has masks but no scan, and --format {format} must refer to a DICOM series.",
            "Pass --format nifti or --format slicer, or add the scan.",
            case.path,
        )
    several = len(case.structure_names) > 1
    if case.structures and (alone := [name for name in panels if len(panels[name].masks) < 2]):
        also = " and gets no consensus" if fusions else ""
        log.warning(f"{case.id}: only one rater drew {some(alone, 4)}, so it is in no pair{also}.")
        panels = {name: panel for name, panel in panels.items() if name not in alone}
    for fusion in fusions if panels else ():
        stem = folder / fusion / case.id
        if fusion == "mean":
            for name, panel in panels.items():
                write_map(
                    file_for(stem, name, several=several), _shares(panel.masks), case.geometry
                )
            continue
        fuse = majority if fusion == "majority" else _staple
        if case.structures:
            regions = nested_structures(
                {name: region_of(fuse(panel.masks)) for name, panel in panels.items()},
                (own for rater, own in case.structures.items() if rater in study.raters),
            )
        else:
            fused = nested_labels(panels[""].masks, fuse)
            if format == "nifti":
                values = np.array(study.labels, dtype=np.min_scalar_type(max(study.labels)))
                write_mask(stem, values[fused.labels(0)], case.geometry, model_made=True)
                continue
            regions = {name: region_of(fused, k) for k, name in enumerate(study.names)}
        StructureWriter(case, format).write(stem, regions, fusion, several=several)


def _staple(masks: PackedMasks) -> PackedMasks:
    return staple(masks).fused


def _shares(masks: PackedMasks) -> np.ndarray:
    """The foreground's share of the votes, or every label's where there are more than two."""
    shares, rows = np.zeros((len(masks.bits), *masks.shape), np.float32), masks.box()[0]
    for index, share in enumerate(shares):
        share[rows] = sum(masks.region(index, n, rows) for n in range(len(masks))) / np.float32(
            len(masks)
        )
    return (
        shares
        if len(shares) == 1
        else np.concatenate([1 - shares.sum(0, keepdims=True), shares]).clip(0)
    )
