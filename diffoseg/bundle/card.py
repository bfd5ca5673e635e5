"""What a bundle says about itself: its metadata, its model card and its licence."""

from pathlib import Path
from typing import Any

from diffoseg.bundle.record import RECORD, Record
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.utils.console import counted

METADATA, CARD, LICENCE = "configs/metadata.json", "docs/README.md", "LICENSE"

# The data's terms ask for these wherever weights trained on it go.
LIDC_CREDITS = (
    "Armato et al., Medical Physics 38:915-931, 2011",
    "Armato et al., Data From LIDC-IDRI, 2015, doi:10.7937/K9/TCIA.2015.LO9QL9SX",
    "Clark et al., Journal of Digital Imaging 26:1045-1057, 2013",
)
_LIDC_SOURCE = (
    "LIDC-IDRI, outlined by the consortium's thoracic radiologists. It is licensed CC BY 3.0, "
    "under The Cancer Imaging Archive's data usage policy."
)
_INTENDED_USE = "Research only. Not for clinical decisions."
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_GENERATED = "<!-- diffoseg rewrites this card. Delete this line to keep your edits. -->"
_NO_LICENCE = f"""\
No licence has been chosen for this model. Whoever trained it decides, within the terms of the
training data (see {CARD}). Replace this text before you share the model.
"""


def documents(folder: Path, record: Record) -> dict[str, str]:
    """A run's card and licence by their paths, leaving out any that the user has written."""
    texts = {} if (folder / LICENCE).exists() else {LICENCE: _NO_LICENCE}
    card = folder / CARD
    if not card.exists() or (card.is_file() and card.read_bytes().startswith(_GENERATED.encode())):
        texts[CARD] = _card(record)
    return texts


def _card(record: Record) -> str:
    facts = record.facts
    split = ", ".join(f"{len(record.split.get(name, ()))} {name}" for name in record.split)
    credits = "".join(f"\n- {credit}" for credit in LIDC_CREDITS)
    source = f"{_LIDC_SOURCE} Credit:\n{credits}" if facts.lidc else "Its source is not stated."
    return f"""\
{_GENERATED}
# A diffoseg model

It draws the range of masks that a panel of {counted(len(facts.raters), "rater")} would draw.
{_INTENDED_USE}

    diffoseg predict THIS_FOLDER INPUT --out DIR

## Data

{source}

Patients: {split}.
`{RECORD}` lists them, with the raters, every setting and what each stage of training did.

## Scores

None are recorded here. This gives them, with intervals:

    diffoseg evaluate THIS_FOLDER DATA --out DIR

## Limits

It has learnt only these raters, and only images like the training images.
"""


def metadata(spec: ModelSpec, versions: dict[str, str]) -> dict[str, Any]:
    """The content of METADATA, as MONAI's bundle specification asks for it."""
    source = {"data_source": _LIDC_SOURCE, "references": list(LIDC_CREDITS)}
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
        **(source if spec.fingerprint.lidc else {}),
        "network_data_format": _data_format(spec),
    }


def _data_format(spec: ModelSpec) -> dict[str, Any]:
    config, facts = spec.config, spec.fingerprint

    def tensor(kind: str, modality: str, channels: list[str]) -> dict[str, Any]:
        return {
            "type": "image",
            "format": kind,
            "modality": modality,
            "num_channels": len(channels),
            "channel_def": dict(enumerate(channels)),
            "spatial_shape": list(derived(config.train.patch_size)),
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
        }

    positions = spec.network_arguments(prompts=False)["in_channels"] - facts.channels
    channels = ["image"] * facts.channels + ["position"] * positions
    scale = "ct" if facts.lidc else config.input.normalisation
    modality = {"ct": "CT", "mr": "MR"}.get(scale, "n/a")
    return {
        "inputs": {"image": tensor("magnitude", modality, channels)},
        "outputs": {"pred": tensor("labels", "n/a", [f"label {k}" for k in facts.labels])},
    }
