"""One property over every command that writes: no input and no earlier file is ever lost."""

import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

import diffoseg
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms
from diffoseg.outputs.manifest import digest
from diffoseg.outputs.staging import finish_commit, locked
from tests.data.builders import save_npc
from tests.nodules.test_measure import lung, save, table
from tests.report_scoring.builders import write_pairs

if sys.platform == "win32":
    pytest.skip("needs POSIX signals", allow_module_level=True)

from tests.victim import Victim, fill_disk, kill, make_small

SMALL = "--iterations=2 --set=train.batch_size=2 --set=network.width=4 --device=cpu"
# What comes before --out, and what makes a second run's results differ from the first's.
COMMANDS = {
    "prepare": ("{data}", "--set=data.raters=tight"),
    "train": (f"{{data}} {SMALL}", "--seed=1"),
    "adapt": ("{model} {data} --rater=new --set=data.raters=tight --iterations=2", "--seed=1"),
    "predict": ("{model} {data} --samples=2", "--seed=1 --rater=tight"),
    "measure": ("lidc {scans}/points.csv", "--samples=1"),
    "evaluate": ("{model} {data} --samples=2 --split=val", "--seed=1"),
    "score": ("{predictions} {data} --split=val", "--set=data.raters=tight"),
    "compare": ("{scores}", "--measure=ged"),
    "raters": ("{data}", "--split=train"),
    "calibrate": ("{model} {unseen} --coverage=0.5", "--seed=1"),
    "review": ("{calibrated} {data} --rater=tight", "--split=train"),
    "triage": ("{model} {data} --samples=2", "--seed=1"),
    "fill": ("{model} {data} --samples=1", "--seed=1"),
    "generator": (f"{{unseen}} --attribute=size {SMALL}", "--seed=1"),
    "augment": ("{generator} {unseen} --balance=size --count=1", "--seed=1"),
    "benchmark": (f"{{data}} --preset=unet --samples=2 {SMALL}", "--seed=1"),
    "protocol": (
        f"diffoseg-npc {{npc}} --preset=unet --set=input.size=[16,16] {SMALL}",
        "--seed=1",
    ),
    "reports": ("{pairs}/pairs.csv", "--criteria=mrscore"),
    "scorer": ("{pairs}/pairs.csv --encoder={pairs}/encoder", "--seed=1"),
    "demo": ("--device=cpu", "--minutes=4"),
}


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: digest(path) for name, path in named.items() if "/." not in f"/{name}"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    data = write_phantoms(root / "data", cases=3, shape=(16, 16), raters=("tight", "generous"))
    small = {"train.batch_size": 2, "network.width": 4}
    model = diffoseg.train(data, root / "model", iterations=4, overrides=small, device="cpu")
    diffoseg.predict(model, data, root / "predictions", num_samples=2)
    diffoseg.evaluate(model, data, out=root / "scores", split="val", num_samples=2)
    write_pairs(root / "pairs")
    unseen = write_phantoms(root / "unseen", cases=9, shape=(16, 16), raters=["generous"], seed=1)
    (unseen / "splits.csv").unlink()
    for case in list(unseen.glob("phantom*")):
        case.rename(unseen / f"new_{case.name}")
    diffoseg.generator(unseen, root / "generator", attributes="size", iterations=2, overrides=small)
    with pytest.MonkeyPatch.context() as patch:
        make_small(patch)
        diffoseg.calibrate(model, unseen, out=root / "calibrated", coverage=0.5)
    save(root / "scans/a.nii", lung(4)[5:12])
    table(root / "scans", "one,a.nii,56,56,6")
    for number, split in enumerate(("training", "validation", "testing")):
        save_npc(root / "npc" / split / f"Sample_{number}.h5", (2, 16, 16), seed=number)
    return root


class Command:
    def __init__(self, name, inputs):
        self.name, (common, self._other) = name, COMMANDS[name]
        self._common = common.format(**{path.name: path for path in inputs.iterdir()})

    def words(self, folder, *more, other=True):
        out = folder / "table.md" if self.name == "compare" else folder
        return [*self._common.split(), *(self._other.split() * other), "--out", out, *more]


@pytest.fixture(scope="module", params=COMMANDS)
def earlier(request, inputs, run, tmp_path_factory):
    """A command, and a folder with its results and a note of the user's."""
    command, folder = Command(request.param, inputs), tmp_path_factory.mktemp("earlier")
    before = files(inputs)
    with pytest.MonkeyPatch.context() as patch:
        make_small(patch)
        result = run(command.name, *command.words(folder, other=False))
        assert result.exit_code == 0, result.output
        (folder / "notes.txt").write_text("mine")
        yield command, folder
    assert files(inputs) == before


def test_every_command_with_an_output_is_covered():
    commands = {name: cli.get_command(None, name) for name in cli.list_commands(None)}
    writers = {n for n, c in commands.items() if any("--out" in p.opts for p in c.params)}
    assert writers == set(COMMANDS)


def test_earlier_results_stay_without_force_and_while_another_command_writes(earlier, run):
    command, folder = earlier
    before = files(folder)
    assert run(command.name, *command.words(folder)).exit_code == 2
    with locked(folder):
        result = run(command.name, *command.words(folder, "--force"))
    assert (result.exit_code, "another diffoseg command" in result.output) == (2, True)
    assert files(folder) == before


def test_force_never_costs_a_file_that_the_user_changed_or_added(earlier, run, tmp_path):
    command, folder = earlier
    folder = shutil.copytree(folder, tmp_path / "out")
    edited = folder / random.Random(0).choice(sorted(set(files(folder)) - {"notes.txt"}))
    mine = [edited, edited.with_name("corrected.txt"), folder / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    run(command.name, *command.words(folder, "--force"))
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_kill_or_a_full_disk_leaves_the_earlier_results_or_the_new_ones(earlier, tmp_path):
    command, folder = earlier

    def replace(name, *mishap):
        out = tmp_path / name
        if not out.exists():
            shutil.copytree(folder, out)
        victim = Victim(command.words(out, "--force"), *mishap, command=command.name)
        return out, victim, victim.wait()

    out, whole, status = replace("whole", "owning")
    assert status == 0, whole.messages
    old, new = files(folder), files(out)
    changing = {name for name in old if old[name] != new.get(name)}
    assert changing
    draw = random.Random(command.name)
    for mishap, phase in ((kill, "moving"), (fill_disk, "owning")):
        # The last lines only tidy up, and reports come by the clock, so their count varies.
        line = draw.randint(1, whole.lines[phase] * 9 // 10)
        out, victim, status = replace(phase, phase, line, mishap)
        if mishap is kill:
            assert status == -signal.SIGKILL
        else:
            assert status in (0, 2)
            assert "Traceback" not in victim.messages
        finish_commit(out)
        left = files(out)
        replaced = {name for name in changing if left.get(name) != old[name]}
        assert replaced in (set(), changing), (phase, line)
        assert {name: left.get(name) for name in old.keys() - changing} == {
            name: old[name] for name in old.keys() - changing
        }
        assert status != 0 or replaced


@pytest.mark.parametrize("name", [name for name in COMMANDS if "{data}" in COMMANDS[name][0]][:9])
@pytest.mark.parametrize("place", ["", "results", "phantom0001"])
def test_output_inside_the_data_never_changes_how_it_reads(inputs, run, tmp_path, name, place):
    data = shutil.copytree(inputs / "data", tmp_path / "data")
    before, report = files(data), run("check", data).output
    words = Command(name, inputs).words(data / place, "--force", other=False)
    run(name, *(data if Path(word) == inputs / "data" else word for word in words))
    assert run("check", data).output == report
    assert before.items() <= files(data).items()


def test_force_replaces_a_ranking_whole_or_not_at_all(inputs, tmp_path):
    data, out = shutil.copytree(inputs / "data", tmp_path / "data"), tmp_path / "out"
    diffoseg.triage(inputs / "model", data, out, num_samples=2)
    before = files(out)
    (data / "phantom0002/image.nii.gz").write_bytes(b"cut short")
    with pytest.raises(diffoseg.DiffosegError, match="phantom0002"):
        diffoseg.triage(inputs / "model", data, out, num_samples=2, seed=1, force=True)
    assert files(out) == before
    shutil.rmtree(data / "phantom0002")
    diffoseg.triage(inputs / "model", data, out, num_samples=2, force=True)
    assert set(files(out)) == {name for name in before if "phantom0002" not in name}
    assert not (out / "phantom0002").exists()
