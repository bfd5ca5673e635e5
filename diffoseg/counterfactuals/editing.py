"""Making a case of another: the same latents and residuals, decoded with other attributes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from diffoseg.counterfactuals.examples import batch_of
from diffoseg.counterfactuals.network import LATENTS, GeneratorNetwork, Raters, cues
from diffoseg.counterfactuals.record import GeneratorRecord
from diffoseg.counterfactuals.variables import encoded
from diffoseg.counterfactuals.window import FAR, View, mean_outline
from diffoseg.data.case import Case

# In the window's pixels: how smoothly a new outline strays, and where an edit fades out.
_STRAY, _FADE = 3, 4
_MOST_GAIN = 4


@dataclass(frozen=True)
class Editor:
    """Attributes:
    ranked: The raters are ranks by size, so new masks are sorted.
    """

    record: GeneratorRecord
    network: GeneratorNetwork
    device: torch.device
    ranked: bool

    def predicted(self, case: Case) -> np.ndarray:
        return self.network.predicted(batch_of(View(self.record.window, case), self.device))[0]

    @torch.inference_mode()
    def edited(
        self,
        case: Case,
        old: np.ndarray,
        new: np.ndarray,
        rng: np.random.Generator,
        *,
        sample: bool = False,
    ) -> Case:
        """`case`, whose variables have the values `old`, as it would be with `new` ones.

        With `sample`, the latents come from the prior, and the outline keeps nothing of the case's.
        """
        view, networks = View(self.record.window, case), self.network.cases
        batch = batch_of(view, self.device)
        attributes = self._tensor(encoded(self.record.variables, np.stack([old, new])))
        conditions = torch.cat([attributes, batch.turn.expand(2, -1)], 1)

        def latents(own: Tensor, *, drawn: bool) -> Tensor:
            return torch.cat([own, self._tensor(rng.normal(size=(1, LATENTS))) if drawn else own])

        had = np.asarray(view.marked.any(0))
        anyone = networks.anyone_marks(conditions).sigmoid().cpu().numpy()
        has = redrawn(had, anyone[0], anyone[1], rng.random()) & view.drawn.any(0)
        seen = networks.outline_cues(batch.outline)
        own = networks.outlines.encode(seen, conditions[:1], None)[0]
        before, after = networks.outline(latents(own, drawn=sample or not had.any()), conditions)
        anew = np.flatnonzero(~had | sample).tolist()
        before[anew] = batch.outline[0, anew]
        consensus = view.consensus + view.outward((after - before).cpu().numpy())
        consensus[~has] = FAR
        outlines = torch.cat([batch.outline, self._tensor(view.inward(consensus))[None]])
        panels = Raters(*(each.cpu() for each in networks.panel(conditions, outlines)))
        marked = _who_marks(view, panels.marks.sigmoid().numpy(), rng.random()) & has
        distances = _outlines(view, consensus, marked, panels, rng)

        outlines[1] = self._tensor(view.inward(mean_outline(distances, marked)))
        own = networks.images.encode(batch.image, conditions[:1], cues(batch.outline))[0]
        maps = networks.image(latents(own, drawn=sample), conditions, outlines)
        image = _image(view, *(each.cpu().numpy() for each in maps))
        made = replace(view.with_outlines(distances), image=image)
        if self.ranked:
            by_size = sorted(made.raters, key=made.size_of)
            made = made.with_raters(dict(zip(made.raters, by_size, strict=True)))
        return made

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def redrawn(was: np.ndarray, before: np.ndarray, after: np.ndarray, quantile: float) -> np.ndarray:
    """Yes or no with the probability `after`, from the noise that gave `was` with `before`.

    The noise is uniform, and below the probability for a yes. One `quantile` of what is left of its
    range serves all raters, because they tend to miss a lesion together.
    """
    noise = np.where(was, quantile * before, before + quantile * (1 - before))
    return np.where(before == after, was, noise < after)


def _who_marks(view: View, chances: np.ndarray, quantile: float) -> np.ndarray:
    """(M, P), given that someone does. `chances` are each rater's, before and after."""
    before, after = chances
    again = redrawn(view.marked, before, after, quantile)
    marked = np.where(view.marked.any(0), again, quantile < after) & view.drawn
    likeliest = np.where(view.drawn, after, -1).argmax(0)
    marked[likeliest, np.arange(marked.shape[1])] |= ~marked.any(0)
    return marked


def _outlines(
    view: View, consensus: np.ndarray, marked: np.ndarray, panels: Raters, rng: np.random.Generator
) -> np.ndarray:
    """(M, P, *box). Each rater strays as before, by as much as fits the new attributes."""
    apart, spreads = np.zeros_like(view.distances), panels.log_spread.exp().numpy()
    for rater, part in np.argwhere(marked):
        (bias, new_bias), (spread, new_spread) = (
            each[:, rater, part] for each in (panels.bias.numpy(), spreads)
        )
        if view.marked[rater, part]:
            stray = (view.distances[rater, part] - view.consensus[part] - bias) / spread
        else:
            field = ndimage.gaussian_filter(rng.normal(size=view.window.sides), _STRAY, mode="wrap")
            stray = view.outward(field[None] / field.std())[0]
        apart[rater, part] = new_bias + new_spread * stray
    distances = consensus + apart - mean_outline(apart, marked)
    distances[~marked] = FAR
    return distances


def _image(view: View, means: np.ndarray, log_spreads: np.ndarray) -> np.ndarray:
    """new mean + gain * (image - old mean). Outside the window, it is as at the window's border."""
    axes, inside = tuple(range(1, view.image.ndim)), view.inside[0]
    ratios = np.exp(log_spreads[1] - log_spreads[0])
    # Noise may grow everywhere. Locally it only shrinks, which takes out the old outline's trace.
    overall = np.median(ratios[:, inside], 1).clip(1 / _MOST_GAIN, _MOST_GAIN)
    overall = np.expand_dims(overall, axes)
    gain = np.minimum(ratios, overall)
    offset = means[1] - gain * means[0]
    depth = ndimage.distance_transform_cdt(np.pad(np.ones(inside.shape), 1))[
        (slice(1, -1),) * inside.ndim
    ]
    border = inside & (depth < depth[inside].min() + _FADE)
    beyond = np.expand_dims(np.median((means[1] - overall * means[0])[:, border], 1), axes)
    fade = ((depth - 1) / _FADE).clip(0, 1)
    gain, offset = (
        overall + view.outward(fade * (gain - overall)),
        beyond + view.outward(fade * (offset - beyond)),
    )

    old, window = view.case.image, view.window
    image = (old - view.centre) * overall + (view.centre + view.scale * beyond)
    image[:, *view.box] = (
        (old[:, *view.box] - view.centre) * gain + view.centre + view.scale * offset
    )
    for own, before, low, high in zip(image, old, window.low, window.high, strict=True):
        own.clip(min(low, before.min()), max(high, before.max()), out=own)
    if old.dtype.kind != "f":
        limits = np.iinfo(old.dtype if old.dtype.kind != "b" else np.uint8)
        return np.rint(image, out=image).clip(limits.min, limits.max).astype(limits.dtype)
    return image.astype(old.dtype, copy=False)
