"""`predict`: a folder of masks for each input image, on that image's own grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.console import log, progress
from diffoseg.data.case import Case
from diffoseg.data.inputs import open_inputs
from diffoseg.data.listing import is_prediction
from diffoseg.data.options import DataOptions, data_options
from diffoseg.data.problems import collect, raise_all
from diffoseg.data.writing import write_map, write_mask
from diffoseg.defaults import NUM_SAMPLES, SEED
from diffoseg.devices import DeviceName
from diffoseg.errors import DiffosegError, whole_number
from diffoseg.files import StrPath, atomic, check_output, read_versioned_json, safe_name, write_json
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model, Rater
from diffoseg.inference.summaries import Votes, size_of, size_unit, spread
from diffoseg.settings import Overrides

_FORMAT = 1


def predict(
    model: StrPath | Model,
    inputs: StrPath,
    out: StrPath,
    *,
    num_samples: int = NUM_SAMPLES,
    rater: Rater | Sequence[Rater] = None,
    steps: int | None = None,
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> list[Path]:
    """Write the panel's samples for each image in `inputs`, and return the cases' folders.

    An image that cannot be predicted does not stop the others. One error at the end lists all such.

    Args:
        inputs: An image file, a DICOM series, a folder of those, or a data set.
        rater: Also write the best mask of this rater, this blend, several, or "all".
        overrides: Settings for reading the input, such as {"data.image": "t1"}.
    """
    model = load(model, device=device)
    job = _Job(
        model,
        whole_number("num_samples", num_samples, least=1),
        _raters_by_name(model, rater),
        model.steps_or_default(steps),
        whole_number("seed", seed, least=0),
    )
    entries = open_inputs(inputs, _reading_options(model, overrides))
    if not force and Path(inputs).is_file():
        _refuse_namesake(Path(inputs), Path(out) / entries[0].id)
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


def _reading_options(model: Model, overrides: Overrides | None) -> DataOptions:
    options, channels = data_options(overrides, model.config.data), model.description.facts.channels
    # With no masks beside a file, only the model can tell its channels from slices.
    if channels > 1 and options.channels is None and len(options.image) < 2:
        return options.updated({"channels": channels})
    return options


def _refuse_namesake(image: Path, folder: Path) -> None:
    """The usual advice, to pass --force, would here replace another image's masks."""
    if not (folder / "summary.json").is_file():
        return
    settings = read_versioned_json(folder / "summary.json", newest=_FORMAT).get("settings", {})
    earlier = Path(settings.get("input", image))
    if earlier.name == image.name and earlier.resolve() != image.resolve():
        raise DiffosegError(
            f"holds the masks of another image of that name, {earlier}.",
            "Choose another --out, or predict on the folder above both. --force replaces them.",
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


@dataclass(frozen=True)
class _Job:
    model: Model
    num_samples: int
    raters: dict[str, Rater]
    steps: int
    seed: int

    def write(self, case: Case, folder: Path) -> None:
        model, options = self.model, {"steps": self.steps, "seed": self.seed}
        sizes: dict[str, list[list[float]]] = {}

        def save(kind: str, name: str, mask: np.ndarray) -> None:
            values = np.array(model.labels, dtype=np.min_scalar_type(max(model.labels)))
            renumbered = model.labels != tuple(range(len(values)))
            write_mask(scratch / name, values[mask] if renumbered else mask, case.geometry)
            per_class = [size_of(mask, k, case.geometry) for k in range(1, len(values))]
            sizes.setdefault(kind, []).append(per_class)

        samples = model.sample_case(
            case, num_samples=self.num_samples, rater=None, **options
        ).numpy()
        with atomic(folder) as scratch:
            digits = max(len(str(self.num_samples - 1)), 2)
            for number in range(self.num_samples):
                save("samples", f"sample_{number:0{digits}d}", samples[number])
            votes = Votes(samples, len(model.labels))
            del samples
            save("consensus", "consensus", votes.consensus())
            write_map(scratch / "probability", votes.probability(), case.geometry)
            write_map(scratch / "uncertainty", votes.uncertainty(), case.geometry)
            for name, rater in self.raters.items():
                mask = model.segment_case(case, rater=rater, **options).numpy()
                save("raters", f"rater_{safe_name(name)}", mask)
            write_json(scratch / "summary.json", self._summary(case, sizes))

    def _summary(self, case: Case, sizes: dict[str, list[list[float]]]) -> dict[str, Any]:
        by_rater = dict(zip(self.raters, sizes.get("raters", []), strict=True))
        return {
            "format": _FORMAT,
            "case": case.id,
            "settings": {
                "diffoseg": __version__,
                "model": str(self.model.path),
                "input": str(case.path),
                "samples": self.num_samples,
                "sampling": "independent",
                "steps": self.steps,
                "seed": self.seed,
            },
            "measure": "area" if case.image.ndim == 3 else "volume",
            "unit": size_unit(case.geometry),
            "classes": {
                str(label): {
                    **spread([sample[k] for sample in sizes["samples"]]),
                    "consensus": sizes["consensus"][0][k],
                    "raters": {name: per_class[k] for name, per_class in by_rater.items()},
                }
                for k, label in enumerate(self.model.labels[1:])
            },
        }
