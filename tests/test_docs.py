"""The manual's examples run, its commands and settings exist, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image

from diffoseg.cli.main import cli
from diffoseg.config import Config
from diffoseg.data import MultiRaterDataset

ROOT = Path(__file__).parents[1]
PATTERNS = ("*.md", "docs/*.md", "bundles/*/docs/*.md", "notebooks/*.ipynb")


def text_of(page):
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        return text
    cells = json.loads(text)["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


PAGES = {
    page.relative_to(ROOT).as_posix(): text_of(page)
    for pattern in PATTERNS
    for page in sorted(ROOT.glob(pattern))
}
EXAMPLES = {
    f"{page}-{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}
# A line of a code block, also under torchrun, or a span of code with at least one argument.
COMMAND = r"^ {4}(?:torchrun .* -m )?diffoseg (.*)|`diffoseg ([a-z]+ [^`]+)`"
COMMANDS = sorted(
    {
        line or span
        for text in PAGES.values()
        for line, span in re.findall(COMMAND, text.replace("\\\n", ""), re.M)
    }
)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_prints_no_nan(name, after_the_demo, capsys):
    exec(EXAMPLES[name], {})
    assert "nan" not in capsys.readouterr().out


def test_the_example_of_a_layout_reads_a_folder_per_rater(scratch):
    for number, noise in enumerate(np.random.default_rng(0).integers(256, size=(2, 8, 8))):
        files = {"images": noise, "labels/ana": noise > 99, "labels/bo": noise > 199}
        for folder, pixels in files.items():
            (scratch / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/p{number}_visit1.png")
    (code,) = (code for code in EXAMPLES.values() if "@register_layout" in code)
    exec(code, {})
    dataset = MultiRaterDataset(scratch)
    assert list(dataset.raters) == ["ana", "bo"]
    assert [item["patient"] for item in dataset] == ["p0", "p1"]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_parses(line, scratch):
    name, *words = shlex.split(line, comments=True)
    # Inputs must exist, and any plain word may be one.
    for word in filter(re.compile(r"\w[\w./-]*").fullmatch, words):
        Path(word).mkdir(parents=True, exist_ok=True)
    command = cli.get_command(click.Context(cli), name)
    assert command is not None
    Config().updated(command.make_context(name, words).params.get("overrides"))


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_the_settings_that_a_page_names_exist(page):
    known = Config().known_keys()
    sections = "|".join({key.partition(".")[0] for key in known if "." in key})
    named = re.findall(rf"[`' ]((?:{sections})\.(?!json)[a-z_0-9]+)[`=]", PAGES[page])
    assert set(named) <= set(known)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
