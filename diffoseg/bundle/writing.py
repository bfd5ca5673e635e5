"""Writing a run folder as a MONAI bundle, with its metadata, model card and licence."""

import platform
import re
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.bundle.configs import CONFIGS, workflow_configs
from diffoseg.bundle.record import RECORD, WEIGHTS, Record, save_tensors
from diffoseg.bundle.spec import ModelSpec
from diffoseg.io.regions import members
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.utils.console import counted
from diffoseg.utils.files import write_json, write_text

METADATA, CARD, LICENCE = "configs/metadata.json", "docs/README.md", "LICENSE"
CURVE, ADAPTATION = "curve.csv", "adaptation.json"
# Runs of format 4 or earlier have this picture of patients. Training on in the folder removes it.
PICTURE = "samples.png"
PROMPTS = "models/raters"
MODEL_FILES = (WEIGHTS, RECORD, *CONFIGS.values(), METADATA, CURVE, ADAPTATION)
_EVENTS = "tensorboard/stage?/events.out.*"

_MODALITIES = {"ct": "CT", "mr": "MR"}
_INTENDED_USE = "Research only. Not for clinical decisions."
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_GENERATED = "<!-- diffoseg wrote this card, and leaves it alone once you have edited it. -->"
_NO_LICENCE = f"""\
No licence has been chosen for this model. Whoever trained it decides, within the terms of the
training data (see {CARD}). Replace this text before you share the model.
"""
_OWN_STARTS = (b"<!-- diffoseg ", _NO_LICENCE.encode())


def versions() -> dict[str, str]:
    packages = ("monai", "torch", "numpy", "pytorch-ignite")
    return {
        "diffoseg": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def _unlisted(run: Path) -> list[Path]:
    files = beside(RECORD, *MODEL_FILES, PICTURE, f"{PROMPTS}/*.pt", _EVENTS)(run)
    for path in (run / CARD, run / LICENCE) if files else ():
        # One that does not even start as diffoseg's do is the user's.
        if not path.is_file() or path.read_bytes().startswith(_OWN_STARTS):
            files.append(path)
    # An unfinished run has these and no record.
    if (run / CURVE).is_file() and (run / CURVE).read_bytes().startswith(b"stage,iteration,"):
        files += [run / CURVE, run / PICTURE, *run.glob(_EVENTS)]
    return files


MODEL = ResultKind("model", _unlisted, editable=(CARD, LICENCE, CURVE, PICTURE, "tensorboard/"))


def write_bundle(folder: Path, record: Record, network: MultiRaterNetwork, output: Output) -> None:
    """Write into the `folder` that `output` gave. A card or licence of the user's stays."""
    prompts = network.prompt_block is not None
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_json(folder / RECORD, record.shareable().model_dump(mode="json"))
    save_tensors(folder / WEIGHTS, weights)
    write_json(folder / METADATA, metadata(record.spec, record.versions))
    for name, config in workflow_configs(record.spec, prompts=prompts).items():
        write_json(folder / name, config)
    for name, text in ((LICENCE, _NO_LICENCE), (CARD, _card(record))):
        if output.may_write(name):
            write_text(folder / name, text)


def write_copy(
    folder: Path, record: Record, network: MultiRaterNetwork, output: Output, source: Path
) -> None:
    """Of the model in `source`, whose terms go with it."""
    write_bundle(folder, record, network, output)
    if (source / LICENCE).is_file() and output.may_write(LICENCE):
        shutil.copyfile(source / LICENCE, folder / LICENCE)


def _as_code(name: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", name) + "`"


def _card(record: Record) -> str:
    fingerprint, profile = record.facts, record.facts.profile
    split = ", ".join(f"{len(each)} {name}" for name, each in record.patients.split.items())
    credits = "".join(f"\n- {credit}" for credit in profile.credits)
    source = (
        f"{profile.source} Credit:\n{credits}" if profile.source else "Its source is not stated."
    )
    if record.started_from:
        first = f"that model's data: {source}" if profile.source else "that model's data."
        source = (
            f"It started from the model {_as_code(record.started_from)}, and was trained "
            "further on the patients that are counted below.\n\n"
            f"It has also learnt from {first}"
        )
    if pretrained := getattr(record.config.network, "pretrained", None):
        source += (
            f"\n\nIt holds weights of {_as_code(pretrained)}, a pretrained ResNet. "
            "Those keep their own licence."
        )
    return f"""\
{_GENERATED}
# A diffoseg model

It draws the range of masks that a panel of {counted(len(fingerprint.raters), "rater")} would draw.
{_INTENDED_USE}

    diffoseg predict THIS_FOLDER INPUT --out DIR

## Data

{source}

Patients: {split}.
`{RECORD}` has digests in place of their ids, and lists the raters, the settings and what
each stage of training did.

## Scores

None are recorded here. This gives them, with intervals:

    diffoseg evaluate THIS_FOLDER DATA --out DIR

## Limits

It has learnt only these raters, and only images like the training images.
"""


def metadata(spec: ModelSpec, versions: dict[str, str]) -> dict[str, Any]:
    """The content of METADATA, as MONAI's bundle specification asks for it."""
    profile = spec.fingerprint.profile
    source = {"data_source": profile.source, "references": list(profile.credits)}
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": "Trained with diffoseg."},
        "monai_version": versions["monai"],
        "pytorch_version": versions["torch"],
        "numpy_version": versions["numpy"],
        "required_packages_version": {n: versions[n] for n in ("diffoseg", "pytorch-ignite")},
        "name": "diffoseg run",
        "task": "Multi-rater segmentation",
        "description": f"Draws the masks of a panel of raters. Its settings are in {RECORD}.",
        "authors": "Not stated",
        "copyright": "Not stated",
        "intended_use": _INTENDED_USE,
        **(source if profile.source else {}),
        "network_data_format": _data_format(spec),
    }


def _data_format(spec: ModelSpec) -> dict[str, Any]:
    config, fingerprint = spec.config, spec.fingerprint

    def tensor(kind: str, modality: str, channels: list[str]) -> dict[str, Any]:
        return {
            "type": "image",
            "format": kind,
            "modality": modality,
            "num_channels": len(channels),
            "channel_def": dict(enumerate(channels)),
            "spatial_shape": list(config.train.patch_size),
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
        }

    positions = spec.network_arguments(prompts=False)["in_channels"] - fingerprint.channels
    channels = ["image"] * fingerprint.channels + ["prior's log odds"] * fingerprint.priors
    channels += ["position"] * (positions - fingerprint.priors)
    modality = fingerprint.profile.modality or _MODALITIES.get(config.input.normalisation, "n/a")
    classes = ["background", *(f"label {label}" for label in fingerprint.labels[1:])]
    if names := config.data.structures:
        inside = members(fingerprint.labels, names)
        for k in range(1, len(classes)):
            classes[k] = "inside " + " and ".join(name for name in names if inside[name][k])
    return {
        "inputs": {"image": tensor("magnitude", modality, channels)},
        "outputs": {"pred": tensor("labels", "n/a", classes)},
    }
