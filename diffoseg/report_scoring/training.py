"""`diffoseg scorer`: train a learned scorer on a site's reports, and fit it to any ratings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from random import Random
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.nn import functional

from diffoseg.evaluation.statistics import few_patients
from diffoseg.margins import margin_loss
from diffoseg.outputs import Output, ResultKind
from diffoseg.report_scoring.criteria import Criteria, criteria_named
from diffoseg.report_scoring.errors import CLINICAL, KINDS
from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.learnt import (
    ENCODER,
    FORMAT,
    HEAD,
    RECORD,
    Encoder,
    Head,
    LearntScorer,
    ScorerRecord,
    aligned,
    mixed,
    rated_key,
    texts_of,
)
from diffoseg.report_scoring.pairs import ERRORS, RATING, Pair, Source, read_pairs
from diffoseg.report_scoring.scoring import Compared, Scorer
from diffoseg.report_scoring.spoiling import Spoiler
from diffoseg.report_scoring.statistics import agreement, judged, mean_of
from diffoseg.report_scoring.vocabulary import additions_in, vocabulary_with
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CRITERIA, SEED, TEXT_ENCODER
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, write_json
from diffoseg.utils.rng import global_seed

Loss = Callable[[Tensor, Tensor], Tensor]

# How many errors each copy of a report gets.
_COPIES = (0, 1, 1, 2, 3)
_FEWEST, _MOST_REPORTS, _HELD_OUT = 20, 2000, 0.25
_STEPS, _BATCH, _RATE, _DECAY = 800, 24, 3e-3, 0.1
# Without ratings. Ratings move it, against a prior that weighs as much as so many pairs.
_HEAD_SHARE, _PRIOR_PAIRS = 0.25, 5
# Or an error that the rated pairs happen to lack would count for nothing.
_LEAST_OF_FINDINGS = 0.25
_MARGINS = 0.1
_KIND = ResultKind("report scorer", lambda _: ())


def scorer(
    reports: Source,
    out: StrPath,
    *,
    criteria: StrPath = CRITERIA[0],
    vocabulary: StrPath | None = None,
    encoder: str = TEXT_ENCODER,
    seed: int = SEED,
    force: bool = False,
) -> dict[str, Any]:
    """Train a scorer for `reports(model=out)`. It downloads the encoder, and sends no text.

    Args:
        reports: A table with a column `reference`. Rows that also have a `candidate`, and
            `rating_NAME` or `errors_NAME`, fit the scorer to those radiologists.
        encoder: A text encoder's name on the Hugging Face Hub, or its folder.

    Returns:
        How it and the findings alone agree on a held-out quarter of the patients: with the counted
        errors of `spoilt` copies, and with the radiologists on the `rated` pairs.

    Example:
        >>> rows = [{"reference": f"A {n} mm left nodule. No effusion."} for n in range(1, 31)]
        >>> sorted(diffoseg.scorer(rows, "scorer")["spoilt"]["errors"]["measures"])
        ['Findings alone', 'Learned scorer']
    """
    random, additions = Random(whole_number("seed", seed, least=0)), additions_in(vocabulary)
    reader = Reader(vocabulary_with(additions, vocabulary))
    plain = Scorer(reader, criteria_named(criteria, reader.vocabulary))
    with Output(out, _KIND, force=force) as output:
        given = [
            path for path in (reports, criteria, vocabulary) if isinstance(path, str | PathLike)
        ]
        output.replace([RECORD, HEAD, ENCODER], inputs=given)
        training, held_out = _split(read_pairs(reports, ["reference"]), plain, random)
        texts = Encoder(encoder)
        head = fitted_head(examples_of(training, plain, random), texts, anchored_loss, seed)
        shares = np.array([[_HEAD_SHARE], [1 - _HEAD_SHARE]])
        mix = np.tile(shares, (2, 1, len(names := plain.criteria.names)))
        learnt = LearntScorer(texts, head, names, mix)
        if rated := [pair for pair in training if pair.judgements]:
            learnt = replace(learnt, mix=_fitted_mix(rated, plain, learnt))
        scorers = {"Learned scorer": replace(plain, learnt=learnt), "Findings alone": plain}
        spoilt = [copy.pair for own in examples_of(held_out, plain, random) for copy in own]
        validation = {
            "spoilt": _agreement(spoilt, scorers),
            "rated": _agreement([pair for pair in held_out if pair.judgements], scorers),
        }
        for warning in few_patients(
            len({p.patient for p in held_out if p.judgements or not rated})
        ):
            log.warning(f"Held out: {warning}")
        record = ScorerRecord(
            format=FORMAT,
            criteria=plain.criteria,
            vocabulary=additions,
            mix=learnt.mix.tolist(),
            rated=sorted(set(map(rated_key, rated))),
            validation=validation,
        )
        with output.writing() as folder:
            texts.save(folder / ENCODER)
            torch.save(head.state_dict(), folder / HEAD)
            write_json(folder / RECORD, record.model_dump(mode="json"))
    return validation


def _split(pairs: list[Pair], plain: Scorer, random: Random) -> tuple[list[Pair], list[Pair]]:
    """By patient. Rows with the same reference stay together too, unless patients are named."""
    if any(pair.judgements for pair in pairs) and plain.criteria.are_checks:
        raise DiffosegError(
            "ratings cannot be fitted to checks.", "Use criteria that count errors."
        )
    kept = [pair for pair in pairs if not plain.reader(pair.reference).unread]
    if len(kept) < len(pairs):
        log.warning(f"Left out: {counted(len(pairs) - len(kept), 'row')} that could not be read.")
    firsts: dict[str, str] = {}
    kept = [
        replace(p, patient=firsts.setdefault(p.reference, p.id)) if p.patient == p.id else p
        for p in kept
    ]
    patients = list(dict.fromkeys(pair.patient for pair in kept))
    if len(patients) < _FEWEST:
        cause = f"there are {counted(len(patients), 'different report')} to learn from."
        raise DiffosegError(cause, f"Give at least {_FEWEST}, of different patients.")
    held_out = set(random.sample(patients, round(_HELD_OUT * len(patients))))
    return [p for p in kept if p.patient not in held_out], [
        p for p in kept if p.patient in held_out
    ]


@dataclass(frozen=True)
class Copy:
    """A spoilt report, with its true count for each criterion."""

    pair: Pair
    compared: Compared
    counts: np.ndarray


def examples_of(pairs: Sequence[Pair], plain: Scorer, random: Random) -> list[list[Copy]]:
    reader, criteria, examples = plain.reader, plain.criteria, []
    distinct = list({pair.reference: pair for pair in pairs}.values())
    wanted = {kind for each in criteria.root.values() for kind in each.errors}
    kinds = [kind for kind in KINDS if kind in wanted or kind in CLINICAL]
    for pair in progress(random.sample(distinct, min(len(distinct), _MOST_REPORTS)), "Spoiling"):
        copies, reference = [], reader(pair.reference)
        for count in _COPIES:
            spoiler = Spoiler(pair.reference, reader, random)
            spoiler.reword()
            for _ in range(count):
                any(map(spoiler.spoil, random.sample(kinds, len(kinds))))
            compared = plain.compared(reference, reader(str(spoiler)))
            # These two follow from the others.
            derived = [e for e in compared.errors if e.kind in ("wrong_impression", "wrong_organ")]
            counts = criteria.tallied([*spoiler.errors, *derived], reader.vocabulary)[0]
            own = replace(pair, candidate=str(spoiler), judgements={(ERRORS, ""): counts.sum()})
            copies.append(Copy(own, compared, counts))
        examples.append(copies)
    return examples


def anchored_loss(rewards: Tensor, counts: Tensor) -> Tensor:
    """Margins only compare copies, so a regression gives the counts their zero."""
    return _MARGINS * margin_loss(rewards, counts) + functional.mse_loss(rewards, counts)


def fitted_head(examples: list[list[Copy]], encoder: Encoder, loss: Loss, seed: int) -> Head:
    readings = [(c.compared.reference, c.compared.candidate) for own in examples for c in own]
    texts = sorted({"", *(text for pair in readings for each in pair for text in texts_of(each))})
    log.info(f"Encoding {counted(len(texts), 'sentence')} of {counted(len(examples), 'report')}.")
    vectors, place = encoder(texts), {text: index for index, text in enumerate(texts)}
    rows: list[list[tuple[int, ...]]] = [[] for _ in examples]
    for number, pair in enumerate(readings):
        for own, nearest, side in zip(*aligned(*pair, encoder), strict=True):
            rows[number // len(_COPIES)].append(
                (place[own], place[nearest], side, number % len(_COPIES))
            )
    tables = [torch.tensor(each, dtype=torch.long).view(-1, 4) for each in rows]
    counts = torch.tensor(np.array([[copy.counts for copy in own] for own in examples])).float()

    def rewards(chosen: list[int]) -> Tensor:
        own, nearest, side, copy = torch.cat([tables[index] for index in chosen]).T
        report = torch.repeat_interleave(torch.tensor([len(tables[index]) for index in chosen]))
        each = head(vectors[own], vectors[nearest], side.bool())
        total = each.new_zeros(len(chosen) * len(_COPIES), each.shape[1])
        return total.index_add(0, report * len(_COPIES) + copy, each).unflatten(
            0, (len(chosen), -1)
        )

    with global_seed(seed, "report scorer", device=torch.device("cpu")), torch.enable_grad():
        head, steps = Head(encoder.width, counts.shape[2]), min(_STEPS, 4 * len(examples))
        optimiser = torch.optim.AdamW(head.layers.parameters(), weight_decay=_DECAY)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=steps)
        for chosen in progress(torch.randint(len(examples), (steps, _BATCH)).tolist(), "Training"):
            optimiser.zero_grad()
            loss(rewards(chosen), counts[chosen]).backward()
            optimiser.step()
            rates.step()
    with torch.no_grad():
        found = torch.cat(
            [rewards(each.tolist()) for each in torch.arange(len(examples)).split(_BATCH)]
        )
        head.gain.copy_((found * counts).sum((0, 1)) / (found**2).sum((0, 1)).clamp_min(1e-12))
    return head


def _fitted_mix(pairs: Sequence[Pair], plain: Scorer, learnt: LearntScorer) -> np.ndarray:
    """The counts' shares follow the radiologists' counts, and the costs' their ratings."""
    compared = [plain.compared(plain.reader(p.reference), plain.reader(p.candidate)) for p in pairs]
    heads = np.array([learnt.by_sentence(each)[1].sum(0) for each in compared])
    tallies, credits = np.array([e.tally for e in compared]), np.array([e.credit for e in compared])
    is_read, mix = np.array([not each.is_void for each in compared]), learnt.mix.copy()
    for row, kind in enumerate((ERRORS, RATING)):
        wanted = mean_of(judged(pairs, kind)[1])
        if (known := is_read & ~np.isnan(wanted)).any() and np.ptp(wanted[known]):
            given = (heads[known], tallies[known], credits[known], wanted[known])
            start, least = (
                learnt.mix[row].ravel(),
                np.repeat([0, _LEAST_OF_FINDINGS], heads.shape[1]),
            )
            found = optimize.least_squares(
                _misfit, start, bounds=(least, np.inf), args=(start, row, plain.criteria, *given)
            )
            mix[row] = found.x.reshape(2, -1)
    return mix


def _misfit(
    shares: np.ndarray,
    start: np.ndarray,
    row: int,
    criteria: Criteria,
    heads: np.ndarray,
    tallies: np.ndarray,
    credits: np.ndarray,
    wanted: np.ndarray,
) -> np.ndarray:
    tally = mixed(np.stack([shares.reshape(2, -1)] * 2), heads, tallies)[:, row]
    found = tally.sum(1)
    if row:  # Ratings have a scale of their own.
        scores = criteria.score(tally, credits)
        found = wanted.mean() + (scores - scores.mean()) / (scores.std() + 1e-9) * wanted.std()
    return np.append((found - wanted) / wanted.std(), _PRIOR_PAIRS**0.5 * (shares - start) / 2)


def _agreement(pairs: Sequence[Pair], scorers: dict[str, Scorer]) -> dict[str, Any]:
    """Counts are set against counts, and scores against ratings."""
    rows = {name: [own.row(pair) for pair in pairs] for name, own in scorers.items()}
    found: dict[str, Any] = {}
    for kind, column, sign in ((RATING, "score", 1), (ERRORS, "errors", -1)):
        own = [
            replace(p, judgements={k: v for k, v in p.judgements.items() if k[0] == kind})
            for p in pairs
        ]
        found |= agreement(
            own, {name: [sign * row[column] for row in each] for name, each in rows.items()}
        )
    return found
