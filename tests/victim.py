"""A command in a process of its own, to which something happens at a chosen line.

Moments are counted in lines of diffoseg's code, not in seconds, so that a failure repeats.
"""

import io
import multiprocessing
import os
import resource
import signal
import sys
from collections import Counter
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path

from ignite.engine import Events
from matplotlib.figure import Figure
from pytest import MonkeyPatch

import diffoseg
from diffoseg.bundle import patients
from diffoseg.cli.main import cli
from diffoseg.commands import demo
from diffoseg.counterfactuals import report
from diffoseg.reviewing import calibrate, scorer
from diffoseg.training import train
from tests.training.handlers import On

PHASES = ("start-up", "stage 1", "stage 2", "saving", "publishing")
_PACKAGE = str(Path(diffoseg.__file__).parent)
_PHASE_DURING = {"RunFolder.save": "saving", "write_bundle": "publishing"}
# In any command: the lines that handle its output folder, and those that move files into it.
_PHASE_IN = {"folder.py": "owning", "staging.py": "moving"}

# Forking from a server that has done the imports saves several seconds a process.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "torch._dynamo", "matplotlib.backends.backend_agg"]
    + [f"diffoseg.commands.{name}" for name in ("fill", "predict", "triage")]
    + ["diffoseg.benchmarking.benchmark", "diffoseg.adaptation.adapt"]
    + [f"diffoseg.report_scoring.{name}" for name in ("reports", "training")]
    + ["transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"]
)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    """From here on the system refuses to write more than a few bytes to any file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))


def make_small(patch):
    """The work that no option of the commands shortens."""
    patch.setattr(demo, "_CASES", 6)
    patch.setattr(demo, "train", _counted_training)
    patch.setattr(calibrate, "_EXAMPLES", 1)
    patch.setattr(scorer, "_STEPS", 5)
    patch.setattr("diffoseg.report_scoring.statistics._RESAMPLES", 10)
    patch.setattr("diffoseg.report_scoring.training._STEPS", 5)
    patch.setattr(report, "_scatter", lambda *_: Figure((1, 1)))


def _counted_training(data, out, *, minutes, device):
    """For `demo`. By the clock, the same command would not always write the same files."""
    small = {"train.batch_size": 2, "network.width": 4}
    return train(data, out, iterations=round(minutes), device=device, overrides=small)


class Victim:
    """Starts at once. `mishap` is called on the `line`th line that is run in `phase`."""

    def __init__(self, arguments, phase=None, line=None, mishap=kill, command="train"):
        self._pipe, theirs = _context.Pipe()
        words = [command, *map(str, arguments)]
        self.process = _context.Process(
            target=_run, args=(words, phase, line, mishap, theirs), daemon=True
        )
        self.process.start()
        theirs.close()

    def wait_for_mishap(self):
        assert self._pipe.recv() == "reached"

    def wait(self):
        """Its exit status. Unless it was killed, `messages` and each phase's `lines` are set."""
        with suppress(EOFError):
            while (news := self._pipe.recv()) == "reached":
                pass
            self.messages, self.lines = news
        self.process.join()
        return self.process.exitcode


def _run(words, phase, line, mishap, pipe):
    lines, phases = Counter(), ["start-up"]

    def on_call(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if phase in _PHASE_IN.values():
            return on_line if Path(frame.f_code.co_filename).name in _PHASE_IN else None
        if during := _PHASE_DURING.get(frame.f_code.co_qualname):
            phases.append(during)
        return on_line

    def on_line(frame, event, _):
        if event == "return" and frame.f_code.co_qualname in _PHASE_DURING:
            phases.pop()
        elif event == "line":
            now = phases[-1]
            if phase in _PHASE_IN.values():
                now = _PHASE_IN[Path(frame.f_code.co_filename).name]
            lines[now] += 1
            if (now, lines[now]) == (phase, line):
                pipe.send("reached")
                sys.settrace(None)
                mishap()
        return on_line

    def note_stage(engine):
        phases[0] = f"stage {engine.stage}"

    diffoseg.train = partial(diffoseg.train, handlers=[On(note_stage, Events.ITERATION_STARTED)])
    make_small(MonkeyPatch())
    patients.COST = 4
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with redirect_stderr(io.StringIO()) as messages:
        sys.settrace(on_call if phase else None)
        try:
            cli(words)
        finally:
            pipe.send((messages.getvalue(), lines))
