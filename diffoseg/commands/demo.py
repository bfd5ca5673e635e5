"""`demo`: the whole path on phantoms, from data to report."""

from itertools import count
from pathlib import Path

from diffoseg.bundle.record import RECORD
from diffoseg.bundle.writing import MODEL
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import PHANTOMS, write_phantoms
from diffoseg.model import Model
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.outputs.manifest import DEMO
from diffoseg.report.closeups import close_up
from diffoseg.report.headline import summary
from diffoseg.report.pictures import render
from diffoseg.scoring.evaluate import evaluate
from diffoseg.scoring.results import SCORES
from diffoseg.training import train
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.console import log
from diffoseg.utils.defaults import DEMO_FOLDER, DEMO_MINUTES, NUM_SAMPLES
from diffoseg.utils.devices import DeviceName, choose_device
from diffoseg.utils.files import StrPath

PICTURE = "samples.png"

_CASES = 300
_PICTURED = 4
_RESULTS = ["phantoms", "run", "scores", PICTURE]
_DEMO = ResultKind(DEMO, beside(f"run/{RECORD}", PICTURE), parts=(PHANTOMS, MODEL, SCORES))


def demo(
    out: StrPath | None = None,
    *,
    minutes: float = DEMO_MINUTES,
    device: DeviceName = None,
    force: bool = False,
) -> Path:
    """Write phantoms, train on them, score the test patients and draw some. Returns the folder.

    Example:
        >>> folder = diffoseg.demo("tour", minutes=0.005)
        >>> (folder / "scores" / "report.html").is_file()
        True
    """
    device = choose_device(device)
    with Output(_unused_folder() if out is None else out, _DEMO, force=force) as output:
        output.replace(_RESULTS)
        RunFolder(output.folder / "run").abandon()
        folder = output.working_folder()
        log.info("Drawing %d phantoms, each outlined by four synthetic raters.", _CASES)
        data = write_phantoms(folder / "phantoms", cases=_CASES)
        model = train(data, folder / "run", minutes=minutes, device=device)
        log.info(summary(evaluate(model, data, out=folder / "scores")))
        with output.writing() as scratch:
            _draw_test_cases(model, data, scratch / PICTURE)
    return output.folder


def _unused_folder() -> Path:
    names = (DEMO_FOLDER if number == 1 else f"{DEMO_FOLDER}-{number}" for number in count(1))
    return next(Path(name) for name in names if not Path(name).exists())


def _draw_test_cases(model: Model, data: Path, path: Path) -> None:
    cases = [entry.load() for entry in open_data(data).select("test")[:_PICTURED]]
    pictures = [
        close_up(
            title=f"{case.id}, unseen in training, with synthetic raters",
            image=case.image[0],
            raters=case.masks,
            samples=model.sample_case(case, num_samples=NUM_SAMPLES).numpy(),
            prompted={name: model.segment_case(case, rater=name).numpy() for name in model.raters},
        )
        for case in cases
    ]
    path.write_bytes(render(pictures))
