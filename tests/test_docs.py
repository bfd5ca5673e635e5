"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest

from diffoseg.data.layouts import discovery
from diffoseg.networks.methods import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_prints_no_nan(code, trained, phantoms, tmp_path, monkeypatch, capsys):
    (tmp_path / "diffoseg-demo").mkdir()
    (tmp_path / "diffoseg-demo/run").symlink_to(trained.path)
    (tmp_path / "diffoseg-demo/phantoms").symlink_to(phantoms)
    monkeypatch.chdir(tmp_path)
    # What an example registers must not reach other tests.
    with patch.dict(METHODS):
        layouts = list(discovery.LAYOUTS)
        try:
            exec(code, {})
        finally:
            discovery.LAYOUTS[:] = layouts
    assert "nan" not in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
