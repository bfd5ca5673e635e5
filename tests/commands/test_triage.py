import csv
import shutil
from itertools import combinations

import nibabel as nib
import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.opening import open_data, open_inputs


def table(folder):
    return list(csv.DictReader((folder / "triage.csv").read_text(encoding="utf-8").splitlines()))


def test_maps_lie_on_the_input_grid_where_the_raters_really_differ(trained, unseen, tmp_path):
    inputs = tmp_path / "inputs"
    inputs.mkdir()
    real = {}
    for folder in unseen.iterdir():
        # Stored mirrored, so a map left in the working orientation would miss the lesion.
        files = {path.name: nib.load(path) for path in folder.iterdir()}
        affine = files["image.nii.gz"].affine @ np.diag([-1.0, 1, 1, 1])
        values = {name: np.asarray(file.dataobj)[::-1] for name, file in files.items()}
        image = nib.Nifti1Image(values.pop("image.nii.gz"), affine)
        nib.save(image, inputs / f"{folder.name}.nii.gz")
        real[folder.name] = np.mean([a != b for a, b in combinations(values.values(), 2)], axis=0)
    rows = diffoseg.triage(trained, inputs, tmp_path / "out")
    assert {row["case"] for row in rows} == set(real)
    for row in rows:
        between, against = (
            nib.load(tmp_path / "out" / row["case"] / f"{name}.nii.gz")
            for name in ("between_raters", "against_panel")
        )
        np.testing.assert_allclose(between.affine, affine)
        assert between.get_fdata().sum() == pytest.approx(row["disagreement_pixels"], abs=0.01)
        departures = [row[f"against_panel/{rater}"] for rater in trained.raters]
        assert against.get_fdata().sum() == pytest.approx(np.mean(departures), abs=0.01)
        for found in (between, against):
            assert np.corrcoef(found.get_fdata().ravel(), real[row["case"]].ravel())[0, 1] > 0.6


def test_the_table_is_ranked_as_asked_and_never_overwritten(trained, unseen, tmp_path, run):
    shutil.move(next(unseen.iterdir()), unseen / "=1+1")
    command = ("triage", trained.path, unseen, "--out", unseen / "triage", "--samples", 4)
    for by, flags in (("pixels", ()), ("relative", ("--by", "relative", "--force"))):
        result = run(*command, *flags)
        rows = table(unseen / "triage")
        scores = [float(row[f"disagreement_{by}"]) for row in rows]
        assert scores == sorted(scores, reverse=True)
        assert [row["rank"] for row in rows] == list("123456")
        assert rows[0]["case"].lstrip("'") in result.stdout.splitlines()[1]
    assert "'=1+1" in [row["case"] for row in rows]
    assert "--force" in run(*command).stderr
    assert len(open_data(unseen).entries) == len(open_inputs(unseen)) == 6


def test_a_bad_image_does_not_stop_the_others(trained, unseen, tmp_path, run):
    broken = next(unseen.iterdir()) / "image.nii.gz"
    broken.write_bytes(b"not an image")
    result = run("triage", trained.path, unseen, "--out", tmp_path / "out", "--samples", 2)
    assert (result.exit_code, str(broken) in result.stderr) == (2, True)
    assert len(table(tmp_path / "out")) == 5


def test_bad_requests_are_refused_and_nothing_is_lost(trained, unseen, tmp_path):
    tiny = {"network.width": 4, "train.batch_size": 2}
    stage_one = diffoseg.train(unseen, tmp_path / "run", stage=1, iterations=1, overrides=tiny)
    before = sorted(tmp_path.rglob("*"))
    for model, out, options, message in [
        (trained, unseen, {"force": True}, "not even --force"),
        (trained, tmp_path / "out", {"by": "pixel"}, "Did you mean 'pixels'"),
        (trained, tmp_path / "out", {"num_samples": 0}, "num_samples is 0"),
        (stage_one, tmp_path / "out", {}, "--stage 2"),
    ]:
        with pytest.raises(DiffosegError, match=message):
            diffoseg.triage(model, unseen, out, **options)
    assert sorted(tmp_path.rglob("*")) == before
