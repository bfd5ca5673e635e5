"""The app in a real MONAI Label server, sent what 3D Slicer's plug-in sends."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import SimpleITK as sitk

from tests.nodules.test_points import NODULE, dice, read, synthetic_ct

PYTHON = os.environ.get("DIFFOSEG_MONAILABEL")
pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(
        not PYTHON,
        reason="set DIFFOSEG_MONAILABEL to a Python with MONAI Label (see docs/nodules.md)",
    ),
]
fetch = build_opener(ProxyHandler({})).open


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("label")
    (root / "studies").mkdir()
    image = sitk.DICOMOrient(synthetic_ct()[0], "RAS")
    sitk.WriteImage(image, root / "studies/scan.nii.gz")
    shutil.copytree(Path(__file__).parents[2] / "apps/monailabel", root / "app")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"-m monailabel.main start_server --app app --studies studies -i 127.0.0.1 -p {port}"
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [PYTHON, *command.split(), "--conf", "python", sys.executable],
        cwd=root,
        start_new_session=True,
    ) as process:
        try:
            for _ in range(240):
                assert process.poll() is None
                try:
                    fetch(f"{address}/info/")
                    break
                except URLError:
                    time.sleep(0.5)
            yield address, list(image.TransformPhysicalPointToIndex(NODULE))
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def infer(server, output="image", **params):
    address, voxel = server
    form = urlencode({"params": json.dumps({"foreground": [voxel], "background": []} | params)})
    return fetch(f"{address}/infer/nodule?image=scan&output={output}", form.encode()).read()


def test_it_offers_a_segment_for_the_consensus_and_each_rater(server):
    model = json.load(fetch(f"{server[0]}/info/"))["models"]["nodule"]
    assert model["type"] == "deepgrow"
    assert model["labels"] == ["consensus", "rank1", "rank2", "rank3", "rank4"]


def test_a_click_gives_the_selected_segment_and_the_volume(server, tmp_path):
    truth, masks = synthetic_ct()[1], {}
    for label in ("consensus", "rank1", "rank4"):
        (tmp_path / "mask.nii.gz").write_bytes(infer(server, label=label))
        masks[label] = read(tmp_path / "mask.nii.gz")
        assert dice(masks[label], truth) > 0.75
    assert masks["rank1"].sum() < masks["rank4"].sum()
    volume = json.loads(infer(server, "json"))["volume"]
    assert volume == pytest.approx(np.count_nonzero(masks["consensus"]) * 0.98, abs=1)


def test_all_segments_come_as_layers(server):
    header = infer(server, all_segments=True).partition(b"\n\n")[0].decode()
    assert all(name in header for name in ("consensus", "rank1", "rank4"))


def test_a_request_without_a_point_says_so(server):
    with pytest.raises(HTTPError) as error:
        infer(server, foreground=[])
    assert "Click on the nodule" in error.value.read().decode()
