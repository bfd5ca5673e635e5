import json
from functools import partial

import pytest
from click.testing import CliRunner
from monai.networks.layers import Conv

import diffoseg
from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms
from diffoseg.data.opening import open_data

OPTIONS = {
    **{"iterations": 2, "num_samples": 2, "folds": 2, "representative": False, "device": "cpu"},
    "overrides": {"train.batch_size": 2, "network.width": 4},
}


def pointwise(spatial_dims, in_channels, out_channels):
    return Conv["conv", spatial_dims](in_channels, out_channels, 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return write_phantoms(folder, cases=6, shape=(16, 16), raters=("tight", "generous"))


def test_each_case_is_scored_once_a_seed_by_a_model_that_never_saw_it(data, tmp_path):
    study = partial(diffoseg.benchmark, data, out=tmp_path, preset=["unet"], **OPTIONS)
    results = study(seeds=2)
    assert (results["independent"]["cases"], "representative" in results) == (6, False)
    for seed in (0, 1):
        scored = []
        for repeat in (f"unet/seed{seed}-fold{fold}" for fold in (0, 1)):
            scores = json.loads((tmp_path / "independent" / repeat / "scores.json").read_bytes())
            model = diffoseg.load(tmp_path / "runs" / repeat)
            assert model.config.seed == seed
            assert not any(
                each in model.training_patients for each in scores["per_case"]["patient"]
            )
            scored += scores["per_case"]["case"]
        assert sorted(scored) == sorted(entry.id for entry in open_data(data).entries)
    assert "2 folds by patient, averaged over 2 seeds" in (tmp_path / "independent.md").read_text()
    assert [w for w in results["independent"]["warnings"] if "With only" in w] == [
        "unet: With only 6 patients, the intervals may be too narrow."
    ]
    assert (tmp_path / "masks.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(DiffosegError, match="other data or settings: seeds"):
        study(seeds=3, resume=True)
    study(force=True)
    assert not (tmp_path / "runs/unet/seed1-fold0/models/model.pt").exists()


def test_groups_csv_pools_the_folds_and_the_seeds(data, read_csv, tmp_path):
    sites = {f"phantom{n:04d}": "north" if n < 2 else "south" for n in range(6)}
    (tmp_path / "t.csv").write_text("\n".join(map(",".join, [("case", "site"), *sites.items()])))
    settings = OPTIONS["overrides"] | {"data.attributes": tmp_path / "t.csv"}
    out = tmp_path / "out"
    diffoseg.benchmark(data, out=out, preset=["unet"], seeds=2, **OPTIONS | {"overrides": settings})
    scored = [row for file in out.glob("independent/unet/*/cases.csv") for row in read_csv(file)]
    rows = read_csv(out / "groups.csv")
    assert [(row["group"], row["cases"]) for row in rows] == [("north", "2"), ("south", "4")]
    for row in rows:
        own = [float(each["ged"]) for each in scored if sites[each["case"]] == row["group"]]
        assert len(own) == 2 * int(row["cases"])
        assert float(row["ged"]) == pytest.approx(sum(own) / len(own), abs=1e-6)


def test_own_settings_backbones_and_saved_masks_join_a_resumed_study(data, tmp_path):
    out, settings = tmp_path / "out", tmp_path / "slow_100%.yaml"
    settings.write_text("preset: unet\ntrain: {learning_rate: 0.001}")
    diffoseg.benchmark(data, out=out, preset=["unet"], **OPTIONS)
    weights = out / "runs/unet/seed0-fold1/models/model.pt"
    written = weights.stat().st_mtime_ns
    diffoseg.raters(data, out=tmp_path / "raters", write=["majority"])
    rows = {"backbones": {"a/b": pointwise}, "masks": [tmp_path / "raters/majority"]}
    found = diffoseg.benchmark(
        data, out=out, preset=["unet", settings], resume=True, **rows, **OPTIONS
    )
    names = [run["name"] for run in found["independent"]["runs"]]
    assert names == ["unet", "slow_100%", "a/b", "majority"]
    assert weights.stat().st_mtime_ns == written
    assert r"slow\_100\% &" in (out / "independent.tex").read_text()
    assert found["independent"]["runs"][3]["standing"]["ged"] == "best"
    settings.write_text("preset: unet\ntrain: {learning_rate: 0.002}")
    with pytest.raises(DiffosegError, match=r"other data or settings: train\.learning_rate"):
        diffoseg.benchmark(data, out=out, preset=["unet", settings], resume=True, **OPTIONS)
    settings.write_text("preset: unet\nnetwork: {readings: 3}")
    with pytest.raises(DiffosegError, match=r"network\.readings would have no effect"):
        diffoseg.benchmark(data, out=tmp_path / "new", preset=["fast", settings], **OPTIONS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--folds", "9"], "6 patients cannot fill 9 folds"),
        (["--folds", "2", "--split", "test"], "folds score every case"),
        (["--folds", "2", "--model", "lidc"], "cannot be cross-validated"),
        (["--folds", "2", "--split", "val"], "folds score every case"),
        (["--folds", "2", "--set", "data.folds=3"], "both --folds and data.folds"),
        (["--seed", "1", "--set", "seed=2"], "both --seed and seed"),
        (["--seed", "1", "--seeds", "2,3"], "a seed and a list"),
        (["--iterations", "1", "--set", "train.minutes=2"], "both --iterations and train.minutes"),
        (["--set", "network.readings=3"], "network.readings would have no effect"),
        (["--steps", "3"], "`paper` alone"),
        (["--seeds", "a"], "a count such as 3"),
        (["--seeds", "10000000000"], "from 1 to 100"),
        (["--masks", "unet"], "two rows would be called 'unet'"),
        (["--masks", "absent"], "absent"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_training(data, tmp_path, words, message):
    command = ["benchmark", str(data), "--out", str(tmp_path), "--preset", "unet", *words]
    result = CliRunner().invoke(cli, command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "runs").exists()
