"""The pictures, and the reports in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

import diffoseg
from diffoseg.metrics.packing import pack
from diffoseg.report.closeups import close_up, close_ups, disputed_slices
from diffoseg.report.findings import verdict
from diffoseg.report.pictures import PALETTE, render, side_by_side
from diffoseg.scoring.results import telling_name
from tests.evaluation.conftest import study  # noqa: F401

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)

# The reports forbid scripts, so a page around them does the looking.
PROBE = """<!DOCTYPE html><meta charset="utf-8">
<iframe src="out/report.html" width="1280" height="800"></iframe>
<iframe src="raters/report.html" width="1280"></iframe><pre></pre>
<script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [frames[0].document, frames[1].document].map(page => ({
    text: page.body.innerText,
    widths: [...page.images].map(image => image.naturalWidth),
    links: [...page.querySelectorAll("[src], [href]")].map(e => (e.src || e.href).slice(0, 5)),
    answer: [...page.querySelectorAll("header h1, header li, header img")]
      .map(e => [e.tagName, e.getBoundingClientRect().bottom]),
    injected: page.querySelectorAll("script, b, [onerror]").length,
    shades: new Set([...page.querySelectorAll(".heat td")].map(e => e.style.background)).size,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })));
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on PATH")
def test_reports_open_offline_in_a_browser_and_names_stay_text(study, tmp_path):  # noqa: F811
    shutil.copytree(study.root / "out", tmp_path / "out")
    diffoseg.raters(study.root / "table.csv", out=tmp_path / "raters")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((tmp_path / "probe.html").as_uri())
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180)
    scores, raters = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.stdout, re.S)[1]))
    for page, pictures in ((scores, 5), (raters, 1)):
        assert [name for name in study.names if name in page["text"]] == study.names
        assert page["links"] == ["data:"] * pictures
        assert min(page["widths"]) > 300
        assert (page["injected"], page["overflow"]) == (0, 0)
        assert page["shades"] > 3
    ged = "{mean:.3f} ({low:.3f}, {high:.3f})".format(**study.scores["metrics"]["ged"])
    for text in (ged, "10 samples per case, standard convention", "<b>south</b>", "Worst"):
        assert text in scores["text"]
    # The verdict, every sentence and the whole of the first picture are on the first screen.
    assert verdict(study.scores) in scores["text"]
    assert {tag for tag, _ in scores["answer"]} == {"H1", "LI", "IMG"}
    assert max(bottom for _, bottom in scores["answer"]) <= 800


def test_methods_side_by_side_name_the_raters_and_zoom_past_a_stray_sample():
    mask, stray = np.zeros((2, 200, 200), np.uint8)
    mask[100:110, 100:110], stray[0, 0] = 1, 1
    raters, samples = {"ann": mask, "bob": 0 * mask}, np.stack([*[mask] * 5, stray])
    row = close_up("case", mask, raters, samples, {}, of_methods=True)
    assert row.samples.shape == (6, 24, 24)
    texts = [text.get_text() for text in side_by_side([row], {"a": 4, "b": 2}).axes[0].texts]
    assert texts == [
        *("Image", "Raters", "a", "b", "case", "1 of 2 empty", "1 of 2 empty"),
        *("ann", "bob", "One sample"),
    ]


def test_a_volume_is_shown_where_the_model_departs_from_raters_who_agree():
    mask = np.zeros((1, 5, 8, 8), np.uint8)
    mask[:, 1], mask[:, 3, :2] = 1, 1
    missing = mask * (np.arange(5) != 3)[:, None, None]
    raters = dict.fromkeys("ab", pack(mask, 2))
    assert close_ups("c", mask, raters, pack(missing, 2), slices=1)[0].title == "c, slice 3"


def test_a_close_up_zooms_to_the_lesion_and_maps_the_split():
    marked = np.zeros((200, 200), np.uint8)
    marked[190:, 20:30] = 1
    raters = {"a": marked, "b": 0 * marked, "absent": np.full(marked.shape, -1)}
    row = close_up("", marked, raters, np.stack([marked] * 6), {})
    assert (row.image.shape, row.samples.shape[0], list(row.raters)) == ((24, 24), 4, ["a", "b"])
    assert (row.disagreement.sum(), row.uncertainty.sum()) == (pytest.approx(100), 0)


def test_the_most_disputed_slice_beats_the_largest():
    agreed = np.zeros((5, 8, 8), int)
    agreed[1] = 1
    other = agreed.copy()
    other[3, 0, 0] = 1
    assert disputed_slices([agreed, other], 3) == [3, 1]
    assert disputed_slices([0 * agreed], 3) == [2]


@pytest.mark.parametrize("shape", [(20, 40), (3, 20, 20)])
def test_a_sheet_shows_each_raters_colour_whatever_their_names(tmp_path, shape):
    mask = np.zeros(shape, np.uint8)
    mask[..., 5:12, 5:12] = 1
    raters = {r"$\oops{$": mask, "王": np.roll(mask, 4, -1)}
    packed = {name: pack(own[None], 2) for name, own in raters.items()}
    samples = pack(np.stack([mask, 0 * mask]), 2)
    (row,) = close_ups("$x_$", np.zeros((1, *shape)), packed, samples, packed, slices=1)
    with matplotlib.rc_context({"text.usetex": True}):
        (tmp_path / "sheet.png").write_bytes(render([row]))
    pixels = np.asarray(Image.open(tmp_path / "sheet.png").convert("RGB"))
    above_legend = pixels[: int(0.75 * len(pixels))]
    for colour in PALETTE[:2]:
        assert (above_legend == list(bytes.fromhex(colour[1:]))).all(-1).any()


@pytest.mark.parametrize(
    ("path", "name"),
    [("ours/0", "ours/0"), ("ssn/seed1/fold_2", "ssn/seed1/fold_2"), ("a/unet3", "unet3")],
)
def test_a_folder_that_only_counts_folds_is_named_with_its_parent(tmp_path, path, name):
    assert telling_name(tmp_path / path) == name


def test_soft_tissue_shows_beside_air_and_bone():
    image, mask = np.full((100, 100), 40.0), np.zeros((100, 100), np.uint8)
    image[:16], image[-16:], image[30:70, 30:70], mask[25:75, 25:75] = -1000, 1200, 140, 1
    grey = close_up("", image, {"a": mask}, mask[None], {}).image.astype(int)
    assert grey[40, 40] - grey[40, 2] > 128


def test_a_legend_calls_a_class_by_its_label_in_the_files():
    mask = pack(np.arange(16).reshape(1, 4, 4) % 3, 3)
    rows = close_ups("c", np.zeros((1, 4, 4)), {"a": mask}, mask, labels=(0, 3, 7))
    legends = side_by_side(rows, {"Model": 1}).findobj(Text)
    assert {"One sample, label 3", "One sample, label 7"} <= {text.get_text() for text in legends}
