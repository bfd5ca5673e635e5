"""Write the configs and weights of the shipped bundles.

    python scripts/ship_bundles.py RUN    # RUN, trained on LIDC, becomes bundles/diffoseg_lidc
    python scripts/ship_bundles.py        # keep the weights, and bring the configs up to date

The cards and licences are written by hand, and are left alone.
"""

import shutil
from pathlib import Path
from typing import Any

import click

from diffoseg import DiffosegError, load
from diffoseg.bundle.configs import workflow_configs
from diffoseg.bundle.record import RECORD, WEIGHTS, read_record
from diffoseg.bundle.spec import NPC_PRESET, ModelSpec, npc_spec
from diffoseg.bundle.writing import METADATA, metadata
from diffoseg.data.profiles import LIDC
from diffoseg.utils.files import atomic, write_json

BUNDLES = Path(__file__).resolve().parents[1] / "bundles"
MOST_BYTES = 10_000_000

_OURS = {"authors": "The diffoseg contributors", "copyright": "Copyright the diffoseg contributors"}
_LIDC = {
    "name": "diffoseg LIDC-IDRI",
    "task": "Multi-rater segmentation of lung nodules in CT",
    "description": "Draws the range of outlines that four radiologists would give a lung nodule.",
    "version": "2.0.0",
    "changelog": {
        "2.0.0": "New weights, which see more large ground glass. It gives bands, and reviews.",
        "1.3.0": "Volumes have a calibrated range, and a sample takes three steps. The weights are "
        "those of 1.1.0.",
    },
}
_NPC = {
    "name": "diffoseg NPC-170",
    "task": "Multi-rater segmentation of nasopharyngeal carcinoma in MR",
    "description": "Has no weights. It is ready to train on NPC-170: T1, T1c, T2 and four raters.",
    "version": "1.1.0",
    "changelog": {"1.1.0": "The configs spell out the pipeline."},
    "data_source": "NPC-170, of the MMIS-2024 challenge. None of it comes with this bundle.",
}


def ship(run: Path, bundles: Path) -> None:
    model = load(run.resolve(), device="cpu")
    if not (model.profile is LIDC and model.raters):
        raise DiffosegError("is not a LIDC run with both stages.", "Give one that is.", run)
    if (run / WEIGHTS).stat().st_size >= MOST_BYTES:
        raise DiffosegError("has 10 MB of weights or more.", "Train a narrower network.", run)
    for name in (WEIGHTS, RECORD):
        with atomic(bundles / "diffoseg_lidc" / name) as scratch:
            shutil.copyfile(run / name, scratch)
    # The run's versions serve both, so that the result does not depend on what is installed.
    versions = read_record(run).versions
    _write_configs(bundles / "diffoseg_lidc", model.spec, versions, _LIDC, preset=None)
    _write_configs(bundles / "diffoseg_npc", npc_spec(), versions, _NPC, preset=NPC_PRESET)


def _write_configs(
    folder: Path,
    spec: ModelSpec,
    versions: dict[str, str],
    about: dict[str, Any],
    preset: str | None,
) -> None:
    configs = workflow_configs(spec, prompts=True, preset=preset)
    configs[METADATA] = metadata(spec, versions) | _OURS | about
    for name, content in configs.items():
        write_json(folder / name, content)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(path_type=Path), default=BUNDLES / "diffoseg_lidc")
def main(run: Path) -> None:
    try:
        ship(run, BUNDLES)
    except DiffosegError as error:
        raise click.UsageError(str(error)) from None
    click.echo(f"Wrote {BUNDLES}. If the weights are new, update the card's training and scores.")


if __name__ == "__main__":
    main()
