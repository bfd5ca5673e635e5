"""A MONAI Label app: a click on a nodule gives the panel's outline, or one rater's.

MONAI Label needs pydicom 2 and diffoseg needs pydicom 3, so each has its own environment.
`--conf python` names diffoseg's, where worker.py keeps the model loaded.
"""

import json
import os
import subprocess
import threading
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.exception import MONAILabelError, MONAILabelException
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.tasks.activelearning.first import First

_REQUEST = ("image", "foreground", "background", "label", "all_segments")


class Nodule(InferTask):
    """The segment that is selected in the viewer says whose outline is wanted."""

    def __init__(self, python: str, model: str) -> None:
        self._lock = threading.Lock()
        self._worker = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # The server puts its own packages on this path.
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )
        super().__init__(
            InferType.DEEPGROW,
            labels=self._answer()["labels"],
            dimension=3,
            description="Outlines a nodule, and obeys the points near it. For research only.",
            config={"all_segments": False},
        )

    def is_valid(self) -> bool:
        return self._worker.poll() is None

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        with self._lock:
            line = json.dumps({key: request.get(key) for key in _REQUEST})
            print(line, file=self._worker.stdin, flush=True)
            answer = self._answer()
        return answer["file"], answer["lesion"]

    def _answer(self) -> dict[str, Any]:
        line = self._worker.stdout.readline()
        answer = json.loads(line) if line else {"error": "diffoseg has stopped. See the log above."}
        if "error" in answer:
            # The viewer would not be shown the text of a MONAILabelException.
            raise HTTPException(400, answer["error"])
        return answer


class MyApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        if "python" not in conf:
            fix = "Name the Python that has diffoseg: --conf python .venv/bin/python"
            raise MONAILabelException(MONAILabelError.APP_INIT_ERROR, fix)
        self._task = Nodule(conf["python"], conf.get("model", "lidc"))
        about = "The outlines that radiologists might give a lung nodule."
        super().__init__(app_dir, studies, conf, "diffoseg", about, labels=self._task.labels)

    def init_infers(self) -> dict[str, InferTask]:
        return {"nodule": self._task}

    def init_strategies(self) -> dict[str, Any]:
        return {"first": First()}
