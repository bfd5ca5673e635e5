"""`predict --at` on synthetic scans: a known nodule, stored in every way, and bad input."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from PIL import Image
from scipy import ndimage
from scipy.special import expit

import diffoseg
from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.data.case import Case
from diffoseg.data.opening import open_scan
from diffoseg.data.options import DataOptions
from diffoseg.io.geometry import Geometry
from diffoseg.named_raters.correction import RaterCorrection
from diffoseg.named_raters.rater import NamedRater
from diffoseg.nodules.outlining import Outliner
from diffoseg.nodules.points import parse_point

NODULE, RADII = np.array([-42.0, 31.0, -120.0]), np.array([7.0, 5.0, 6.0])
AT, CLEAR = "-42,31,-120", "-22,16,-120"
EXTENT = np.array([110, 100, 40])


def synthetic_ct(spacing=(0.7, 0.7, 2.0), tilt=0.0, offset=(9, -6, 2)):
    """An ellipsoid in lung beside a chest wall, as an ITK image, and its true (z, y, x) mask."""
    size = np.rint(EXTENT / spacing).astype(int)
    turn = np.reshape(sitk.VersorTransform((1, 2, 3), tilt).GetMatrix(), (3, 3))
    origin = NODULE + offset - turn @ (EXTENT / 2)
    places = origin + (np.indices(size).T * spacing) @ turn.T
    radius = np.linalg.norm((places - NODULE) / RADII, axis=-1)
    tissue = expit(20 * (1 - radius)) + expit(2 * (places[..., 1] - NODULE[1] - 25))
    noise = np.random.default_rng(0).normal(0, 15, radius.shape)
    image = sitk.GetImageFromArray((-860 + 900 * tissue + noise).astype(np.int16))
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(turn.ravel())
    return image, radius < 1


def changed(image, values):
    result = sitk.GetImageFromArray(values)
    result.CopyInformation(image)
    return result


def read(path):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def dice(first, second):
    return 2 * np.logical_and(first, second).sum() / (first.sum() + second.sum())


def summary_of(case):
    return json.loads((case / "summary.json").read_text())


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("ct") / "scan.nii.gz"
    sitk.WriteImage(synthetic_ct()[0], path)
    return path


@pytest.fixture(scope="module")
def plain(lidc, scan):
    return diffoseg.predict(lidc, scan, scan.parent / "out", at=NODULE, rater="all")[0]


@pytest.fixture
def predict_on(lidc, tmp_path):
    def predict(image, name="scan.nii", **options):
        sitk.WriteImage(image, tmp_path / name)
        return diffoseg.predict(lidc, tmp_path / name, tmp_path / "out", **{"at": AT, **options})[0]

    return predict


def test_each_sample_is_one_piece_and_the_summary_holds_its_sizes(plain):
    samples = np.stack([read(plain / f"sample_{n:02d}.nii.gz") for n in range(16)])
    assert max(ndimage.label(sample)[1] for sample in samples) == 1
    assert dice(read(plain / "consensus.nii.gz"), synthetic_ct()[1]) > 0.8
    np.testing.assert_array_equal(read(plain / "probability.nii.gz"), samples.mean(0))
    summary = summary_of(plain)
    sizes = summary["classes"]["1"]
    assert (summary["settings"]["at"], summary["unit"]) == (NODULE.tolist(), "mm^3")
    assert sizes["samples"] == pytest.approx(samples.sum((1, 2, 3)) * 0.7 * 0.7 * 2, abs=0.01)
    assert sizes["diameter"]["consensus"] == pytest.approx(2 * RADII[0], abs=2)
    assert sizes["diameter"]["min"] < sizes["diameter"]["max"]
    assert 0 < sizes["raters"]["rank1"] < sizes["raters"]["rank4"]
    assert sizes["raters"]["rank4"] == pytest.approx(
        0.98 * read(plain / "rater_rank4.nii.gz").sum()
    )
    assert len(Image.open(plain / "overlay.png").getcolors(2**24)) > 100


def test_score_reads_the_result(plain, scan, tmp_path):
    image, truth = synthetic_ct()
    (tmp_path / "data/scan").mkdir(parents=True)
    shutil.copy(scan, tmp_path / "data/scan/image.nii.gz")
    for rater in "ab":
        sitk.WriteImage(changed(image, truth.astype("u1")), tmp_path / f"data/scan/{rater}.nii.gz")
    diffoseg.score(plain.parent, tmp_path / "data", out=tmp_path / "scores")
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    assert scores["metrics"]["soft_dice"]["mean"] > 0.7


@pytest.mark.parametrize(
    ("orientation", "suffix"), [("RAS", "nii.gz"), ("PIL", "nrrd"), ("RSA", "mha")]
)
def test_how_a_scan_is_stored_changes_nothing(predict_on, plain, orientation, suffix):
    image = sitk.DICOMOrient(synthetic_ct()[0], orientation)
    case = predict_on(image, f"scan.{suffix}")
    mask = sitk.ReadImage(case / "consensus.nii.gz")
    for get in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(mask, get)() == pytest.approx(getattr(image, get)(), abs=1e-4)
    np.testing.assert_array_equal(
        read(case / "probability.nii.gz"), read(plain / "probability.nii.gz")
    )


@pytest.mark.parametrize(
    "grid",
    [
        {"tilt": 0.25},
        {"spacing": (2.5, 0.7, 0.7)},
        {"spacing": (0.7, 2.5, 0.7)},
        {"spacing": (0.3, 0.3, 2.0)},
        {"spacing": (1.5, 1.5, 1.5)},
        {"spacing": (0.6, 0.9, 2.0)},
        {"spacing": (0.7, 0.7, 0.3)},
        {"offset": (45, 0, 17)},
    ],
    ids=["oblique", "sagittal", "coronal", "fine", "coarse", "oblong", "thin", "corner"],
)
def test_the_nodule_is_found_on_any_grid(predict_on, grid):
    image, truth = synthetic_ct(**grid)
    case = predict_on(image, num_samples=3, representative=True)
    assert dice(read(case / "consensus.nii.gz"), truth) > 0.75
    diameter = summary_of(case)["classes"]["1"]["diameter"]["consensus"]
    assert diameter == pytest.approx(2 * RADII[0], abs=4)


def test_one_slice_gives_an_area(predict_on):
    image, truth = synthetic_ct()
    case = predict_on(image[:, :, 9:10])
    assert summary_of(case)["unit"] == "mm^2"
    assert dice(read(case / "consensus.nii.gz"), truth[9:10]) > 0.8


def test_the_command_takes_negative_numbers_and_prints_the_sizes(scan, plain, tmp_path):
    result = CliRunner().invoke(cli, ["predict", "lidc", str(scan), "--at", AT, "--out", tmp_path])
    assert result.exit_code == 0, result.output
    assert f"consensus {summary_of(plain)['classes']['1']['consensus']:,.1f} mm^3" in result.stdout
    lesion = summary_of(plain)["lesion"]
    assert f"{lesion['volume']:,.1f} mm^3 (90% range {lesion['volume_low']:,.1f}" in result.stdout


def test_several_points_get_a_folder_each(scan, plain, tmp_path):
    arguments = ["predict", "lidc", str(scan), "--at", CLEAR, "--at", AT, "--out", tmp_path]
    assert CliRunner().invoke(cli, [*arguments, "--samples", "2", "--seed", "7"]).exit_code == 0
    assert summary_of(tmp_path / "scan_1")["lesion"]["volume"] is None
    assert summary_of(tmp_path / "scan_2")["lesion"] == summary_of(plain)["lesion"]


def test_clear_lung_gives_empty_masks_and_says_so(scan, tmp_path):
    arguments = ["predict", "lidc", str(scan), "--at", CLEAR, "--out", tmp_path, "--rater", "rank4"]
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0, result.output
    assert f"Nothing was found at {CLEAR}" in result.stdout
    masks = [read(path) for path in tmp_path.glob("scan/*.nii.gz")]
    assert len(masks) == 21
    assert not np.any(masks)
    assert (tmp_path / "scan/overlay.png").exists()


@pytest.mark.parametrize("text", ["-1.5,2,3e1", " (-1.5, +2, 30) ", "[\N{MINUS SIGN}1.5,2,30]"])
def test_a_point_as_viewers_copy_it(text):
    assert parse_point(text) == (-1.5, 2, 30)


@pytest.mark.parametrize("at", ["", "1,2", "1,5,2,5,3,5", "1 2 3", "a,b,c", "1,2,nan", 5, [1, 2]])
def test_what_is_not_a_point(at):
    with pytest.raises(DiffosegError, match="is not a point"):
        parse_point(at)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (None, "--at X,Y,Z"),
        ("0,0,0", r"(?s)outside the scan.*z -139.0 to -99.0 mm.*not voxel numbers"),
        ("42,-31,-120", f"(?s)outside the scan.*RAS.*--at {AT}"),
    ],
)
def test_no_point_or_one_outside_the_scan(lidc, scan, tmp_path, at, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.predict(lidc, scan, tmp_path, at=at)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda hu: hu + 1024,
        lambda hu: np.where(np.indices(hu.shape)[2] < 20, -2000, hu + 1024),
        lambda hu: np.where(np.indices(hu.shape)[2] < 20, -1024, hu + 1024),
        lambda hu: np.where(np.indices(hu.shape)[2] < 20, -976, hu + 1000),
        lambda hu: hu - 1024,
        lambda hu: hu.clip(-160, 240),
        lambda hu: hu / 1000,
    ],
    ids=[
        "no intercept",
        "padded",
        "padded as air",
        "offset by 1000",
        "twice",
        "windowed",
        "normalised",
    ],
)
def test_other_units_are_refused(predict_on, spoil):
    image = synthetic_ct()[0]
    with pytest.raises(DiffosegError, match="Hounsfield"):
        predict_on(changed(image, spoil(sitk.GetArrayFromImage(image)).astype("f4")))


def test_a_picture_several_scans_and_a_whole_image_model_are_refused(lidc, trained, scan, tmp_path):
    Image.new("L", (512, 512)).save(tmp_path / "slice.png")
    with pytest.raises(DiffosegError, match="no position"):
        diffoseg.predict(lidc, tmp_path / "slice.png", tmp_path / "out", at=(1, 1, 0))
    shutil.copy(scan, tmp_path)
    with pytest.raises(DiffosegError, match="holds 2 images"):
        diffoseg.predict(lidc, tmp_path, tmp_path / "out", at=AT)
    with pytest.raises(DiffosegError, match="`predict` without --at"):
        diffoseg.predict(trained, scan, tmp_path / "out", at=AT)


def test_a_second_point_is_not_mistaken_for_a_rerun(lidc, scan, plain):
    with pytest.raises(DiffosegError, match=f"another point, {AT}"):
        diffoseg.predict(lidc, scan, plain.parent, at=CLEAR)


def test_a_centred_model_of_other_data_gets_crops_on_its_own_scale(lidc, tmp_path):
    run = shutil.copytree(lidc.path, tmp_path / "run")
    record = json.loads((run / "configs/diffoseg.json").read_text())
    record["facts"] |= {"lidc": False, "labels": [0, 7]}
    (run / "configs/diffoseg.json").write_text(json.dumps(record))
    image, truth = synthetic_ct()
    grey = ((sitk.GetArrayFromImage(image) + 920) / 4).clip(0, 255).astype("u1")
    sitk.WriteImage(changed(image, grey), tmp_path / "scan.nii")
    (case,) = diffoseg.predict(run, tmp_path / "scan.nii", tmp_path / "out", at=AT, num_samples=3)
    assert dice(np.asarray(nibabel.load(case / "consensus.nii.gz").dataobj).T == 7, truth) > 0.75


def test_an_adapted_rater_outlines_the_lesion_at_a_point(lidc, scan, tmp_path):
    wider = {"wide": NamedRater(lidc.raters.index("rank4"), RaterCorrection(margin=2))}
    model = diffoseg.Model(lidc.network, lidc.spec, lidc.path, lidc.training_patients, wider)
    case = diffoseg.predict(model, scan, tmp_path, at=NODULE, rater=["rank4", "wide"])[0]
    sizes = [read(case / f"rater_{name}.nii.gz").sum() for name in ("rank4", "wide")]
    assert sizes[1] > 1.2 * sizes[0] > 0


@pytest.mark.parametrize("spacing", [(0.7, 0.7, 2.0), (0.35, 0.35, 2.0)])
def test_a_rater_is_learnt_from_outlines_on_whole_scans(lidc, tmp_path, spacing):
    for number in range(2):
        image, truth = synthetic_ct(spacing, offset=(9, -6 + number, 2))
        wide = ndimage.distance_transform_edt(~truth, spacing[::-1]) < 1.9
        (case := tmp_path / f"data/case{number}").mkdir(parents=True)
        sitk.WriteImage(image, case / "image.nii")
        sitk.WriteImage(changed(image, wide.astype(np.uint8)), case / "ana.nii")
    model = diffoseg.adapt(lidc, tmp_path / "data", rater="ana", out=tmp_path / "run", iterations=1)
    (masks,) = diffoseg.predict(model, case / "image.nii", tmp_path / "out", at=AT, rater="all")
    own, known = (dice(read(masks / f"rater_{r}.nii.gz"), wide) for r in ("ana", "rank4"))
    assert own > max(known + 0.03, 0.85)
    sitk.WriteImage(changed(image, np.zeros_like(wide, np.uint8)), case / "ana.nii")
    with pytest.raises(DiffosegError, match="nothing says where"):
        diffoseg.adapt(lidc, tmp_path / "data", rater="ana", out=tmp_path / "again", iterations=1)


def test_a_nodule_that_no_sample_outlines_still_has_a_consensus(lidc, scan, tmp_path, monkeypatch):
    plain = Outliner.sample

    def mostly_empty(self, num_samples, **options):
        box, samples = plain(self, num_samples, **options)
        if "seed" in options:  # The panel that measures it has none.
            samples[num_samples // 3 :] = 0
        return box, samples

    monkeypatch.setattr(Outliner, "sample", mostly_empty)
    for count, same_as in ((3, "sample_00"), (2, "outline")):
        (case,) = diffoseg.predict(lidc, scan, tmp_path / same_as, at=AT, num_samples=count)
        consensus = read(case / "consensus.nii.gz")
        assert consensus.any()
        np.testing.assert_array_equal(consensus, read(case / f"{same_as}.nii.gz"))


def test_force_leaves_no_folder_of_an_earlier_point_but_those_of_other_scans(lidc, scan, tmp_path):
    options = {"out": tmp_path / "out", "num_samples": 1}
    diffoseg.predict(lidc, shutil.copy(scan, tmp_path / "other.nii.gz"), at=CLEAR, **options)
    diffoseg.predict(lidc, scan, at=[CLEAR, "-22,17,-120"], **options)
    with pytest.raises(DiffosegError, match="outside the scan"):
        diffoseg.predict(lidc, scan, at="0,0,0", force=True, **options)
    assert len(list(tmp_path.glob("out/scan_*/summary.json"))) == 2
    diffoseg.predict(lidc, scan, at=CLEAR, force=True, **options)
    assert sorted(path.name for path in tmp_path.glob("out/[!.]*")) == ["other", "scan"]


@pytest.mark.parametrize(("axis", "gap"), [(1, -0.5), (0, -0.5)])
def test_a_click_anywhere_in_a_nodule_gives_it_and_not_the_larger_one_beside_it(lidc, axis, gap):
    spacing, along = np.array([1.5, 0.7, 0.7]), np.eye(3)[axis]
    places = (np.indices((25, 128, 128)).T - [12, 64, 64]).T * spacing[:, None, None, None]
    small, large = 7 * along, (7 - 4.5 - gap - 7) * along
    inside = [
        expit(2.5 * (radius - np.linalg.norm(places.T - middle, axis=-1).T))
        for middle, radius in ((small, 4.5), (large, 7))
    ]
    values = -850 + 890 * np.max(inside, 0) + np.random.default_rng(0).normal(0, 20, (25, 128, 128))
    case = Case("", "", values[None], {}, Geometry(tuple(spacing), True), Path())
    panels = []
    for click in (small, small - 3.5 * along):
        point = case.geometry.affine[:3] @ [*(click / spacing + [12, 64, 64]), 1]
        panels.append(Outliner(lidc, case, tuple(point)).panel(8)[1])
    np.testing.assert_array_equal(*panels)
    volume = np.median(panels[0].sum((1, 2, 3))) * spacing.prod()
    assert volume == pytest.approx(4 / 3 * np.pi * 4.5**3, rel=0.45)


def test_finding_a_nodule_encodes_no_crop_twice(lidc, scan, plain_votes, monkeypatch):
    monkeypatch.setattr(Outliner, "_votes", plain_votes)
    case, seen = open_scan(scan, DataOptions()).load(), []
    with lidc.network.encoder.register_forward_pre_hook(lambda _, x: seen.append(x[0].numpy())):
        assert Outliner(lidc, case, tuple(NODULE)).lesion
    assert 0 < len(seen) == len({crop.tobytes() for crop in seen})
