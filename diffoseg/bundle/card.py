"""What a bundle says about itself: its metadata, its model card and its licence."""

import re
from pathlib import Path
from typing import Any

from diffoseg.bundle.record import RECORD, Record
from diffoseg.bundle.spec import ModelSpec
from diffoseg.io.regions import members
from diffoseg.utils.console import counted

METADATA, CARD, LICENCE = "configs/metadata.json", "docs/README.md", "LICENSE"

_MODALITIES = {"ct": "CT", "mr": "MR"}
_INTENDED_USE = "Research only. Not for clinical decisions."
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_GENERATED = "<!-- diffoseg wrote this card, and leaves it alone once you have edited it. -->"
_NO_LICENCE = f"""\
No licence has been chosen for this model. Whoever trained it decides, within the terms of the
training data (see {CARD}). Replace this text before you share the model.
"""


def documents(record: Record) -> dict[str, str]:
    """A run's card and licence by their paths."""
    return {LICENCE: _NO_LICENCE, CARD: _card(record)}


def is_users(path: Path) -> bool:
    """Whether a card or licence does not even start as diffoseg's do."""
    starts = (b"<!-- diffoseg ", _NO_LICENCE.encode())
    return path.is_file() and not path.read_bytes().startswith(starts)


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
            f"It started from the model {_quoted(record.started_from)}, and was trained further on "
            "the patients that are counted below.\n\n"
            f"It has also learnt from {first}"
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


def _quoted(name: str | None) -> str:
    return "`" + re.sub(r"[`\s]+", " ", name or "") + "`"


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
    channels = ["image"] * fingerprint.channels + ["position"] * positions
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
