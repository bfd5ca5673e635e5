"""Reading reports into findings. All text here is model-written and model-labelled."""

from pathlib import Path

import pytest

from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.mentions import DETAILS
from diffoseg.report_scoring.vocabulary import vocabulary_with

READER = Reader(vocabulary_with({}))
MARKS = {1: "", 0.8: "~", 0.5: "?"}

# Each line is a report, and after => what is present in it. A \\ stands for a line break.
CASES = Path(__file__).with_name("readings.txt").read_text("utf-8")


def described(report):
    return "; ".join(
        " ".join(
            [name + MARKS[own.certainty], *(v for k in DETAILS for v in sorted(own.values(k)))]
        )
        for name, own in READER(report).present.items()
    )


@pytest.mark.parametrize("line", CASES.strip().splitlines())
def test_what_is_present(line):
    report, _, wanted = line.partition(" =>")
    report = report.replace(r"\\", "\n")
    assert (described(report), READER(report).unread) == (wanted.strip(), "")


@pytest.mark.parametrize(
    ("report", "why"),
    [
        ("Kein Pneumothorax. Infiltrat rechts.", "not in English"),
        ("Pas de pneumothorax. Opacité du lobe inférieur.", "not in English"),
        ("両肺野に異常なし。", "no finding"),
        ("No fracture of the knee. Small joint effusion.", "not about the chest"),
        ("No intracranial hemorrhage or mass. No edema.", "not about the chest"),
        (
            "Normal liver. A 2 cm renal mass. The lung bases are clear. No air in the abdomen.",
            "not about the chest",
        ),
        ("The weather is fine.", "no finding"),
    ],
)
def test_what_is_no_english_chest_report_is_not_read(report, why):
    assert why in READER(report).unread
