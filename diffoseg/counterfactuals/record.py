"""What a generator's run folder holds, and opening it."""

from collections.abc import Mapping
from pathlib import Path

import torch

from diffoseg.bundle.record import WEIGHTS, Record, read_record_as
from diffoseg.bundle.writing import CURVE
from diffoseg.counterfactuals.network import GeneratorNetwork
from diffoseg.counterfactuals.variables import Variable
from diffoseg.counterfactuals.window import Window
from diffoseg.data.digests import digest_of
from diffoseg.data.validation.survey import CaseStats
from diffoseg.outputs import ResultKind, finish_commit
from diffoseg.training.run_folder import RunKind
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import global_seed
from diffoseg.utils.tensors import load_tensors

RECORD = "configs/generator.json"
GENERATOR = RunKind(
    ResultKind("generator", lambda _: (), editable=(CURVE, "tensorboard/")),
    RECORD,
    (WEIGHTS, RECORD),
    (WEIGHTS, RECORD, CURVE),
)
_RESTORE = "Restore the run from a copy, or train the generator again."


class GeneratorRecord(Record):
    """A model's record, of whose settings only `seed`, `data`, `train` and the width act.

    Attributes:
        variables: Causes come before their effects.
        known: The variables' values in the user's tables, by `case_key`.
    """

    variables: tuple[Variable, ...]
    window: Window
    known: dict[str, dict[str, str]]

    def network(self) -> GeneratorNetwork:
        with global_seed(self.config.seed, "generator", device=torch.device("cpu")):
            return GeneratorNetwork(
                self.window, self.variables, self.config.flat()["network.width"]
            )


def case_key(case: CaseStats, images: Mapping[str, str | None]) -> str:
    """Only someone who has the case can find its values. One image may have several lesions."""
    return digest_of(images[case.id] or case.id, case.box, case.union_size)[:16]


def read_generator(folder: Path, device: torch.device) -> tuple[GeneratorRecord, GeneratorNetwork]:
    finish_commit(folder)
    if not (folder / RECORD).is_file():
        fix = "Give the folder that `diffoseg generator` wrote."
        fix += " If that was interrupted, finish it with --resume." * (folder / "training").is_dir()
        raise DiffosegError(f"is not a trained generator: it has no {RECORD}.", fix, folder)
    record = read_record_as(GeneratorRecord, folder, RECORD)
    network = record.network()
    try:
        network.load_state_dict(load_tensors(folder / WEIGHTS, _RESTORE))
    except RuntimeError:
        raise DiffosegError(f"does not fit {RECORD}.", _RESTORE, folder / WEIGHTS) from None
    return record, network.to(device).eval().requires_grad_(False)
