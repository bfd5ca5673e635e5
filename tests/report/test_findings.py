"""The report's sentences, on bars of known length: Dice is 2 min(a, b) / (a + b)."""

import numpy as np
import pytest
from PIL import Image

import diffoseg
from diffoseg.report.findings import findings, verdict


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Takes a (model, rater, ...) tuple of lengths for each patient, and gives the scores."""
    monkeypatch.setattr("diffoseg.scoring.results.scores_page", lambda *_: "")

    def save(name, length, number, second=0):
        pixels = np.zeros((16, 32), np.uint8)
        pixels[number, :length], pixels[15, :second] = 1, 2
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)

    def score(cases, sites=None, second=(0, 0)):
        lines = ["case,image,rater,mask,site"]
        for number, (model, *raters) in enumerate(cases):
            save(f"masks/c{number}.png", model, number, second[0])
            save(f"files/{number}.png", 30, number)
            for rater, length in zip("ab", raters, strict=False):
                save(mask := f"files/{number}{rater}.png", length, number, second[1])
                site = sites[number] if sites else "one"
                lines.append(f"c{number},files/{number}.png,{rater},{mask},{site}")
        (tmp_path / "table.csv").write_text("\n".join(lines))
        return diffoseg.score(tmp_path / "masks", tmp_path / "table.csv", out=tmp_path / "out")

    return score


def said(scores):
    return " ".join(sentence for part in findings(scores).values() for sentence in part)


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        ([(15, 10, 20)] * 6, "agrees with the raters at least as well"),
        ([(5, 10, 20)] * 6, "agrees with the raters less well"),
        ([(15, 10, 20), (5, 10, 20)] * 3, "not detectably different from their own"),
        ([(10, 10, 10)] * 6, "not detectably different from their own"),
        ([(15, 10, 20)] * 5, "5 patients cannot tell"),
        ([(15, 10, 20)], "1 patient cannot tell"),
        ([(15, 10, 20)] * 2 + [(15, 10)] * 6, "not detectably different from their own"),
        ([(15, 10)] * 6, "No case has two raters"),
        ([(0, 10, 20)] * 6, "not detectably better than predicting nothing"),
        # It equals the raters in Dice, but only because most masks are empty.
        ([(0, 0, 0)] * 5 + [(0, 0, 9)], "not detectably better than predicting nothing"),
    ],
)
def test_the_verdict_claims_only_what_the_interval_supports(scored, cases, expected):
    scores = scored(cases)
    assert expected in verdict(scores)
    assert ("another. The model's is higher" in said(scores)) == ("at least as" in expected)
    is_worse = "less well" in expected or cases[0] == (0, 10, 20)
    assert ("another. The model's is lower" in said(scores)) == is_worse
    if "cannot tell" in expected:
        assert said(scores).count("too few patients to judge") == 3
    assert "do not show how good" in verdict(scores | {"leakage": "possible"})


def test_the_sentences_hold_the_known_figures(scored):
    text = said(scored([(15, 10, 20)] * 6))
    model, raters = (20 / 25 + 30 / 35) / 2, 20 / 30
    ged = (1 - 10 / 15) + (1 - 15 / 20) - (1 - 10 / 20) / 2
    assert f"Its mask has a Dice of {model:.3f} ({model:.3f}, {model:.3f})" in text
    assert f"One rater has a Dice of {raters:.3f}" in text
    assert f"The model's is higher by {model - raters:.3f}" in text
    assert f"the raters', is {ged:.3f}" in text
    assert f"GED of 1.750 (1.750, 1.750). The model's is better by {1.75 - ged:.3f} (1.4" in text
    assert "is empty" not in text and "is worse where" not in text


def test_a_difference_from_the_raters_is_stated_on_the_cases_that_it_is_of(scored):
    text = said(scored([(5, 10, 10)] * 6 + [(10, 10)] * 6))
    assert "Its mask has a Dice of 0.778" in text
    assert "several raters read, the model has 0.667. The model's is lower by 0.333" in text


def test_a_tool_that_marks_what_nobody_did_is_worse_than_nothing(scored):
    scores = scored([(9, 0, 0)] * 6 + [(9, 0, 1)])
    assert verdict(scores) == "The model is worse than predicting nothing."


def test_misses_the_worse_site_and_the_worst_case_are_named(scored):
    cases = [(10, 10, 10)] * 6 + [(5, 10, 10)] * 5 + [(0, 10, 10)]
    text = said(scored(cases, sites=["north"] * 6 + ["south"] * 6))
    assert "mask is empty for 8.3%" in text and "Another rater misses 0.0%" in text
    assert "worse where site is south, at 1.167" in text
    assert "than where site is north, at 0.000" in text
    assert "The worst case is c11, with a GED of 2.000. The median is 0.500." in text


def test_a_gap_between_few_patients_is_not_reported_but_the_weakest_class_is(scored):
    cases = [(10, 10, 10)] * 5 + [(9, 10, 10)] * 5
    text = said(scored(cases, sites=["north"] * 5 + ["south"] * 5, second=(2, 8)))
    assert "site" not in text
    assert "lowest for Label 2: 0.400 (0.400, 0.400). There one rater has 1.000" in text
