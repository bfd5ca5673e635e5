"""`protocol` and the example study, on models trained for a few iterations."""

import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.phantoms import make_phantom, write_phantoms

TINY = {"network.width": 4, "train.batch_size": 2, "diffusion.steps": 2}


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=14, shape=(32, 32))


def test_the_lidc_protocol_scores_each_slice_once_by_the_papers_rules(tmp_path, run):
    cases = [make_phantom(index, shape=(32, 32)) for index in range(8)]
    data, out = tmp_path / "lidc_attributes.pkl", tmp_path / "out"
    slices = {
        index: {
            "image": (200 * case.image[0].clip(0, 1)).astype(np.uint8),
            "masks": list(case.masks.values()),
            "series_uid": f"study{index}_slice1",
        }
        for index, case in enumerate(cases)
    }
    data.write_bytes(pickle.dumps(slices))
    command = ["protocol", "diffoseg-lidc", data, "--out", out, "--preset", "fast"]
    command += [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
    result = run(*command, "--iterations", 2)
    assert "not comparable with the paper's" in result.stderr
    folds = [json.loads(path.read_bytes()) for path in sorted(out.glob("scores/*/scores.json"))]
    order = np.random.RandomState(1337).permutation(8).reshape(4, 2)
    assert [f["per_case"]["patient"] for f in folds] == [
        [f"study{i}" for i in sorted(o)] for o in order
    ]
    assert folds[0]["raters"] == ["rank1", "rank2", "rank3", "rank4"]
    table = (out / "table.md").read_text()
    assert "GED, 30 samples" in table and "not comparable with the paper's" in table
    assert "| diffoseg-lidc, fast | diffoseg | 50 | 8 |" in table

    assert "--force" in run(*command, "--iterations", 2).stderr
    assert "other data or settings" in run(*command, "--iterations", 3, "--resume").stderr
    shutil.rmtree(out / "scores/fold3")
    assert "fold2 is already scored" in run(*command, "--iterations", 2, "--resume").stderr
    assert (out / "table.md").read_text() == table

    assert "does not rank the masks by area. --like-code does too" in result.stdout
    result = run(*command, "--iterations", 5, "--like-code", "--force")
    assert "only fold 0" in result.stdout and "does not rank" not in result.stdout
    assert "| diffoseg-lidc, fast, Stage I | diffoseg | 50 | 8 |" in (out / "table.md").read_text()
    first, both = (diffoseg.load(out / runs / "fold0") for runs in ("runs-stage1", "runs"))
    assert (first.raters, first.config.train.iterations, len(both.raters)) == ([], 4, 4)
    assert "rank1" not in both.raters


def test_the_npc_protocol_resizes_slices_and_scores_volumes(tmp_path):
    import h5py

    for index, split in enumerate(["training"] * 3 + ["validation"]):
        case = make_phantom(index, shape=(4, 24, 20))
        (tmp_path / "npc" / split).mkdir(parents=True, exist_ok=True)
        with h5py.File(tmp_path / "npc" / split / f"Sample_{index}.h5", "w") as file:
            file.update(
                dict.fromkeys(("t1", "t1c", "t2"), case.image[0]), voxel_spacing=[1, 1, 3.0]
            )
            file.update({f"label_a{i}": mask for i, mask in enumerate(case.masks.values(), 1)})
    options = {"preset": "fast", "iterations": 2, "steps": 1, "overrides": TINY}
    result = diffoseg.protocol("diffoseg-npc", tmp_path / "npc", out=tmp_path / "out", **options)
    assert (result["cases"], result["convention"]) == (1, "diffoseg")
    assert diffoseg.load(tmp_path / "out/runs/fold0").config.input.size == (128, 128)
    assert json.loads((tmp_path / "out/scores/fold0/scores.json").read_bytes())["spatial_dims"] == 3


def test_a_protocol_refuses_other_names_and_panels(phantoms, tmp_path):
    with pytest.raises(DiffosegError, match="Did you mean 'diffoseg-lidc'"):
        diffoseg.protocol("diffoseg-lidx", phantoms, out=tmp_path)
    for options, message in [
        ({"like_code": True}, "--like-code"),
        ({"steps": 2}, "--steps"),
        ({"overrides": {"network.readings": 3}}, "network.readings"),
    ]:
        with pytest.raises(DiffosegError, match=f"Leave .*{message}"):
            diffoseg.protocol("dpersona-npc", phantoms, out=tmp_path, **options)
    with pytest.raises(DiffosegError, match="has 2 raters"):
        diffoseg.protocol(
            "diffoseg-npc", phantoms, out=tmp_path, overrides={"data.raters": "tight,halo"}
        )


def test_the_example_study_runs(tmp_path, monkeypatch, capsys):
    data = write_phantoms(tmp_path / "data", cases=6, shape=(16, 16), raters=("tight", "halo"))
    script = str(Path(__file__).parents[2] / "examples/cross_rater_study.py")
    words = [script, str(data), str(tmp_path / "out"), "--folds", "2", "--iterations", "2"]
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(script, run_name="__main__")
    assert "consensus, ged: " in capsys.readouterr().out
    table = (tmp_path / "out/table.md").read_text()
    assert f"| consensus | standard | 16 | {len(open_data(data).entries)} |" in table
    assert "consensus minus single-raters" in table
