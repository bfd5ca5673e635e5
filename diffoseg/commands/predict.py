"""`predict`: a folder of masks for each input image, on that image's own grid."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from diffoseg.commands.prediction_files import SUMMARY_FORMAT, Job
from diffoseg.data.case import Entry
from diffoseg.data.layouts.images import open_inputs
from diffoseg.data.listing import is_prediction
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model, Rater
from diffoseg.inference.point_prompts.outlining import check_takes_points
from diffoseg.inference.point_prompts.points import Point, parse_point, point_text
from diffoseg.inference.reading import reading_options
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, check_output, read_versioned_json
from diffoseg.utils.problems import collect, raise_all, some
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
    at: str | Sequence[float] | None = None,
    representative: bool = False,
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
            millimetres. A model trained on centred crops needs it for a whole scan.
        representative: Draw a set that covers the range evenly, not independent samples.
        overrides: Settings for reading the input, such as {"data.image": "t1"}.
    """
    model = load(model, device=device)
    job = Job(
        model,
        whole_number("num_samples", num_samples, least=1),
        _raters_by_name(model, rater),
        model.steps_or_default(steps),
        whole_number("seed", seed, least=0),
        representative,
        None if at is None else parse_point(at),
    )
    if at is not None:
        check_takes_points(model)
    entries = open_inputs(inputs, reading_options(model, overrides), whole_scans=at is not None)
    if at is not None:
        _refuse_several(entries, inputs)
    if not force:
        _refuse_other_results(Path(inputs), job.at, Path(out) / entries[0].id)
    folder = check_output(out, [entry.id for entry in entries], force=force)
    for entry in entries:
        _refuse_other_content(folder / entry.id)
    problems: list[DiffosegError] = []
    for entry in progress(entries, "Predicting"):
        with collect(problems):
            job.write(entry.load(), folder / entry.id)
    if problems and len(entries) > 1:
        written = len(entries) - len(problems)
        log.info("Wrote %d of %d cases to %s.", written, len(entries), folder)
    raise_all(problems)
    return [folder / entry.id for entry in entries]


def _refuse_several(entries: list[Entry], inputs: StrPath) -> None:
    if len(entries) > 1:
        raise DiffosegError(
            f"holds {len(entries)} images ({some([entry.id for entry in entries], 3)}), "
            "but a point belongs to one.",
            "With --at, give one scan: its file, or its DICOM series' folder.",
            inputs,
        )


def _refuse_other_results(image: Path, at: Point | None, folder: Path) -> None:
    """The usual advice, to pass --force, would replace the masks of another image or lesion."""
    if not ((image.is_file() or at) and (folder / "summary.json").is_file()):
        return
    settings = read_versioned_json(folder / "summary.json", newest=SUMMARY_FORMAT).get(
        "settings", {}
    )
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
            "Give each point its own --out. --force replaces them.",
            folder,
        )


def _refuse_other_content(folder: Path) -> None:
    """`force` replaces a case's whole folder, which must then never be the user's own data."""
    if folder.exists() and not is_prediction([file.name for file in folder.glob("*")]):
        raise DiffosegError(
            "is not an earlier prediction, so --force does not replace it.",
            "Choose another --out.",
            folder,
        )


def _raters_by_name(model: Model, wanted: Rater | Sequence[Rater]) -> dict[str, Rater]:
    several = wanted if isinstance(wanted, Sequence) and not isinstance(wanted, str) else [wanted]
    named: dict[str, Rater] = {}
    for rater in several:
        if rater == "all" and model.raters and "all" not in model.raters:
            named |= {name: name for name in model.raters}
        elif rater is not None:
            if isinstance(rater, str) and "=" in rater and rater not in model.raters:
                rater = _parse_blend(rater)
            elif isinstance(rater, str) and "," in rater and rater not in model.raters:
                raise DiffosegError(
                    f"the model has no rater {rater!r}.", "For several raters, repeat --rater."
                )
            model.prompt_for(rater)
            blend = rater.items() if isinstance(rater, Mapping) else ()
            named[",".join(f"{name}={weight:g}" for name, weight in blend) or str(rater)] = rater
    return named


def _parse_blend(text: str) -> dict[str, float]:
    try:
        pairs = [part.rsplit("=", 1) for part in text.split(",")]
        blend = {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        blend = {}
    if len(blend) != len(text.split(",")):
        raise DiffosegError(
            f"{text!r} is not a blend.",
            "Name each rater once, as in a=0.3,b=0.7. Names with commas blend only in Python.",
        )
    return blend
