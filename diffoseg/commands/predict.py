"""`predict`: a folder of masks for each input image, on that image's own grid."""

from collections.abc import Sequence
from pathlib import Path

from diffoseg.data.opening import DataSource, open_inputs
from diffoseg.evaluation.selection import cases_to_score, select_cases
from diffoseg.loading import load
from diffoseg.metrics.features import Features
from diffoseg.model import Model, Rater
from diffoseg.nodules.points import Clicks, Points, parse_points
from diffoseg.nodules.predicting import predict_at
from diffoseg.prediction.writer import PredictionWriter, image_options, write_cases
from diffoseg.scoring.cases import CaseLoop, Sampling, plain_loop
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import raise_all
from diffoseg.utils.settings import Overrides


def predict(
    model: StrPath | Model,
    inputs: StrPath,
    out: StrPath,
    *,
    split: str = "all",
    num_samples: int = NUM_SAMPLES,
    rater: Rater | Sequence[Rater] = None,
    steps: int | None = None,
    seed: int = SEED,
    at: Points | None = None,
    inside: Points | None = None,
    outside: Points | None = None,
    coverage: float | None = None,
    metrics: Features | None = None,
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
        split: Of a data set, only the "train", "val" or "test" cases, as `evaluate` finds them.
        rater: Also write the best mask of this rater, this blend, several, or "all".
        at: Outline only the lesion at this point of one scan: (x, y, z) or "X,Y,Z", in LPS
            millimetres. A model trained on centred crops needs it for a whole scan. A list of
            points gives a folder for each, numbered from 1.
        inside, outside: With one point `at`, points that every mask must hold, or leave out.
        coverage: Also write `inner` and `outer`, a band that holds this share of raters' masks.
        metrics: Features by name, each a function of `image` and `mask`. The summary has their
            values for every mask.
        representative: Draw a set that covers the range evenly, not independent samples.
        format: Of the masks: "nifti", "seg", "rtstruct" or "slicer".
        overrides: Settings for reading the input, such as {"data.image": "t1"}.

    Example:
        >>> run, data = "diffoseg-demo/run", "diffoseg-demo/phantoms"
        >>> folders = diffoseg.predict(run, data, "masks", split="val", num_samples=2)
        >>> sorted(path.name for path in folders[0].glob("sample*"))
        ['sample_00.nii.gz', 'sample_01.nii.gz']
    """
    sampling = Sampling(num_samples, representative, steps, seed)
    model = load(model, device=device)
    writer = PredictionWriter.checked(model, sampling, rater, format, coverage, metrics)
    if inside is not None or outside is not None:
        if at is None or len(parse_points(at)) > 1 or split != "all":
            cause = "--inside and --outside correct the lesion at one point."
            raise DiffosegError(cause, "Give --at once. For arrays, pass clicks to Model.segment.")
        if coverage is not None:
            cause = "a band was not calibrated for outlines that clicks have corrected."
            raise DiffosegError(cause, "Leave out --coverage, or --inside and --outside.")
        clicks = Clicks(*(() if each is None else parse_points(each) for each in (inside, outside)))
        return predict_at(writer, inputs, at, out, overrides, force, clicks=clicks)
    return write_predictions(writer, inputs, at, out, overrides, force, split=split)


def write_predictions(
    writer: PredictionWriter,
    inputs: StrPath,
    at: Points | None,
    out: StrPath,
    overrides: Overrides | None,
    force: bool,
    loop: CaseLoop = plain_loop,
    split: str = "all",
) -> list[Path]:
    if at is not None:
        if split != "all":
            raise DiffosegError("both --at and --split are given.", "A point lies in one scan.")
        return predict_at(writer, inputs, at, out, overrides, force, loop)
    entries = open_inputs(inputs, image_options(writer.model, overrides))
    every = {entry.id for entry in entries}
    chosen = every
    if split != "all":
        dataset = cases_to_score(writer.model, DataSource.of(inputs), overrides)
        raise_all(dataset.problems)
        if not every.issuperset(entry.id for entry in dataset.entries):
            fix = "Leave it out to predict every image."
            raise DiffosegError("holds loose images, and --split needs a data set.", fix, inputs)
        chosen = {entry.id for entry in select_cases(dataset, split)}
    entries = [entry for entry in entries if entry.id in chosen]
    return write_cases(entries, writer.write, inputs, out, force, loop, keep=every - chosen)
