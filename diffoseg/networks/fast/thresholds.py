"""A soft mask cut at a smooth random threshold, and then mended by a denoiser.

A threshold marks each pixel exactly as often as the vote says. A denoiser's most likely outline
leans to the majority, which costs GED on unseen images. But it can tell an object from a speck.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from diffoseg.diffusion.chain import Denoiser
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import most_likely
from diffoseg.networks.base import NetworkOptions
from diffoseg.networks.foreground import shifted_logits

# With more of the threshold, each step of the chain would add it again. With less, it would fade.
_KEPT_FIELD = 0.35


def thresholded(
    logits: Tensor,
    noise: SamplingNoise,
    options: NetworkOptions,
    rows: Tensor | slice = slice(None),
) -> tuple[Tensor, Tensor]:
    """The (R, K - 1, *S) logits of some `rows` of the samples after the cut, and its shift."""
    # The logits of a smooth field that is uniform at each pixel.
    fields = noise.smooth_normal(options.field_sigma).flatten(0, 1)[rows].unsqueeze(1)
    shift = torch.special.ndtr(fields).logit_(1e-6)
    gumbel = None
    if options.class_fields:
        gumbel = noise.smooth_gumbel(options.field_sigma, logits.shape[1])[rows]
    cut = shifted_logits(logits, shift, gumbel)
    # Where the denoiser draws the outline, it chooses among the classes too.
    return cut, shift if options.edits == "all" and gumbel is None else cut - logits


def with_threshold(denoise: Denoiser, shift: Tensor) -> Denoiser:
    """For a chain that starts at what `thresholded` gave."""

    def shifted(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
        logits = denoise(noisy, alpha_bar)
        logits[:, 1:].add_(shift, alpha=_KEPT_FIELD)
        return logits

    return shifted


def mended(
    start: Tensor, drawn: Tensor, shift: Tensor, noise: SamplingNoise, rows: Tensor, edits: str
) -> Tensor:
    """(R, K, *S) probabilities, from the logits that such a chain had at its start, and its end."""
    if edits == "all":
        return drawn
    # With the whole threshold, a denoiser that has learnt nothing changes nothing.
    drawn.clamp_min_(1e-30).log_()[:, 1:].add_(shift, alpha=1 - _KEPT_FIELD)
    return edited(start.softmax(1), noise.obeyed(drawn, rows).softmax(1), joins=edits == "join")


def edited(start: Tensor, denoised: Tensor, *, joins: bool) -> Tensor:
    """`start`, with `denoised` where that drops a whole piece or, with `joins`, joins two.

    Both are (R, K, *S) probabilities. Each class keeps its largest piece, since whether it is
    there at all is for the vote to say.
    """
    before, after = (most_likely(each).cpu().numpy() for each in (start, denoised))
    changed = np.zeros(before.shape, bool)
    for own, theirs, change in zip(before, after, changed, strict=True):
        for label in range(1, start.shape[1]):
            marked, wanted = own == label, theirs == label
            pieces, count = _pieces(marked)
            is_dropped = np.ones(count + 1, bool)
            largest = np.bincount(pieces[marked], minlength=1).argmax()
            is_dropped[0] = is_dropped[largest] = is_dropped[pieces[wanted]] = False
            change[marked] |= is_dropped[pieces[marked]]
            if joins and count > 1:
                change |= _joining(wanted & ~marked, pieces * ~change)
    return torch.where(torch.from_numpy(changed).to(start.device).unsqueeze(1), denoised, start)


def _pieces(marked: np.ndarray) -> tuple[np.ndarray, int]:
    return ndimage.label(marked, np.ones((3,) * marked.ndim))


def _joining(added: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The parts of `added` that touch two of the numbered `pieces`."""
    parts, count = _pieces(added)
    places, padded = np.nonzero(added), np.pad(pieces, 1)
    steps = np.ndindex((3,) * added.ndim)
    near = np.stack([padded[tuple(np.add(places, np.reshape(step, (-1, 1))))] for step in steps])
    touching = np.stack([np.broadcast_to(parts[places], near.shape)[near > 0], near[near > 0]])
    return (np.bincount(np.unique(touching, axis=1)[0], minlength=count + 1) > 1)[parts]
