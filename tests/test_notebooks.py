"""The notebooks run from top to bottom, in a real kernel, and are stored without outputs."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
# Each notebook's smaller sizes for the test, and something that its last results hold.
NOTEBOOKS = {
    "1_quick_start": ("CASES, ITERATIONS = 14, 10", r"Model +GED \d.*rater_halo\.nii\.gz"),
    "2_your_own_data": ("CASES = 12", r"newcomer\.nii\.gz: is 20 x 20.*two raters: 0\.\d"),
    "3_monai_training_loop": (
        "CASES, STAGE_1, STAGE_2 = 60, 100, 4",
        r"Untrained +GED 1.*Stage I +GED 0\.[0-5].*With prompts +Dice",
    ),
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_runs(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    for cell in notebook.cells:
        for target in re.findall(r"\]\(([^)#]+)", cell.source):
            assert (FOLDER / target).exists()

    sizes, expected = NOTEBOOKS[path.stem]
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source = sizes
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    NotebookClient(notebook).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data") or {"text/plain": output.get("text", "")} for output in outputs]
    text = "\n".join(each.get("text/plain", "") for each in shown)
    assert re.search(expected, text, re.S), text
    assert not re.search(r"\bnan\b", text)
    assert any("image/png" in each for each in shown)
