"""How well reports are read and scored, on the coded reports of Open-i.

    python benchmarks/reports.py DATA OUT reader errors scorers speed [--tuning]

DATA holds chest-reports/. The reader was tuned on the reports with an even uid, which --tuning
uses. The figures are of the others.
"""

import argparse
import csv
import re
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
from processes import timed

import diffoseg
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.vocabulary import vocabulary_with

# The reader's findings, and the codes that stand for them: all of those with 20 reports or more
# that name one finding.
CODES = {
    "opacity": "Opacity|Density",
    "cardiomegaly": "Cardiomegaly|Cardiac Shadow/.*(enlarged|borderline)|Heart/.*enlarged",
    "atelectasis": "Pulmonary Atelectasis|Volume Loss",
    "granuloma": "Calcified Granuloma|Granuloma(/|$)",
    "granulomatous disease": "Granulomatous Disease",
    "degenerative change": ".*degenerative|Spondylosis|Osteophyte|Arthritis",
    "low lung volumes": ".*hypoinflation",
    "hyperinflation": ".*hyperdistention",
    "tortuous aorta": "Aorta.*tortuous",
    "aortic calcification": "Atherosclerosis|Calcinosis.*aorta",
    "scarring": "Cicatrix",
    "pleural effusion": "Pleural Effusion",
    "blunted costophrenic angle": ".*blunted",
    "elevated diaphragm": "Diaphragm.*elevated|Diaphragmatic Eventration",
    "flattened diaphragm": "Diaphragm.*flattened",
    "deformity": "Deformity",
    "airspace disease": "Airspace Disease",
    "nodule": "Nodule",
    "scoliosis": "Scoliosis",
    "kyphosis": "Kyphosis",
    "fracture": "Fractures",
    "vascular congestion": "Pulmonary Congestion",
    "emphysema": "Emphysema|Pulmonary Emphysema|Pulmonary Disease, Chronic Obs|Bullous",
    "infiltrate": "Infiltrate",
    "pleural thickening": "Thickening.*pleura",
    "hiatal hernia": "Hernia, Hiatal",
    "oedema": "Pulmonary Edema",
    "pneumonia": "Pneumonia",
    "consolidation": "Consolidation",
    "osteopenia": "Bone Diseases, Metabolic|Osteoporosis",
    "surgical clips": "Surgical Instruments|Sutures",
    "line": "Catheters",
    "pneumothorax": "Pneumothorax",  # Rarer, but it matters most.
}
READER = Reader(vocabulary_with({}))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def share(totals: list, counts: list | None = None) -> str:
    sums = np.array([totals, counts or [1] * len(totals)], float)[..., None]
    return shown(Bootstrap(list(map(str, range(len(totals)))), *sums).estimate(0))


def coded_reports(data: Path, *, tuning: bool) -> list[tuple[str, set[str]]]:
    with (data / "chest-reports/reports.csv").open(encoding="utf-8") as file:
        rows = [own for own in csv.DictReader(file) if (int(own["uid"]) % 2 == 0) == tuning]
    return [
        (
            text,
            {n for n, code in CODES.items() for c in own["MeSH"].split(";") if re.match(code, c)},
        )
        for own in rows
        if (text := f"{own['findings']}\n{own['impression']}".strip())
        if own["MeSH"] != "No Indexing"
    ]


def read(text: str) -> set[str]:
    names = set(READER(text).present)
    is_line = any(READER.vocabulary.family_of(name) == "line" for name in names)
    return (names | ({"line"} if is_line else set())) & CODES.keys()


def reader(reports: list, *_: Path) -> None:
    pairs = [(read(text), codes) for text, codes in reports]
    row("Finding", "Coded", "F1")
    for name in (None, *CODES):
        own = [[each & {name} if name else each for each in pair] for pair in pairs]
        f1 = share([2 * len(a & b) for a, b in own], [len(a) + len(b) for a, b in own])
        row(name or f"All, in {len(pairs)} reports", sum(len(b) for _, b in own), f1)


def spoilt(text: str, codes: set[str], random: Random) -> dict[str, str]:
    """By plain substitutions, which know nothing of the reader."""
    sentences, found = re.split(r"(?<=\.)\s+|\n", text), {}
    if denials := list(re.finditer(r"\b[Nn]o (?!XXXX)", text)):
        start, end = random.choice(denials).span()
        found["false_finding"] = text[:start] + text[end:]
    if len({side.lower() for side in re.findall(r"(?i)\b(left|right)\b", text)}) == 1:
        swap = {"left": "right", "right": "left"}
        found["wrong_location"] = re.sub(
            r"(?i)\b(left|right)\b", lambda m: swap[m[0].lower()], text
        )
    stems = ("atelecta", "effusion", "nodul", "granuloma", "fractur", "scar", "hernia", "scolio")
    if named := [s for s in stems if s in text.lower() and any(s in code for code in codes)]:
        stem = random.choice(named)
        found["omitted_finding"] = " ".join(s for s in sentences if stem not in s.lower())
    return found | {"reordered": " ".join(f"{s.rstrip('.')}." for s in sentences[::-1])}


def errors(reports: list, *_: Path) -> None:
    random = Random(0)
    pairs = [
        (k, text, own) for text, codes in reports for k, own in spoilt(text, codes, random).items()
    ]
    rows = diffoseg.reports([pair[1:] for pair in pairs])["scores"]
    row("Change", "Reports", "Lower and named, or for reordering unchanged", "Not scored")
    for kind in Counter(kind for kind, *_ in pairs):
        own = [each for pair, each in zip(pairs, rows, strict=True) if pair[0] == kind]
        good = [
            r["score"] == 100 if kind == "reordered" else r["score"] < 100 and r[kind] > 0
            for r in own
            if r["score"] is not None
        ]
        row(kind, len(good), share(good), len(own) - len(good))


def scorers(reports: list, data: Path, _: Path) -> None:
    """Trained on the reports for tuning. Two real reports differ by the codes that only one has."""
    from dataclasses import replace

    import torch

    from diffoseg.margins import margin_loss
    from diffoseg.report_scoring import training
    from diffoseg.report_scoring.criteria import criteria_named
    from diffoseg.report_scoring.learnt import Encoder, LearntScorer
    from diffoseg.report_scoring.pairs import read_pairs
    from diffoseg.report_scoring.scoring import Scorer
    from diffoseg.report_scoring.statistics import tau
    from diffoseg.utils.defaults import TEXT_ENCODER

    def without_margins(scores: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
        return margin_loss(scores, 1e-6 * amounts)

    def references(own: list) -> list:
        return read_pairs([(text, "") for text, _ in own if not READER(text).unread])

    plain, random = Scorer(READER, criteria_named("radcliq", READER.vocabulary)), Random(0)
    examples = training.examples_of(
        references(coded_reports(data, tuning=True))[:800], plain, random
    )
    copies = [
        copy
        for own in training.examples_of(references(reports)[:100], plain, random)
        for copy in own
    ]
    abnormal = [each for each in reports if each[1] and not READER(each[0]).unread]
    real = [(one, random.choice(reports)) for one in random.sample(abnormal, 400)]
    tests = [
        ([copy.pair for copy in copies], [copy.counts.sum() for copy in copies]),
        (read_pairs([(a[0], b[0]) for a, b in real]), [len(a[1] ^ b[1]) for a, b in real]),
    ]

    def judge(name: str, scorer: Scorer, column: str = "errors", sign: int = 1) -> None:
        found = [
            (
                np.array([sign * scorer.row(p)[column] for p in own]),
                np.array(counts, float),
                np.array([p.id for p in own]),
            )
            for own, counts in tests
        ]
        row(name, *(shown(tau(*each), 2) for each in found))

    row("Kendall's tau", "Spoilt reports", "Two real reports")
    judge("Findings alone", plain)
    encoder = Encoder(TEXT_ENCODER)
    losses = {
        "Margins and regression": training.anchored_loss,
        "Margins": margin_loss,
        "No margins": without_margins,
        "Regression": torch.nn.functional.mse_loss,
    }
    for name, loss in losses.items():
        head = training.fitted_head(examples, encoder, loss, 0)
        for note, own in [("", 1), (", mixed with the findings", 0.25)][: 1 + ("and" in name)]:
            mix = np.tile([[own], [1 - own]], (2, 1, len(plain.criteria.names)))
            judge(
                name + note,
                replace(plain, learnt=LearntScorer(encoder, head, plain.criteria.names, mix)),
            )
    judge("BLEU-4", plain, "bleu", -1)
    judge("ROUGE-L", plain, "rouge_l", -1)


def speed(reports: list, _: Path, out: Path) -> None:
    """Candidates are four reports long, and no sentence comes twice."""
    out.mkdir(parents=True, exist_ok=True)
    random = Random(0)
    row("Pairs", "Seconds", "Peak GB")
    for count in (1000, 4000):
        with (table := out / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["reference", "candidate"])
            for number in range(count):
                texts = [t.replace(". ", f" ({number}). ") for t, _ in random.sample(reports, 5)]
                writer.writerow([texts[0], "\n".join(texts[1:])])
        seconds, peak = timed(
            "-m", "diffoseg", "reports", table, "--out", out / "scores", "--force"
        )
        row(count, f"{seconds:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reader, errors, scorers, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](
            coded_reports(arguments.data, tuning=arguments.tuning), arguments.data, arguments.out
        )
