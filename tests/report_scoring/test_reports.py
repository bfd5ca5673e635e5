"""`reports`. All text here is model-written and model-labelled, but for Open-i's."""

import csv
import shutil
import subprocess
import sys
from itertools import combinations
from random import Random

import numpy as np
import pytest
import reports as benchmark
from hypothesis import given, strategies

import diffoseg
from diffoseg.report_scoring.errors import CLINICAL
from diffoseg.report_scoring.scoring import rouge_l
from diffoseg.report_scoring.statistics import tau
from tests.report_scoring.builders import report, write_table

REFERENCE = (
    "The endotracheal tube ends 4 cm above the carina. Moderate cardiomegaly is unchanged. "
    "There is a small left pleural effusion. No pneumothorax."
)
REWORDED = """**Clinical history:** Pneumonia, on a ventilator.
**Findings:**
1. **Lines and tubes:**
   - ET tube 4.2 cm above the carina.
2. **Heart:** Stable, moderately enlarged.
3. **Pleura:** Trace effusion on the left; there is no evidence of pneumothorax.
4. **Bones:** No fracture. The lungs are otherwise clear.

**Recommendations:** CT if a mass is suspected."""


def scored(reference, candidate, **options):
    return diffoseg.reports([(reference, candidate)], **options)["scores"][0]


def test_other_words_and_headings_for_the_same_findings_are_no_error():
    row = scored(REFERENCE, REWORDED)
    assert [row[key] for key in ("score", "errors", "s_score", "reasons")] == [100, 0, 1, ""]
    assert row["rouge_l"] < 0.5


@pytest.mark.parametrize(
    ("old", "new", "kind", "amount"),
    [
        ("No pneumothorax", "Pneumothorax", "false_finding", 1),
        ("No pneumothorax", "Possible pneumothorax", "false_finding", 0.5),
        ("There is a small left", "There is no", "omitted_finding", 1),
        ("left", "right", "wrong_location", 1),
        ("4 cm above the carina", "in the right main bronchus", "wrong_location", 1),
        ("4 cm", "1 cm", "wrong_location", 1),
        ("small", "large", "wrong_severity", 1),
        ("Moderate", "Mild", "wrong_severity", 0.5),
        ("a small", "a new small", "spurious_comparison", 1),
        ("is unchanged", "has improved", "spurious_comparison", 1),
        (" is unchanged", "", "omitted_comparison", 0.5),
    ],
)
def test_each_error_is_counted_once_and_quoted(old, new, kind, amount):
    row = scored(REFERENCE, candidate := REFERENCE.replace(old, new))
    assert {name: row[name] for name in CLINICAL} == dict.fromkeys(CLINICAL, 0) | {kind: amount}
    assert (row["errors"], row["score"] < 100) == (amount, True)
    assert row["reasons"].lower().startswith(kind.replace("_", " "))
    (changed,) = set(candidate.split(". ")) - set(REFERENCE.split(". "))
    assert changed in row["reasons"]


@pytest.mark.parametrize(
    ("reference", "candidate", "kind"),
    [
        (
            "Large right and small left effusions.",
            "Small right, large left effusion.",
            "wrong_severity",
        ),
        ("RUL and LLL opacities.", "Left upper and right lower opacities.", "wrong_location"),
        ("Right lower lobe consolidation.", "Left upper lobe pneumonia.", "wrong_location"),
        ("Increased edema.", "Decreased edema.", "spurious_comparison"),
    ],
)
def test_details_count_by_side_and_within_a_family(reference, candidate, kind):
    assert scored(reference, candidate)[kind] == 1


def test_the_score_and_the_s_score_of_a_worked_pair():
    row = scored("Small left effusion. Right nodule.", "Small right effusion. Pneumothorax.")
    # One finding is shared. The errors weigh 1 for the side, 1 for the nodule, and 1.5.
    assert row["score"] == pytest.approx(100 * 1.5 / (1.5 + 3.5 / 2), abs=1e-3)
    assert row["s_score"] == pytest.approx((2 / 4 + 2 / 3) / 2, abs=1e-3)


def test_a_side_or_a_denial_counts_in_words_that_the_vocabulary_lacks():
    reference = "Clear lungs. A left cervical rib. No azygos fissure."
    row = scored(reference, "Clear lungs. A right cervical rib. Azygos fissure.")
    assert (row["wrong_location"], row["false_finding"]) == (1, 1)


@pytest.mark.parametrize("candidate", ["", "  ", "Kein Pneumothorax.", "As an AI, I cannot help."])
@pytest.mark.parametrize(("reference", "count"), [(REFERENCE, 3), ("The lungs are clear.", 1)])
def test_a_candidate_that_says_nothing_omits_everything(reference, count, candidate):
    row = scored(reference, candidate)
    assert (row["score"], row["s_score"], row["omitted_finding"]) == (0, 0, count)
    assert scored(reference, candidate, criteria="mrscore")["score"] == 0


def test_a_reference_that_cannot_be_read_is_not_scored():
    summary = diffoseg.reports([("Kein Pneumothorax.",) * 2, (REFERENCE, "Left effusion.")])
    foreign, other = summary["scores"]
    assert (foreign["score"], foreign["reasons"][:10]) == (None, "Not scored")
    assert summary["systems"][""]["metrics"]["score"]["mean"] == other["score"]


@given(strategies.randoms(use_true_random=False))
def test_the_order_of_sentences_changes_nothing(random):
    texts = [report(random) for _ in range(2)]
    parts = [text.replace(". ", ".|").split("|") for text in texts]
    one, other = diffoseg.reports([texts, [" ".join(random.sample(p, len(p))) for p in parts]])[
        "scores"
    ]
    assert one | dict.fromkeys(["id", "bleu", "rouge_l"]) == other | dict.fromkeys(
        ["id", "bleu", "rouge_l"]
    )


def test_the_end_of_a_long_report_counts():
    assert scored("No effusion.", "The heart is normal. " * 900 + "Effusion.")["false_finding"] == 1


def test_mrscore_takes_each_failed_check_from_100():
    reference = "History: cough.\nFindings: Small left effusion.\nImpression: Left effusion."
    changes = {
        ("cough", "trauma"): 90,
        ("Small", "Large"): 80,
        ("Impression: Left effusion", "Impression: Clear lungs"): 50,
        ("Small left effusion", "Small left water on the lung"): 95,
        ("Small left", "Small left left"): 95,
    }
    pairs = [(reference, reference.replace(*change)) for change in changes]
    rows = diffoseg.reports(pairs, criteria="mrscore")["scores"]
    assert [row["score"] for row in rows] == list(changes.values())
    headed = "Findings: Effusion. Chest tube.\nImpression: Effusion."
    assert scored("Effusion. Chest tube.", headed, criteria="mrscore")["score"] == 100


def test_a_users_criteria_and_vocabulary(tmp_path):
    (words := tmp_path / "words.yaml").write_text(
        "findings:\n  azygos lobe: {words: [azygos (accessory) lobe*], organ: variants}\n"
        "  pneumothorax: {words: [air leak]}"
    )
    (criteria := tmp_path / "mine.yaml").write_text(
        "variants: {errors: [omitted_finding], findings: [variants], weight: 3}\n"
        "invented: {errors: [false_finding]}"
    )
    row = scored("Azygos lobe. Left effusion.", "Air leak.", criteria=criteria, vocabulary=words)
    assert (row["variants"], row["invented"]) == (1, 1)
    assert row["score"] == pytest.approx(100 * 0.5 / (0.5 + (3 + 1.5) / 2), abs=1e-3)


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("criteria", "a: {errors: [typo]}", "a.errors.0"),
        ("criteria", "a: {errors: [grammar], findings: [lung]}", "Did you mean 'lungs'"),
        ("criteria", "Score: {errors: [grammar]}", "has a column Score"),
        ("criteria", "a: {errors: [grammar], weight: -1}", "a.weight"),
        ("vocabulary", "findings: {x: {words: ['(a+)+$']}}", "cannot be read"),
        ("vocabulary", "findings: {x: {organ: heart}}", "needs words"),
        ("vocabulary", "finding: {}", "extra inputs"),
    ],
)
def test_a_bad_file_is_named(tmp_path, option, text, words):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(diffoseg.DiffosegError, match=f"(?s)bad.yaml: .*{words}"):
        scored(REFERENCE, REFERENCE, **{option: path})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("reference,report\nClear.,Clear.", "no column named candidate"),
        ("reference,candidate\n,Clear.", "line 2 has an empty reference"),
        ("reference,candidate\nClear.," + "No. " * 6000, "of at most 20,000"),
        ("reference,candidate\nClear.," + "effusion " * 500, "the limit is 400"),
        ("reference,candidate,rating_a\nClear.,Clear.,good", "'good' as its rating_a"),
        ("id,system,reference,candidate\n1,a,Clear.,x\n1,a,Clear.,y", "a has the id 1 twice"),
        ("id,system,reference,candidate\n1,a,Clear.,x\n1,b,Edema.,y", "differ in the reference"),
    ],
    ids=range(7),
)
def test_a_bad_table_is_refused_and_nothing_is_written(run, tmp_path, text, words):
    (tmp_path / "pairs.csv").write_text(text)
    result = run("reports", tmp_path / "pairs.csv", "--out", tmp_path / "out")
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert "pairs.csv" in result.output
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def study():
    """The second system swaps the sides of every other report. The ratings are synthetic."""
    random, rows = Random(0), []
    for number in range(12):
        text = report(random) + " <script>50% & $x_1$</script> né"
        swapped = text.replace("left", "@").replace("right", "left").replace("@", "right")
        for system, candidate in {"=a_1": text, "<b>#2": swapped if number % 2 else text}.items():
            rating = (candidate == text) * 2 + number % 2 / 2
            rows.append(
                {
                    "ID": f"-{number}",
                    "System": system,
                    "Reference": text,
                    "Candidate": candidate.replace(". ", ".\n"),
                }
                | {"rating_x": rating, "rating y": rating + number % 3}
            )
    return rows


def test_systems_are_compared_in_pairs_and_text_stays_text(study, run, tmp_path):
    assert run("reports", write_table(tmp_path / "p.csv", study), "--out", tmp_path).exit_code == 0
    with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    summary = diffoseg.reports(study)
    difference = summary["systems"]["<b>#2"]["differences"]["errors"]
    assert (difference["mean"], difference["detectable"]) == (1, True)
    assert [float(row["errors"]) for row in rows] == [0, 0, 0, 2] * 6
    assert (rows[0]["id"], rows[0]["system"]) == ("'-0", "'=a_1")
    assert summary["agreement"]["rating"]["measures"]["errors"]["low"] > 0.3
    assert list(summary["agreement"]["rating"]["radiologists"]) == ["x", "y"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ("<script>" in page, "<b>" in page, "&lt;script&gt;" in page) == (False, False, True)
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    source = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    subprocess.run(
        ["pdflatex", "-halt-on-error", source], cwd=tmp_path, check=True, capture_output=True
    )


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8-sig", ";"), ("utf-16", "\t"), ("cp1252", ",")]
)
def test_a_table_as_spreadsheets_save_it_gives_the_same_scores(study, tmp_path, encoding, mark):
    rows = [{k: v for k, v in row.items() if "rating" not in k} for row in study]
    saved = [row | {"Candidate": row["Candidate"].replace("\n", "\r\n")} for row in rows]
    path = write_table(tmp_path / "pairs.csv", saved, encoding, delimiter=mark)
    assert diffoseg.reports(path)["scores"] == diffoseg.reports(rows)["scores"]


def test_kendalls_tau_against_brute_force():
    one, other = np.random.default_rng(0).integers(4, size=(2, 14)).astype(float)
    signs = np.sign([(one[i] - one[j], other[i] - other[j]) for i, j in combinations(range(14), 2)])
    wanted = signs.prod(1).sum() / np.sqrt(np.abs(signs).sum(0).prod())
    found = tau(one, other, np.arange(14))
    assert (found["mean"], found["low"] < wanted < found["high"]) == (pytest.approx(wanted), True)


def test_rouge_l_of_a_worked_pair():
    # The longest common subsequence is "the heart normal".
    assert rouge_l("The heart is normal.", "the big heart looks quite Normal") == 2 * 3 / (4 + 6)


def test_the_default_imports_no_network_library():
    code = (
        "import sys, diffoseg; diffoseg.reports([('No effusion.', 'Effusion.')]);"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_reader_finds_what_open_i_coded(real_data):
    reports = benchmark.coded_reports(real_data, tuning=True)[:500]
    pairs = [(benchmark.read(text), codes) for text, codes in reports]
    assert 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs) > 0.9
