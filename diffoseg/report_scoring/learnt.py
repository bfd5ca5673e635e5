"""The learned scorer: a frozen text encoder, and a head that gives each criterion's count.

Each sentence is set beside the most similar one of the other report, and the counts of all are
added. So their order does not matter, and no report is too long.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.data.digests import digest_of
from diffoseg.outputs import finish_commit
from diffoseg.report_scoring.criteria import Criteria
from diffoseg.report_scoring.findings import Reader, Reading
from diffoseg.report_scoring.pairs import Pair
from diffoseg.report_scoring.scoring import Compared, Scorer
from diffoseg.report_scoring.sentences import BODY
from diffoseg.report_scoring.vocabulary import Strict, validated, vocabulary_with
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json
from diffoseg.utils.names import tidied
from diffoseg.utils.tensors import load_tensors

RECORD, HEAD, ENCODER = "scorer.json", "head.pt", "encoder"
FORMAT = 1
_HIDDEN, _AT_ONCE, _TOKENS, _REMEMBERED = 128, 32, 128, 50_000
_WORTH_QUOTING = 0.5
_RESTORE = "Give the folder that `diffoseg scorer` wrote, or train it again."


class ScorerRecord(Strict):
    """Attributes:
    vocabulary: The user's additions.
    mix: (2, 2, criteria). For the counts and then the costs: the head's share, and the findings'.
    rated: The `rated_key` of each pair whose judgements the mix was fitted to.
    """

    format: int
    criteria: Criteria
    vocabulary: dict[str, Any]
    mix: list[list[list[float]]]
    rated: list[str]
    validation: dict[str, Any]


def rated_key(pair: Pair) -> str:
    return digest_of(tidied(pair.reference), tidied(pair.candidate))[:16]


class Encoder:
    """Sentences as unit vectors, by a model from the Hub or a folder, of which no code runs."""

    def __init__(self, source: str) -> None:
        try:
            import transformers
        except ImportError:
            fix = 'Run pip install "diffoseg[reports]".'
            raise DiffosegError("a learned scorer needs transformers.", fix) from None
        transformers.logging.disable_progress_bar()
        safely: dict[str, Any] = {
            "trust_remote_code": False,
            "local_files_only": Path(source).is_dir(),
        }
        try:
            self.tokeniser = transformers.AutoTokenizer.from_pretrained(source, **safely)
            self.model = transformers.AutoModel.from_pretrained(
                source, use_safetensors=True, dtype=torch.float32, **safely
            )
        except Exception as error:  # These libraries' errors share no other base.
            reason = str(error).partition("\n")[0]
            fix = "Name a text encoder with safetensors weights. With no network, give its folder."
            raise DiffosegError(f"cannot be loaded ({reason}).", fix, source) from None
        self.width: int = self.model.config.hidden_size
        self._known: dict[str, Tensor] = {}

    def save(self, folder: Path) -> None:
        self.tokeniser.save_pretrained(folder)
        self.model.save_pretrained(folder)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        new = sorted(set(texts) - self._known.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(new), _AT_ONCE):
            some = new[start : start + _AT_ONCE]
            self._known.update(zip(some, self._encoded(some), strict=True))
        return torch.stack([self._known[text] for text in texts])

    @torch.no_grad()
    def _encoded(self, texts: list[str]) -> Tensor:
        """The mean over all tokens. A long sentence goes through in pieces."""
        pieces = {"truncation": True, "max_length": _TOKENS, "return_overflowing_tokens": True}
        batch = self.tokeniser(texts, padding=True, return_tensors="pt", **pieces)
        owners = batch.pop("overflow_to_sample_mapping")
        sums = (self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return functional.normalize(
            sums.new_zeros(len(texts), self.width).index_add(0, owners, sums)
        )


class Aligned(NamedTuple):
    """The sentences that only one report has, each with the nearest of the other report."""

    own: list[str]
    nearest: list[str]
    in_candidate: list[bool]


def texts_of(reading: Reading) -> list[str]:
    return sorted(
        {each.labelled for each in reading.sentences if each.section in (*BODY, "history")}
    )


def aligned(reference: Reading, candidate: Reading, encoder: Encoder) -> Aligned:
    texts, found = [texts_of(each) or [""] for each in (reference, candidate)], Aligned([], [], [])
    vectors = encoder([*chain(*texts)]).split([*map(len, texts)])
    for side in (0, 1):
        nearest = (vectors[side] @ vectors[1 - side].T).argmax(1).tolist()
        for text, index in zip(texts[side], nearest, strict=True):
            if text not in texts[1 - side]:
                found.own.append(text)
                found.nearest.append(texts[1 - side][index])
                found.in_candidate.append(bool(side))
    return found


class Head(nn.Module):
    """`gain` turns summed rewards into counts, since margins fix no scale."""

    def __init__(self, width: int, criteria: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3 * width + 2, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 2 * criteria)
        )
        self.gain = nn.Parameter(torch.ones(criteria), requires_grad=False)

    def forward(self, own: Tensor, nearest: Tensor, in_candidate: Tensor) -> Tensor:
        """(sentences, criteria)."""
        scale, side = own.shape[1] ** 0.5, in_candidate[:, None]
        apart = 4 * (1 - (own * nearest).sum(1, keepdim=True))
        features = [
            scale * own,
            scale * (own - nearest),
            scale * (own - nearest).abs(),
            apart,
            side,
        ]
        of_reference, of_candidate = self.layers(torch.cat(features, 1)).chunk(2, 1)
        return self.gain * functional.softplus(torch.where(side, of_candidate, of_reference) - 3)


def mixed(mix: np.ndarray, learnt: np.ndarray, tally: np.ndarray) -> np.ndarray:
    """(..., criteria) counts of the head, and a (..., 2, criteria) tally of findings -> a tally."""
    return mix[:, 0] * learnt[..., None, :] + mix[:, 1] * tally


@dataclass(frozen=True)
class LearntScorer:
    encoder: Encoder
    head: Head
    names: Sequence[str]
    mix: np.ndarray

    @torch.no_grad()
    def by_sentence(self, compared: Compared) -> tuple[Aligned, np.ndarray]:
        rows = aligned(compared.reference, compared.candidate, self.encoder)
        if not rows.own:
            return rows, np.zeros((0, len(self.names)))
        vectors = (self.encoder(each) for each in rows[:2])
        return rows, self.head(*vectors, torch.tensor(rows.in_candidate)).double().numpy()

    def revised(self, compared: Compared) -> tuple[np.ndarray, list[str]]:
        rows, counts = self.by_sentence(compared)
        quoted = {text for error in compared.errors for text in (error.reference, error.candidate)}
        reasons = [
            f"{self.names[own.argmax()]}, by the learned scorer: "
            f"the {'candidate' if side else 'reference'} says “{text}”"
            for text, side, own in zip(rows.own, rows.in_candidate, counts, strict=True)
            if own.max() >= _WORTH_QUOTING and text not in quoted
        ]
        return mixed(self.mix, counts.sum(0), compared.tally), reasons


def load_scorer(folder: Path) -> tuple[Scorer, set[str]]:
    """With the keys of the rated pairs that it was fitted to."""
    finish_commit(folder)
    if not (folder / RECORD).is_file() or not (folder / ENCODER).is_dir():
        raise DiffosegError("is not a trained scorer.", _RESTORE, folder)
    content = read_versioned_json(folder / RECORD, newest=FORMAT)
    record = validated(ScorerRecord, content, folder / RECORD, _RESTORE)
    encoder, names = Encoder(str(folder / ENCODER)), record.criteria.names
    head = Head(encoder.width, len(names))
    try:
        head.load_state_dict(load_tensors(folder / HEAD, _RESTORE))
        mix = np.reshape(record.mix, (2, 2, len(names)))
    except DiffosegError:
        raise
    except (RuntimeError, ValueError):
        raise DiffosegError(f"does not fit {RECORD}.", _RESTORE, folder / HEAD) from None
    reader = Reader(vocabulary_with(record.vocabulary, folder / RECORD))
    return Scorer(reader, record.criteria, LearntScorer(encoder, head, names, mix)), set(
        record.rated
    )
