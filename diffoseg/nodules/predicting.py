"""`predict --at`: a folder of masks for the lesion at each point of one scan."""

import json
from dataclasses import asdict, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.options import DataOptions
from diffoseg.io.structures import StructureWriter
from diffoseg.metrics.features import Features
from diffoseg.metrics.fusion import most_frequent
from diffoseg.metrics.packing import pack
from diffoseg.model import Model
from diffoseg.nodules.measuring import Measurement, in_words, longest_diameter
from diffoseg.nodules.overlay import RATER_COLOURS, Outlines, save_overlay
from diffoseg.nodules.points import Clicks, Point, Points, parse_points, point_text
from diffoseg.nodules.scans import ScanPlace
from diffoseg.panel import image_kind
from diffoseg.prediction.files import CaseResults
from diffoseg.prediction.writer import (
    PredictionWriter,
    image_options,
    save_bands,
    settings_in,
    write_cases,
)
from diffoseg.scoring.cases import CaseLoop, Sampling, plain_loop
from diffoseg.utils.boxes import Box
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides


def predict_at(
    writer: PredictionWriter,
    inputs: StrPath,
    at: Points,
    out: StrPath,
    overrides: Overrides | None,
    force: bool,
    loop: CaseLoop = plain_loop,
    clicks: Clicks | None = None,
) -> list[Path]:
    """`at` is one point or several, whose folders are then numbered from 1."""
    points = parse_points(at)
    scan = ScanPlace(Path(inputs)).open(scan_options(writer.model, overrides))
    names = [f"{scan.id}_{n}" for n in range(1, len(points) + 1)] if points[1:] else [scan.id]
    earlier = None if force else settings_in(Path(out, names[0])).get("at")
    if earlier and tuple(earlier) != points[0]:
        # The usual advice, to pass --force, would replace the masks of another lesion.
        raise DiffosegError(
            f"holds the masks for another point, {point_text(earlier)}.",
            "Give all points in one command, or each its own --out. --force replaces them.",
            Path(out, names[0]),
        )
    read = cache(scan.load)

    def write(entry: CaseFiles, folder: Path) -> None:
        _write_lesion(writer, read(), points[names.index(entry.id)], clicks, folder)

    return write_cases([replace(scan, id=name) for name in names], write, inputs, out, force, loop)


def scan_options(model: Model, overrides: Overrides | None) -> DataOptions:
    """How to read the scans that points lie in, for a model that can take points."""
    if model.config.input.position != "centre":
        raise DiffosegError(
            "this model was trained on whole images, not on crops centred on a lesion.",
            "Use `predict` without --at: it outlines everything that it finds in the image.",
            model.path,
        )
    if model.spec.dims != 2:
        raise DiffosegError(
            "the lesion at a point is followed from slice to slice, but this model is 3-D.",
            "Use a 2-D model, or `predict` without --at on a block centred on the lesion.",
            model.path,
        )
    reason = "a point lies in a scan, and not in a picture"
    return image_options(model, overrides, unused=dict.fromkeys(("exif", "lidc"), reason))


def _write_lesion(
    writer: PredictionWriter, scan: Case, point: Point, clicks: Clicks | None, folder: Path
) -> None:
    widths = writer.band_widths(image_kind(scan.image.ndim - 1, at_point=True))
    found, sampling = Measurement(writer.model, scan, point, clicks), writer.sampling
    results, samples = save_samples(found, folder, sampling, writer.format, writer.features)
    if widths:
        save_bands(results, found.outliner.panels(), widths)
    layers = [samples]
    for (name, rater), colour in zip(writer.raters.items(), cycle(RATER_COLOURS)):
        box, mask = found.outliner.segment(rater, sampling.steps, sampling.seed)
        results.save_rater(name, mask, box)
        layers.append(Outlines(f"As {name}", box, mask[None], colour))
    write_outline(results.writer, folder, found)
    points = {"at": list(point), **(asdict(clicks) if clicks else {})}
    results.save_summary(writer.settings(scan) | points, lesion=found.summary())
    save_overlay(folder, found, layers, folder.name, headline(folder))
    if found.volume is None:
        log.warning(
            f"No lesion was found at {point_text(point)}, so the consensus is empty. overlay.png "
            "shows where that is. --at takes LPS: of a point from 3D Slicer, negate x and y."
        )
    for warning in found.warnings[found.volume is None :]:
        log.warning(f"At {point_text(point)}: {warning}.")


def save_samples(
    found: Measurement,
    folder: Path,
    sampling: Sampling,
    format: str,
    features: Features | None = None,
) -> tuple[CaseResults, Outlines]:
    """The results lack their summary so far."""
    outliner = found.outliner
    box, samples = outliner.sample(**vars(sampling))
    measures: dict[str, Any] = {"diameter": longest_diameter, "features": features}
    results = CaseResults(folder, outliner.scan, outliner.model, format, **measures)
    results.save_samples(samples, box, _consensus(found, box, samples))
    return results, Outlines("Samples", box, samples)


def _consensus(found: Measurement, box: Box, samples: np.ndarray) -> tuple[Box, np.ndarray]:
    """The most frequent class among the samples that outline the lesion.

    Like the volume, it is what readers draw if they call it a lesion. It is empty only where
    nothing was found: if the samples agree on no voxel, it is the measured outline.
    """
    marking = samples[samples.any((1, 2, 3))]
    if len(marking):
        agreed = most_frequent(pack(marking, int(marking.max()) + 1)).labels(0)
        if agreed.any():
            return box, agreed
    if found.volume is None:
        return box, np.zeros_like(samples[0])
    drawn = found.panel[1]
    commonest = drawn.dtype.type(np.bincount(drawn[drawn > 0]).argmax())
    return found.outline.box, commonest * found.outline.inside


def write_outline(
    writer: StructureWriter, folder: Path, found: Measurement, name: str = "lesion"
) -> None:
    """The one mask that has a measurement's volume."""
    writer.write(folder / "outline", {name: found.outline_on_scan}, "outline", several=False)


def headline(folder: Path) -> str:
    """What `predict --at` found, from the summary in a case's folder."""
    summary = json.loads((folder / "summary.json").read_bytes())
    point, total = point_text(summary["settings"]["at"]), summary["settings"]["samples"]
    if summary["lesion"]["volume"] is None:
        return f"Nothing was found at {point}: every sample is empty."
    unit = summary["unit"]
    lines = [f"At {point}: {in_words(summary['lesion'], summary['measure'], unit)}"]
    for label, sizes in summary["classes"].items():
        name = "it" if len(summary["classes"]) == 1 else f"class {label}"
        masks = {"consensus": sizes["consensus"], **sizes["raters"]}
        shown = (
            f"{who} {f'{size:,.1f} {unit}' if size else 'empty'}" for who, size in masks.items()
        )
        marked = np.count_nonzero(sizes["samples"])
        lines.append(f"{marked} of {total} model-made samples outline {name}: {'; '.join(shown)}.")
    return "\n".join(lines)
