"""A MONAI Label app: a click on a nodule gives the panel's outline, or one rater's.

monailabel start_server --app apps/monailabel --studies SCANS [--conf model RUN]
"""

import json
import tempfile
import threading
from pathlib import Path
from typing import Any

import SimpleITK as sitk
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.exception import MONAILabelError, MONAILabelException
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.tasks.activelearning.first import First

import diffoseg

CONSENSUS = "consensus"


class Nodule(InferTask):
    """The segment that is selected in the viewer says whose outline is wanted."""

    def __init__(self, model: diffoseg.Model) -> None:
        super().__init__(
            InferType.DEEPGROW,
            labels=[CONSENSUS, *model.raters],
            dimension=3,
            description="Outlines the nodule at the last foreground point. For research only.",
            config={"all_segments": False},
        )
        self._model, self._lock = model, threading.Lock()

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        try:
            with self._lock, tempfile.TemporaryDirectory() as scratch:
                return self._outline(request, Path(scratch))
        except diffoseg.DiffosegError as error:
            raise MONAILabelException(MONAILabelError.INVALID_INPUT, str(error)) from None

    def _outline(self, request: dict[str, Any], scratch: Path) -> tuple[str, dict[str, Any]]:
        label, layered = request.get("label") or CONSENSUS, request.get("all_segments")
        if not request.get("foreground"):
            raise diffoseg.DiffosegError("there is no point.", "Click on the nodule.")
        if not layered and label not in self.labels:
            fix = f"Select one of these segments: {', '.join(self.labels)}."
            raise diffoseg.DiffosegError(f"the model has no rater {label!r}.", fix)
        (case,) = diffoseg.predict(
            self._model,
            request["image"],
            scratch,
            at=_in_millimetres(request["image"], request["foreground"][-1]),
            rater=self._model.raters if layered else None if label == CONSENSUS else label,
            representative=True,
            format="slicer" if layered else "nifti",
        )
        # Unlike the samples' majority, `outline` is not empty where few readers would mark it.
        pattern = "[!o]*.seg.nrrd" if layered else "outline.*" if label == CONSENSUS else "rater_*"
        result = next(case.glob(pattern))
        # The server deletes the file once it is sent.
        with tempfile.NamedTemporaryFile(suffix="".join(result.suffixes), delete=False) as file:
            file.write(result.read_bytes())
        return file.name, json.loads((case / "summary.json").read_bytes())["lesion"]


def _in_millimetres(image: str, voxel: list[float]) -> tuple[float, ...]:
    """Viewers send the voxel's (i, j, k) in the file. Only the file's header is read."""
    header = sitk.ImageFileReader()
    header.SetFileName(image)
    header.ReadImageInformation()
    grid = sitk.Image([1, 1, 1], sitk.sitkUInt8)
    grid.SetOrigin(header.GetOrigin())
    grid.SetSpacing(header.GetSpacing())
    grid.SetDirection(header.GetDirection())
    return grid.TransformContinuousIndexToPhysicalPoint([float(each) for each in voxel[:3]])


class MyApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self._task = Nodule(diffoseg.load(conf.get("model", "lidc")))
        about = "The outlines that radiologists might give a lung nodule."
        super().__init__(
            app_dir, studies, conf, "diffoseg", about, diffoseg.__version__, self._task.labels
        )

    def init_infers(self) -> dict[str, InferTask]:
        return {"nodule": self._task}

    def init_strategies(self) -> dict[str, Any]:
        return {"first": First()}
