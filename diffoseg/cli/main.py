"""The `diffoseg` command."""

import gc
import io
import os
import sys

# These add their commands.
from diffoseg.cli import counterfactuals, drawing, reports, reviewing, scoring  # noqa: F401
from diffoseg.cli.group import cli


def main() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        sys.stdout = io.StringIO()  # Under torchrun, the first process speaks for all.
    # Searching MONAI's million lasting objects for garbage would add a sixth to its import.
    gc.disable()
    cli(prog_name="diffoseg")
