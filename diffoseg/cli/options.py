"""Options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

from diffoseg.utils.defaults import CONVENTION, FORMATS, NUM_SAMPLES, SEED, TOLERANCE
from diffoseg.utils.yaml_text import parse_yaml


def _parse_overrides(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> Any:
    overrides: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} has no '='. Write KEY=VALUE.")
        key = key.strip()
        value = _parse_value(key, text.strip())
        if overrides.setdefault(key, value) != value:
            raise click.BadParameter(f"{key} is given two values. Give one, or a list as [a,b].")
    return overrides


def _parse_value(key: str, text: str) -> Any:
    """Lists, mappings and null are YAML. The rest stays text, for the setting's type to read."""
    if text != "null" and not text.startswith(("[", "{")):
        return text
    try:
        return parse_yaml(text, key)
    except yaml.YAMLError:
        raise click.BadParameter(f"{text!r} is not a list. Write it as [1,2].") from None


class _ExistingPath(click.Path):
    """A mistyped path is refused at once, and not after PyTorch has been imported."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from diffoseg.data.listing import existing

        return existing(Path(value))


PATH, EXISTING = click.Path(path_type=Path), _ExistingPath()
SPLIT = click.Choice(["train", "val", "test", "all"])
MINUTES = click.FloatRange(min=0, min_open=True)

out = click.option("--out", type=PATH, required=True, help="Folder to write to.")
force = click.option("--force", is_flag=True, help="Replace earlier results.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), default=SEED, show_default=True, help="Random seed."
)
samples = click.option(
    "--samples",
    "num_samples",
    type=click.IntRange(min=1),
    default=NUM_SAMPLES,
    show_default=True,
    help="Masks to draw per case.",
)
representative = click.option(
    "--representative",
    is_flag=True,
    help="Draw a set that covers the range evenly, in place of independent samples.",
)
steps = click.option(
    "--steps", type=click.IntRange(min=1), help="Denoising steps.  [default: the model's]"
)
device = click.option(
    "--device", help="cpu, cuda, cuda:1 or mps.  [default: cuda if it works, else cpu]"
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_overrides,
    help="Change a setting. Repeatable.",
)
format = click.option(
    "--format",
    type=click.Choice(FORMATS),
    default=FORMATS[0],
    show_default=True,
    help="Of the masks. seg and rtstruct need a DICOM series as the input.",
)
# No default, which would take the place of `--set seed=`.
training_seed = click.option(
    "--seed", type=click.IntRange(min=0), help=f"Random seed.  [default: {SEED}]"
)
convention = click.option(
    "--convention",
    type=click.Choice(["standard", "diffoseg"]),
    default=CONVENTION,
    show_default=True,
    help="Two empty masks have IoU 1 under standard, and 0 under diffoseg.",
)
tolerance = click.option(
    "--tolerance",
    type=float,
    default=TOLERANCE,
    show_default=True,
    help="Of surface Dice, in mm, or in pixels where the files give no size.",
)
split = click.option("--split", type=SPLIT, default="all", show_default=True, help="Cases to use.")
iterations = click.option(
    "--iterations", type=click.IntRange(min=1), help="Budget in place of --minutes."
)
samples_if_asked = partial(
    click.option, "--samples", "num_samples", type=click.IntRange(min=0), default=0
)
