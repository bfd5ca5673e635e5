"""`generator` and `augment`, on phantoms whose size causes their brightness."""

import csv
import shutil
from dataclasses import replace

import counterfactual_data as sets
import numpy as np
import pytest
import torch
from ignite.engine import Events

import diffoseg
from diffoseg.counterfactuals import checks, report
from diffoseg.counterfactuals import generator as training
from diffoseg.counterfactuals.augment import _cells
from diffoseg.counterfactuals.editing import Editor
from diffoseg.counterfactuals.record import read_generator
from diffoseg.counterfactuals.window import size_of
from diffoseg.data import write_phantoms
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom
from diffoseg.data.prepared import write_rater
from diffoseg.io.regions import Region
from diffoseg.io.writing import write_volume
from tests.data.builders import save

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def few_checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "REPEATED", 2)
        patch.setattr(report, "_PICTURED", 1)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Rater c overlooks the lesions at one site. A third of the training cases have no row."""
    root, cases = tmp_path_factory.mktemp("sized"), sets.sized(70, seed=0)
    for number, (_, masks, attributes, _) in enumerate(cases):
        attributes["site"] = "<b>" if number % 4 == 0 else "=1"
        attributes["band"] = "large" if attributes["size"] > 6 else "small"
        masks["c"] &= number % 4 != 0
    table = sets.save(root / "data", cases)
    lines = table.read_text().splitlines()
    table.write_text("\n".join(line for n, line in enumerate(lines) if n % 12 not in (2, 3, 4, 6)))
    settings = {"data.attributes": table, "train.batch_size": 8, "train.stage2_share": 0.7}
    diffoseg.generator(
        root / "data", root / "gen", causes="size:brightness", iterations=600, overrides=settings
    )
    return root


@pytest.fixture(scope="module")
def more(root):
    return diffoseg.augment(root / "gen", root / "data", root / "more", do={"size": 8})


def test_edits_have_the_size_that_was_set_and_the_brightness_that_follows(root, more):
    with (root / "more/attributes.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["source"]]
    cases = {entry.id: entry for entry in open_data(root / "more").entries}
    made = [cases[row["case"]].load() for row in rows]
    assert [row["source"] for row in rows] == [f"p{n:05d}" for n in range(70) if n % 10 != 9]
    assert np.mean([abs(np.sqrt(case.masks["b"].sum() / np.pi) - 8) for case in made]) < 0.6
    found = np.array([np.median(case.image[0][case.masks["a"] > 0]) for case in made])
    assert np.abs(found - [float(row["brightness"]) for row in rows]).mean() < 12
    assert abs(found.mean() - sets.brightness_of(8)) < 8
    size = more["effectiveness"]["size"]
    assert size["made"]["high"] < 0.6 < 1.5 < size["unedited"]["low"]
    assert more["distances"]["composition_10"]["image"]["mean"] == 0


def test_a_generator_learns_the_categories_but_no_repeat_of_what_is_named(root):
    variables = read_generator(root / "gen", CPU)[0].variables
    assert [each.name for each in variables] == ["size", "brightness", "site"]
    assert b"p000" not in (root / "gen/configs/generator.json").read_bytes()


@pytest.mark.parametrize("sample", [False, True])
def test_who_marks_a_lesion_follows_the_new_attributes(root, sample):
    editor, rng = Editor(*read_generator(root / "gen", CPU), CPU, False), np.random.default_rng(0)
    sites, marks = editor.record.variables[2], {"<b>": [], "=1": []}
    entries = open_data(root / "data").entries
    for entry, (_, _, own, _) in zip(entries[:24], sets.sized(24, seed=0), strict=True):
        was, now = ("<b>", "=1") if int(entry.id[1:]) % 4 == 0 else ("=1", "<b>")
        old, new = (np.array([*own.values(), sites.value_of(site)]) for site in (was, now))
        marks[now].append(
            editor.edited(entry.load(), old, new, rng, sample=sample).masks["c"].any()
        )
    assert np.mean(marks["<b>"]) < 0.3 < 0.7 < np.mean(marks["=1"])


def test_made_cases_train_with_their_patient_and_count_nowhere_else(root, more, tmp_path):
    entries = open_data(root / "more").entries
    made = [entry for entry in entries if entry.source]
    assert {(e.patient == e.source, e.split) for e in made} == {(True, "train")}
    real = {entry.id for entry in entries if not entry.source}
    assert {e.id for e in open_data(root / "more", real_only=True).entries} == real
    # Nor does a lost record, or a person's mask on a made image, make one real.
    copy = shutil.copytree(root / "more", tmp_path / "copy")
    shutil.copy(copy / "p00001/a.nii.gz", copy / "p00001_synthetic1/a.nii.gz")
    assert {entry.id for entry in open_data(copy, real_only=True).entries} == real
    (copy / "p00001_synthetic1/a.nii.gz").unlink()
    (copy / "diffoseg-data.json").unlink()
    assert {entry.id for entry in open_data(copy, real_only=True).entries} == real


@pytest.mark.parametrize("table", ["data.csv", "more/attributes.csv"])
def test_the_new_data_takes_either_table_again(root, more, table):
    found = diffoseg.check(root / "more", overrides={"data.attributes": root / table}).dataset
    assert {entry.attributes["size"] for entry in found.entries if entry.source} == {"8"}
    assert {entry.attributes.get("site") for entry in found.entries} == {None, "<b>", "=1"}


def test_nobody_whom_the_generator_learnt_from_is_ever_held_out(root, more, tmp_path):
    with pytest.raises(diffoseg.DiffosegError, match=r"whom the generator .* learnt from"):
        diffoseg.train(root / "more", tmp_path / "run", overrides={"data.fold": 0})
    with pytest.raises(diffoseg.DiffosegError, match="whom the generator learnt from"):
        diffoseg.augment(
            root / "gen", root / "data", tmp_path, balance="site", overrides={"data.fold": 0}
        )


def test_a_model_of_some_made_cases_counts_as_trained_on_all_their_generators(root, more, tmp_path):
    (tmp_path / "some.csv").write_text("patient\np00000\np00001\np00009")
    settings = {"data.cases": tmp_path / "some.csv", "train.batch_size": 2}
    model = diffoseg.train(root / "more", tmp_path / "run", iterations=2, overrides=settings)
    assert ("p00005" in model.training_patients, "p00009" in model.training_patients) == (
        True,
        False,
    )


def test_the_size_of_nested_structures_is_that_of_their_union():
    case = make_phantom(0, shape=(24, 24), num_classes=3, raters=("tight", "generous"))
    whole, core = (Region.of(case.masks["generous"] >= label) for label in (1, 2))
    drawn = {"a": {"disc": whole, "cup": core}, "b": {"cup": core}}
    nested = case.with_structures(drawn, ("disc", "cup"))
    wanted = 2 * np.sqrt(whole.size / np.pi)
    assert (size_of(nested), size_of(nested.completed())) == pytest.approx((wanted, wanted))


def test_a_request_outside_the_data_is_told_and_a_rerun_makes_the_same(root, run, tmp_path):
    words = ("augment", root / "gen", root / "data", "--out", tmp_path, "--count=3")
    words += ("--do", "size=11", "--do", "site=<b>", "--mode=sample")
    assert "For 3 of the 3 made cases, the request lies outside" in run(*words).output
    assert (tmp_path / "outside.csv").read_text().count("size is not within") == 3
    made = next(tmp_path.glob("*synthetic1"))
    image = (made / "image.nii.gz").read_bytes()
    shutil.rmtree(made)
    assert run(*words).exit_code == 0
    assert (made / "image.nii.gz").read_bytes() == image


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("generator --cause=size:shape", "no attribute 'shape'"),
        ("generator --cause=size:site --cause=site:size", "cycle"),
        ("generator --set=train.patch_size=[8,8]", "no effect on a generator"),
        ("generator --cause=brightness:size --resume --out={root}/gen", "finished run with"),
        ("augment --do=site=c", "has 'c' as its site"),
        ("augment --do=size=big", "size cannot be 'big'"),
        ("augment --do=size=80", "in or near"),
        ("augment --balance=band", "generator has no attribute 'band'"),
        ("augment", "either --balance or --do"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(root, run, tmp_path, words, said):
    name, *rest = words.format(root=root).split()
    rest += [] if "--out" in words else ["--out", tmp_path / "out"]
    inputs = [root / "gen"] if name == "augment" else ["--set", f"data.attributes={root}/data.csv"]
    result = run(name, *inputs, root / "data", *rest)
    assert (result.exit_code, said in result.output) == (2, True), result.output
    assert not (tmp_path / "out").exists()


def test_an_untrained_generator_is_called_out(root, tmp_path):
    diffoseg.generator(root / "data", tmp_path / "gen", attributes="size", iterations=2)
    summary = diffoseg.augment(
        tmp_path / "gen", root / "data", tmp_path / "more", do={"size": 16}, count=12
    )
    assert any("not detectably nearer to the size" in each for each in summary["warnings"])


def test_model_made_masks_and_the_spelling_of_codes_are_kept(tmp_path):
    data = write_phantoms(tmp_path / "data", cases=8, shape=(16, 16))
    for case in data.glob("phantom000[1-4]"):
        (file,) = case.glob("halo.*")
        file.rename(case / file.name.replace("halo", "halo.model-made"))
    columns = {"site": ["007", "120"], "build": ["1.10", "2.5"], "shift": ["-3", "2,5"]}
    columns["dose"] = ["1,200", "900"]
    rows = [[f"phantom{n}", *(own[n % 2] for own in columns.values())] for n in range(8)]
    (tmp_path / "t.csv").write_text("\n".join(map(";".join, [["case", *columns], *rows])))
    settings = {"data.attributes": tmp_path / "t.csv"}
    made = diffoseg.generator(
        data, tmp_path / "gen", attributes="size,site", iterations=2, overrides=settings
    )
    diffoseg.augment(made, data, tmp_path / "more", do={"site": "007"}, count=2, overrides=settings)
    with (tmp_path / "more/attributes.csv").open() as file:
        written = [[row[name] for name in columns] for row in csv.DictReader(file)]
    real = [["007", "1.10", "-3", "1,200"], ["120", "2.5", "2.5", "900"]]
    assert written == real * 4 + [["007", "", "", ""]] * 2
    assert _cells(["1.10", "2.5", "1.1"], real={"1.10", "2.5"}) == ["1.10", 2.5, "1.10"]

    def masks(folder):
        cases = (entry.load() for entry in open_data(folder).entries)
        return {c.id: (c.model_made, {r: m.tobytes() for r, m in c.masks.items()}) for c in cases}

    before, once = masks(data), masks(tmp_path / "more")
    assert sum("halo" in made for made, _ in before.values()) == 4
    diffoseg.augment(made, tmp_path / "more", tmp_path / "most", do={"site": "120"}, count=3)
    twice = masks(tmp_path / "most")
    assert (len(once), len(twice)) == (10, 13)
    assert {name: once[name] for name in before} == before
    assert {name: twice[name] for name in once} == once


def test_a_resumed_generator_ends_as_an_uninterrupted_one(tmp_path, monkeypatch):
    data = write_phantoms(tmp_path / "data", cases=9, shape=(16, 16))
    (tmp_path / "t.csv").write_text("case,age\n" + "".join(f"phantom{n},{n}.5\n" for n in range(6)))
    settings = {"data.attributes": tmp_path / "t.csv", "train.checkpoint_seconds": 0}

    def train(name, **more):
        how = {"causes": "age:size", "iterations": 8, "overrides": settings, **more}
        return read_generator(diffoseg.generator(data, tmp_path / name, **how), CPU)

    class Stopping:
        def attach(self, engine):
            engine.add_event_handler(Events.ITERATION_STARTED(once=5), lambda: 1 / 0)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "CurveHandler", Stopping)
        train("resumed")
    (whole, weights), (resumed, others) = train("whole"), train("resumed", resume=True)
    assert whole.variables == resumed.variables
    with pytest.raises(diffoseg.DiffosegError, match="other attributes, causes or cases"):
        train("resumed", resume=True, causes="size:age")
    torch.testing.assert_close(weights.state_dict(), others.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["volume", "classes", "structures", "large", "empty"])
def test_any_case_comes_back_from_an_edit_that_changes_nothing(tmp_path, kind):
    shape = {"volume": (10, 20, 24), "large": (300, 260)}.get(kind, (24, 20))
    for number in range(4):
        case = make_phantom(number, shape=shape, num_classes=3, raters=("tight", "forgetful"))
        folder = tmp_path / "data" / case.id
        write_volume(folder / "image", 1000 * case.image - 500, case.geometry, np.int16)
        for rater, mask in case.masks.items():
            mask = 4 * mask * (kind != "empty" or number % 2)
            if kind == "structures":
                drawn = {"body": Region.of(mask), "core": Region.of(mask == 8)}
                mask = {"body": drawn["body"]} if rater == "tight" and number % 2 else drawn
                case = replace(case, structure_names=("body", "core"))
            write_rater(folder, rater, mask, case, model_made=False)
    folder = diffoseg.generator(
        tmp_path / "data", tmp_path / "gen", attributes="size", iterations=6
    )
    editor, rng = Editor(*read_generator(folder, CPU), CPU, False), np.random.default_rng(0)
    for entry in open_data(tmp_path / "data").entries:
        case, size = entry.load(), np.array([9.0])
        same = editor.edited(case, size, size, rng)
        assert (same.image.dtype, np.array_equal(same.image, case.image)) == (np.int16, True)
        for name in case.structure_names or [""]:
            before, after = case.regions(name), same.regions(name)
            assert {r: (e.box, e.inside.tolist()) for r, e in before.items()} == {
                r: (e.box, e.inside.tolist()) for r, e in after.items()
            }
    summary = diffoseg.augment(
        folder, tmp_path / "data", tmp_path / "more", balance="size", count=2, mode="sample"
    )
    assert len(diffoseg.check(tmp_path / "more").dataset.entries) == 4 + summary["made"] == 6


def test_masks_that_a_window_cannot_hold_are_refused(tmp_path):
    for number, noise in enumerate(np.random.default_rng(0).random((3, 400, 400))):
        save(tmp_path / f"data/{number}/image.png", (255 * noise).astype(np.uint8))
        save(tmp_path / f"data/{number}/ana.png", (noise > 0.99).astype(np.uint8))
    with pytest.raises(diffoseg.DiffosegError, match="too thin or scattered"):
        diffoseg.generator(tmp_path / "data", tmp_path / "gen", attributes="size")
