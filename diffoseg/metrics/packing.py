"""Masks as bits, so that comparing two of them is an AND and a bit count.

F is the number of foreground classes. Every measure is computed from this form, which takes an
eighth of a byte per pixel and class, and nothing where no mask marks anything.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from diffoseg.utils.boxes import Box, bounding_box, round_up
from diffoseg.utils.errors import DiffosegError, suggest

WORD = 64
# Elements in one temporary array: enough to hide Python's overhead, and small beside a volume.
BLOCK = 1 << 20
# The IoU of two empty masks under each convention.
EMPTY_IOU = {"standard": 1.0, "diffoseg": 0.0}


@dataclass(frozen=True)
class PackedMasks:
    """n masks of one case.

    Attributes:
        bits: (F, n, A) uint64. Each word says which of 64 consecutive pixels have the class.
        words: (A,) rising positions of those words in the flattened image. The rest are zero.
        shape: The spatial shape `S`.
    """

    bits: np.ndarray
    words: np.ndarray
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.bits.shape[1]

    def __getitem__(self, which: slice | Sequence[int] | np.ndarray) -> "PackedMasks":
        return replace(self, bits=self.bits[:, which])

    @property
    def pixels(self) -> int:
        return math.prod(self.shape)

    def volumes(self) -> np.ndarray:
        """(F, n) pixels of each class in each mask."""
        return np.bitwise_count(self.bits).sum(-1, dtype=np.int64)

    def word_blocks(self, cost_per_word: int) -> Iterator[slice]:
        """Slices of the word axis that keep a temporary array near BLOCK elements."""
        step = max(1, BLOCK // max(1, cost_per_word))
        return (slice(start, start + step) for start in range(0, len(self.words), step))

    def marks(self, block: slice) -> np.ndarray:
        """(F, n, 64 * words) zeros and ones for the pixels of a block of words."""
        return np.unpackbits(np.ascontiguousarray(self.bits[..., block]).view(np.uint8), axis=-1)

    def votes(self, block: slice) -> np.ndarray:
        """(F, 64 * words) masks that give each class, for the pixels of a block of words."""
        return self.marks(block).sum(1, dtype=np.min_scalar_type(len(self)))

    def region(self, foreground_class: int, index: int, rows: slice = slice(None)) -> np.ndarray:
        """Where mask `index` has the class, as booleans, on `rows` of the first spatial axis."""
        first, stop, _ = rows.indices(self.shape[0])
        row_size = self.pixels // self.shape[0]
        low, high = first * row_size // WORD, -(-stop * row_size // WORD)
        inside = slice(*np.searchsorted(self.words, (low, high)))
        dense = np.zeros(high - low, np.uint64)
        dense[self.words[inside] - low] = self.bits[foreground_class, index, inside]
        flat = np.unpackbits(dense.view(np.uint8)).view(bool)
        flat = flat[first * row_size - low * WORD :][: (stop - first) * row_size]
        return flat.reshape(stop - first, *self.shape[1:])

    def labels(self, index: int, rows: slice = slice(None)) -> np.ndarray:
        """Mask `index` as uint8 class indices, on `rows` of the first spatial axis."""
        labels = self.region(0, index, rows).view(np.uint8)
        for foreground_class in range(1, len(self.bits)):
            labels[self.region(foreground_class, index, rows)] = foreground_class + 1
        return labels

    def box(self) -> tuple[slice, ...]:
        """A box that holds all that these masks mark. It is empty if they mark nothing."""
        union = np.bitwise_or.reduce(self.bits, axis=(0, 1), keepdims=True)
        marked, row_size = self.words[union[0, 0] > 0].astype(int), self.pixels // self.shape[0]
        if not len(marked):
            return (slice(0, 0),) * len(self.shape)
        rows = slice(marked[0] * WORD // row_size, (marked[-1] + 1) * WORD // row_size + 1)
        first, *rest = bounding_box(replace(self, bits=union).region(0, 0, rows))
        return (slice(int(first.start + rows.start), int(first.stop + rows.start)), *rest)


def pack(masks: np.ndarray, num_classes: int) -> PackedMasks:
    """Pack (n, *S) class indices, which the caller has checked."""
    shape = masks.shape[1:]
    pixels = math.prod(shape)
    step = max(1, BLOCK // pixels)
    if len(masks) > step:
        return join([pack(masks[i : i + step], num_classes) for i in range(0, len(masks), step)])
    octets = np.zeros((num_classes - 1, len(masks), -(-pixels // WORD) * 8), np.uint8)
    for label, target in enumerate(octets, start=1):
        packed = np.packbits((masks == label).reshape(len(masks), pixels), axis=-1)
        target[:, : packed.shape[1]] = packed
    bits = octets.view(np.uint64)
    words = np.flatnonzero(np.bitwise_or.reduce(bits, axis=(0, 1))).astype(np.int32)
    return PackedMasks(bits.take(words, axis=-1), words, shape)


def pack_box(inside: np.ndarray, box: Box, shape: tuple[int, ...]) -> PackedMasks:
    """One binary mask that is `inside` within `box`, without making the whole image."""
    row_size = math.prod(shape[1:])
    first, lead = divmod(box[0].start * row_size, WORD)
    flat = np.zeros(round_up(lead + len(inside) * row_size, WORD), bool)
    flat[lead:][: len(inside) * row_size].reshape(-1, *shape[1:])[:, *box[1:]] = inside
    bits = np.packbits(flat).view(np.uint64)
    words = np.flatnonzero(bits)
    return PackedMasks(bits[None, None, words], (words + first).astype(np.int32), shape)


def align(groups: Sequence[PackedMasks]) -> list[PackedMasks]:
    """The same masks on one list of words, which comparing them needs."""
    joined = join(groups)
    stops = np.cumsum([len(group) for group in groups])
    return [joined[stop - len(group) : stop] for group, stop in zip(groups, stops, strict=True)]


def join(groups: Sequence[PackedMasks]) -> PackedMasks:
    """The masks of all groups, in order."""
    used = np.zeros(-(-groups[0].pixels // WORD), bool)
    for group in groups:
        used[group.words] = True
    words = np.flatnonzero(used).astype(np.int32)
    bits = np.zeros((len(groups[0].bits), sum(map(len, groups)), len(words)), np.uint64)
    position = np.cumsum(used) - 1
    start = 0
    for group in groups:
        columns = slice(None) if len(group.words) == len(words) else position[group.words]
        bits[:, start : start + len(group), columns] = group.bits
        start += len(group)
    return PackedMasks(bits, words, groups[0].shape)


class Overlap(NamedTuple):
    """|a & b| and |a| + |b| for each class and each pair from two aligned sets, (F, n_a, n_b)."""

    shared: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, a: PackedMasks, b: PackedMasks) -> "Overlap":
        shared = np.zeros((len(a.bits), len(a), len(b)), np.int64)
        for block in a.word_blocks(8 * shared.size):
            both = a.bits[:, :, None, block] & b.bits[:, None, :, block]
            shared += np.bitwise_count(both).sum(-1, dtype=np.uint32)
        return cls(shared, a.volumes()[:, :, None] + b.volumes()[:, None, :])

    def iou(self, convention: str) -> np.ndarray:
        """IoU = |a & b| / |a | b|. The convention decides for two empty masks."""
        return ratio(self.shared, self.total - self.shared, empty=EMPTY_IOU[convention])

    def dice(self) -> np.ndarray:
        """Dice = 2 |a & b| / (|a| + |b|), and 1 for two empty masks."""
        return ratio(2 * self.shared, self.total, empty=1.0)


def check_convention(convention: str) -> None:
    if convention not in EMPTY_IOU:
        raise DiffosegError(
            f"{convention!r} is not a convention.", suggest(str(convention), EMPTY_IOU)
        )


def ratio(numerator: np.ndarray, denominator: np.ndarray, *, empty: float) -> np.ndarray:
    """numerator / denominator, and `empty` where the denominator is zero."""
    result = np.full(np.broadcast(numerator, denominator).shape, empty, dtype=float)
    return np.divide(numerator, denominator, out=result, where=denominator != 0)
