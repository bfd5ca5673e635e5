"""`predict`: a folder of masks for each input image, on that image's own grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from diffoseg.commands.case_results import SUMMARY_FORMAT
from diffoseg.commands.prediction_files import PREDICTIONS, Points, PredictionWriter, image_options
from diffoseg.data.case import CaseFiles, files_of
from diffoseg.data.opening import open_inputs, open_scan
from diffoseg.model import Model, Rater, load
from diffoseg.nodules.points import Point, point_text
from diffoseg.nodules.scan_finding import only_volume
from diffoseg.outputs import Output
from diffoseg.scoring.cases import CaseLoop, Sampling, plain_loop
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides


def predict(
    model: StrPath | Model,
    inputs: StrPath,
    out: StrPath,
    *,
    num_samples: int = NUM_SAMPLES,
    rater: Rater | Sequence[Rater] = None,
    steps: int | None = None,
    seed: int = SEED,
    at: Points | None = None,
    representative: bool = False,
    format: str = "nifti",
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> list[Path]:
    """Write the panel's samples for each image in `inputs`, and return the cases' folders.

    An image that cannot be predicted does not stop the others. One error at the end lists all such.

    Args:
        inputs: An image file, a DICOM series, a folder of those, or a data set.
        rater: Also write the best mask of this rater, this blend, several, or "all".
        at: Outline only the lesion at this point of one scan: (x, y, z) or "X,Y,Z", in LPS
            millimetres. A model trained on centred crops needs it for a whole scan. A list of
            points gives a folder for each, numbered from 1.
        representative: Draw a set that covers the range evenly, not independent samples.
        format: Of the masks: "nifti", "seg", "rtstruct" or "slicer".
        overrides: Settings for reading the input, such as {"data.image": "t1"}.
    """
    sampling = Sampling(num_samples, representative, steps, seed)
    writer = PredictionWriter.checked(load(model, device=device), sampling, rater, at, format)
    return write_predictions(writer, inputs, out, overrides, force)


def write_predictions(
    writer: PredictionWriter,
    inputs: StrPath,
    out: StrPath,
    overrides: Overrides | None,
    force: bool,
    loop: CaseLoop = plain_loop,
) -> list[Path]:
    points = writer.points
    options = image_options(writer.model, overrides, at_points=bool(points))
    if points:
        is_chosen = options.series or options.image
        entries = [open_scan(inputs if is_chosen else only_volume(Path(inputs)), options)]
    else:
        entries = open_inputs(inputs, options)
    jobs: list[tuple[CaseFiles, Point | None]] = [(entry, None) for entry in entries]
    if points:
        scan = replace(entries[0], load=cache(entries[0].load))
        names = [f"{scan.id}_{n}" for n in range(1, len(points) + 1)] if points[1:] else [scan.id]
        jobs = [(replace(scan, id=name), at) for name, at in zip(names, points, strict=True)]
    ids = [entry.id for entry, _ in jobs]
    problems: list[DiffosegError] = []
    with Output(out, PREDICTIONS, force=force) as output:
        folder = output.folder
        if not force and len(entries) == 1:
            _refuse_other_results(Path(inputs), jobs[0][1], folder / ids[0])
        superseded = _earlier_of(Path(inputs), output, ids) if force else []
        output.update([*ids, *superseded], inputs=files_of(entries))

        def write(job: tuple[CaseFiles, Point | None]) -> dict[str, Any]:
            entry, at = job
            with collect(problems), output.writing(entry.id) as scratch:
                writer.write(entry.load(), scratch / entry.id, at)
            return {"id": entry.id, "folder": folder / entry.id}

        loop(write, progress(jobs, "Predicting"), len(jobs))
        if superseded and not problems:
            with output.writing(*superseded):
                pass
    if problems and len(jobs) > 1:
        log.info("Wrote %d of %d cases to %s.", len(jobs) - len(problems), len(jobs), folder)
    raise_all(problems)
    return [folder / name for name in ids]


def _earlier_of(inputs: Path, output: Output, ids: Sequence[str]) -> list[str]:
    """The folders from the same input that get no new one, such as that of a third point."""
    names = {name.partition("/")[0] for name in output.earlier()} - set(ids)
    sources = {name: _settings_in(output.folder / name).get("input") for name in sorted(names)}
    paths = {name: Path(source) for name, source in sources.items() if source}
    return [
        name
        for name, path in paths.items()
        # Releases stored the path as it was typed, perhaps in another folder.
        if (path.is_absolute() or path.exists()) and path.resolve().is_relative_to(inputs.resolve())
    ]


def _settings_in(folder: Path) -> dict[str, Any]:
    summary = folder / "summary.json"
    found = read_versioned_json(summary, newest=SUMMARY_FORMAT) if summary.is_file() else {}
    return found.get("settings", {})


def _refuse_other_results(image: Path, at: Point | None, folder: Path) -> None:
    """The usual advice, to pass --force, would replace the masks of another image or lesion."""
    settings = _settings_in(folder)
    earlier = Path(settings.get("input", image))
    if earlier.name == image.name and earlier.resolve() != image.resolve():
        raise DiffosegError(
            f"holds the masks of another image of that name, {earlier}.",
            "Choose another --out, or predict on the folder above both. --force replaces them.",
            folder,
        )
    if at and tuple(settings.get("at", at)) != at:
        raise DiffosegError(
            f"holds the masks for another point, {point_text(settings['at'])}.",
            "Give all points in one command, or each its own --out. --force replaces them.",
            folder,
        )
