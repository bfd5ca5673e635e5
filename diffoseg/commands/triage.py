"""`triage`: where raters will disagree in each image, and which cases to send for a second read."""

from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.pipeline import reading_options
from diffoseg.data.case import Case, files_of
from diffoseg.data.listing import TRIAGE_MAPS
from diffoseg.data.opening import open_inputs
from diffoseg.io.writing import write_map
from diffoseg.loading import load
from diffoseg.metrics.agreement import Disagreement, disagreement
from diffoseg.metrics.packing import PackedMasks, pack
from diffoseg.model import Model
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import NUM_SAMPLES, SEED, TRIAGE_ORDERS, TRIAGE_TABLE
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

_FORMAT = 1
_RECORD = "triage.json"
_TRIAGE = ResultKind(
    "triage", beside(_RECORD, TRIAGE_TABLE, *(f"*/{name}.*" for name in TRIAGE_MAPS))
)


def triage(
    model: StrPath | Model,
    inputs: StrPath,
    out: StrPath,
    *,
    by: str = TRIAGE_ORDERS[0],
    num_samples: int = NUM_SAMPLES,
    steps: int | None = None,
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Write two maps for each image in `inputs`, and triage.csv, which ranks the cases.

    An image that cannot be read does not stop the others. One error at the end lists all such.

    Args:
        inputs: An image file, a DICOM series, a folder of those, or a data set.
        by: Rank by the disputed "pixels", or by the "relative" disagreement, 1 - IoU.
        num_samples: For the panel, and for each rater.
        overrides: Settings for reading the input, such as {"data.image": "t1"}.

    Returns:
        The table's rows, the most disputed case first.

    Example:
        >>> image = "diffoseg-demo/phantoms/phantom0000/image.nii.gz"
        >>> (row,) = diffoseg.triage("diffoseg-demo/run", image, "triage", num_samples=4)
        >>> 0 <= row["disagreement_relative"] <= 1
        True
    """
    if by not in TRIAGE_ORDERS:
        raise DiffosegError(f"cases cannot be ranked by {by!r}.", suggest(str(by), TRIAGE_ORDERS))
    model = load(model, device=device)
    if len(model.raters) < 2:
        raise DiffosegError(
            "this model cannot draw as two raters, so it cannot say where they disagree.",
            "Train it with --stage 2 on two or more raters, or use the uncertainty map of "
            "`diffoseg predict`.",
            model.path,
        )
    drawing = {
        "num_samples": whole_number("num_samples", num_samples, least=1),
        "steps": model.steps_or_default(steps),
        "seed": whole_number("seed", seed, least=0),
    }
    entries = open_inputs(inputs, reading_options(model.spec, overrides))
    rows: list[dict[str, Any]] = []
    problems: list[DiffosegError] = []
    with Output(out, _TRIAGE, force=force) as output:
        output.replace([TRIAGE_TABLE, _RECORD, *(e.id for e in entries)], inputs=files_of(entries))
        for entry in progress(entries, "Looking for disagreement"):
            with collect(problems), output.writing(entry.id) as folder:
                rows.append(_write_maps(model, entry.load(), folder, drawing))
        if rows:
            rows.sort(key=lambda row: -row[f"disagreement_{by}"])
            rows = [{"rank": place, **row} for place, row in enumerate(rows, start=1)]
            source = {"diffoseg": __version__, "model": str(model.path), "input": str(inputs)}
            settings = {**source, "by": by, "samples": drawing.pop("num_samples"), **drawing}
            with output.writing() as folder:
                write_json(
                    folder / _RECORD, {"format": _FORMAT, "cases": len(rows), "settings": settings}
                )
                write_text(
                    folder / TRIAGE_TABLE, as_csv([[*rows[0]], *([*r.values()] for r in rows)])
                )
        output.commit(problems)
    if rows and problems:
        log.info("Ranked %d of %d cases in %s.", len(rows), len(entries), Path(out, TRIAGE_TABLE))
    raise_all(problems)
    return rows


def expected_disagreement(
    model: Model,
    case: Case,
    *,
    num_samples: int,
    steps: int | None = None,
    seed: int = SEED,
) -> Disagreement:
    image = model.prepare(case)

    def samples(rater: str | None) -> PackedMasks:
        # An even spread estimates these means with less noise than independent draws.
        masks = model.sample_case(
            image, num_samples=num_samples, rater=rater, steps=steps, seed=seed, stratified=True
        )
        return pack(masks.numpy(), len(model.labels))

    return disagreement(samples(None), {rater: samples(rater) for rater in model.raters})


def _write_maps(model: Model, case: Case, out: Path, drawing: dict[str, Any]) -> dict[str, Any]:
    """Return the case's row of the table."""
    found = expected_disagreement(model, case, **drawing)
    for name in TRIAGE_MAPS:
        write_map(out / case.id / name, getattr(found, name), case.geometry)
    return {
        "case": case.id,
        "patient": case.patient,
        "disagreement_pixels": round(found.pixels, 2),
        "disagreement_relative": round(found.relative, 4),
        "size_pixels": round(found.size, 2),
        **{f"against_panel/{rater}": round(n, 2) for rater, n in found.departures.items()},
    }
