"""A generator's networks, and their losses.

    attributes -> the consensus outline -> the image
                                        -> who marks it, and how far from it each one draws

The outline and the image each have a conditional VAE. An edit carries over what they fail to
reconstruct, so their latents can be few, which leaves the attributes something to explain.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from diffoseg.counterfactuals.variables import Variable
from diffoseg.counterfactuals.window import FAR, Window
from diffoseg.networks.layers import conv, halve, over_space, pool_where, resize, zeroed
from diffoseg.utils.devices import in_fast_layout

TURNS = 8
LATENTS = 24
_HIDDEN = 128
# A latent is used if it explains about one part in so many of what is left to explain.
_OUTLINE_PIXELS, _IMAGE_PIXELS = 40, 100
_LEAST_OUTLINE_ERROR, _LEAST_IMAGE_ERROR = 0.05, 1e-3
_LEAST_RATER_VARIANCE = 0.02
# In the window's pixels, how far from an outline errors count most.
_NEAR = 4
_BACKGROUND_WEIGHT = 0.1


class Batch(NamedTuple):
    """Attributes:
    outline: (B, P, *S) signed distances of the consensus.
    inside: (B, 1, *S), where the window lies in the image.
    drawn, marked, deviations: As in `View`, with a batch's axis first.
    turn: (B, TURNS), the flip and turn that the maps have had, one-hot.
    """

    image: Tensor
    outline: Tensor
    inside: Tensor
    drawn: Tensor
    marked: Tensor
    deviations: Tensor
    turn: Tensor


def cues(outline: Tensor) -> Tensor:
    return torch.cat([(outline / 1.5).tanh(), (outline / 8).tanh()], 1)


def log_area(outline: Tensor) -> Tensor:
    """(B, P), on a scale that suits a linear layer."""
    return (-4 * outline).sigmoid().flatten(2).sum(2).log1p() / 2 - 2


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class ConditionalVAE(nn.Module):
    """With one latent vector. Both halves see a `condition` vector and the `given` maps."""

    def __init__(
        self, sides: Sequence[int], width: int, maps: int, outputs: int, given: int, conditions: int
    ) -> None:
        super().__init__()
        dims, self._coarsest = len(sides), [side // 8 for side in sides]
        widths, cells = (width // 2, width, 2 * width, 2 * width), int(np.prod(self._coarsest))
        self.down = nn.ModuleList(
            conv(dims, inputs, own, stride=2)
            for inputs, own in zip((maps + given, *widths[1:]), widths[1:], strict=False)
        )
        self.to_latent = _perceptron(widths[-1] * cells + conditions, _HIDDEN, 2 * LATENTS)
        self.style = nn.Sequential(_perceptron(LATENTS + conditions, _HIDDEN, _HIDDEN), nn.SiLU())
        self.first = nn.Linear(_HIDDEN, widths[-1] * cells)
        rising = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.narrow = nn.ModuleList(conv(dims, coarse, fine) for coarse, fine in rising)
        self.told = nn.ModuleList(conv(dims, given, fine) for _, fine in rising if given)
        self.modulate = nn.ModuleList(zeroed(nn.Linear(_HIDDEN, 2 * fine)) for _, fine in rising)
        self.last = zeroed(conv(dims, widths[0], outputs))

    def encode(
        self, maps: Tensor, condition: Tensor, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The latent's mean and log deviation."""
        maps = in_fast_layout(maps if given is None else torch.cat([maps, given], 1))
        for layer in self.down:
            maps = functional.silu(layer(maps))
        mean, spread = self.to_latent(torch.cat([maps.flatten(1), condition], 1)).chunk(2, 1)
        return mean, (spread - 1).clamp(-8, 2)

    def decode(self, latent: Tensor, condition: Tensor, given: Tensor | None) -> Tensor:
        style = self.style(torch.cat([latent, condition], 1))
        maps = functional.silu(self.first(style)).view(len(style), -1, *self._coarsest)
        scales = [] if given is None else [in_fast_layout(given)]
        while 0 < len(scales) < len(self.told):
            scales.insert(0, halve(scales[0]))
        for level, (narrow, modulate) in enumerate(zip(self.narrow, self.modulate, strict=True)):
            maps = resize(narrow(in_fast_layout(maps)), tuple(2 * side for side in maps.shape[2:]))
            if scales:
                maps = maps + self.told[level](scales[level])
            gain, shift = over_space(modulate(style), maps).chunk(2, 1)
            maps = functional.silu(torch.addcmul(shift, maps, 1 + gain))
        return self.last(maps)

    def drawn_latent(
        self, maps: Tensor, condition: Tensor, given: Tensor | None, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """One from the posterior, and the (B,) divergence of that from the prior."""
        mean, spread = self.encode(maps, condition, given)
        noise = torch.randn(mean.shape, generator=generator, device=generator.device)
        divergence = (mean**2 + (2 * spread).exp() - 1) / 2 - spread
        return mean + spread.exp() * noise.to(mean.device), divergence.sum(1)


class Raters(NamedTuple):
    """Attributes:
    marks: (B, M, P) logits that a rater marks a part, if anyone does.
    bias, log_spread: (B, M, P), of that rater's distance from the consensus.
    """

    marks: Tensor
    bias: Tensor
    log_spread: Tensor


class Predictors(nn.Module):
    """Each attribute from a case, for the cases that lack it."""

    def __init__(self, window: Window, width: int, outputs: int) -> None:
        super().__init__()
        dims, channels, parts = len(window.sides), len(window.centre), window.parts
        self.features = nn.Sequential(
            *(conv(dims, channels + 2 * parts, width, stride=2), nn.SiLU()),
            *(conv(dims, width, width), nn.SiLU(), conv(dims, width, width, dilation=2), nn.SiLU()),
        )
        facts = 3 * (width + channels) + 3 * parts
        self.norm = nn.BatchNorm1d(facts)
        self.linear, self.bent = nn.Linear(facts, outputs), _perceptron(facts, 32, outputs)

    def forward(self, batch: Batch) -> Tensor:
        features = self.features(in_fast_layout(torch.cat([batch.image, cues(batch.outline)], 1)))
        nearest = batch.outline.amin(1, keepdim=True)
        places = [(-2 * nearest - 2).sigmoid(), (-((nearest / 2) ** 2)).exp(), batch.inside]
        count = batch.marked.sum(1)
        apart = (batch.deviations[..., 0] ** 2 + batch.deviations[..., 1]).sum(1)
        facts = [
            *(pool_where(features, halve(place)) for place in places),
            *(pool_where(batch.image, 16 * place) for place in places),
            (-4 * batch.outline).sigmoid().flatten(2).sum(2).sqrt(),
            count / batch.drawn.sum(1).clamp_min(1),
            (apart / count.clamp_min(1)).sqrt(),
        ]
        normalised = self.norm(torch.cat(facts, 1))
        return self.linear(normalised) + self.bent(normalised)


class CaseNetworks(nn.Module):
    """A case from its attributes. A `condition` is their encoding, and then the turn."""

    def __init__(self, window: Window, width: int, attributes: int) -> None:
        super().__init__()
        sides, channels, parts = window.sides, len(window.centre), window.parts
        conditions, self._panel = attributes + TURNS, (len(window.raters), parts, 3)
        # An outline is smooth, so a large one is learnt at half its size.
        self._halves = min(sides) >= 48 and not any(side % 16 for side in sides)
        own = [side // (1 + self._halves) for side in sides]
        self.outlines = ConditionalVAE(own, width, 2 * parts, parts, 0, conditions)
        self.images = ConditionalVAE(sides, width, channels, 2 * channels, 2 * parts, conditions)
        self.anyone = _perceptron(attributes, 16, parts)
        self.raters = _perceptron(attributes + parts, 32, int(np.prod(self._panel)))
        steps = np.divide(window.step, window.step[-1])
        offsets = (np.indices(sides).T - np.subtract(sides, 1) / 2) * steps
        ball = np.linalg.norm(offsets, axis=-1).T - sides[-1] / 6
        self.ball: Tensor
        self.register_buffer("ball", torch.tensor(ball, dtype=torch.float32), persistent=False)

    def outline_cues(self, outline: Tensor) -> Tensor:
        return halve(cues(outline)) if self._halves else cues(outline)

    def outline(self, latent: Tensor, condition: Tensor) -> Tensor:
        change = _NEAR * self.outlines.decode(latent, condition, None)
        return self.ball + (resize(change, self.ball.shape) if self._halves else change)

    def image(self, latent: Tensor, condition: Tensor, outline: Tensor) -> tuple[Tensor, Tensor]:
        """Its mean, and the log of how far pixels lie from that."""
        mean, spread = self.images.decode(latent, condition, cues(outline)).chunk(2, 1)
        return mean, (spread - 2).clamp(-7, 2)

    def anyone_marks(self, condition: Tensor) -> Tensor:
        """(B, P) logits."""
        return 2 * self.anyone(condition[:, :-TURNS])

    def panel(self, condition: Tensor, outline: Tensor) -> Raters:
        attributes = condition[:, :-TURNS]
        each = self.raters(torch.cat([attributes, log_area(outline)], 1)).unflatten(1, self._panel)
        marks, bias, spread = each.unbind(3)
        return Raters(2 * marks, bias, spread.clamp(-4, 4))

    def loss(self, batch: Batch, attributes: Tensor, generator: Generator) -> Tensor:
        condition, outline = torch.cat([attributes, batch.turn], 1), batch.outline
        latent, divergence = self.outlines.drawn_latent(
            self.outline_cues(outline), condition, None, generator
        )
        # Far from a true outline, only a false one matters.
        decoded = self.outline(latent, condition)
        weights = batch.inside * (outline < FAR) / (1 + (outline / _NEAR) ** 2)
        error = _mean((decoded - outline) ** 2, weights) + _LEAST_OUTLINE_ERROR
        # The logarithm is the likelihood at the best noise level, whatever the units.
        loss = divergence + _OUTLINE_PIXELS / 2 * error.mean().log()

        latent, divergence = self.images.drawn_latent(
            batch.image, condition, cues(outline), generator
        )
        mean, spread = self.image(latent, condition, outline)
        near = (-outline.amin(1, keepdim=True).clamp_min(0) / _NEAR).exp()
        error = _mean((mean - batch.image) ** 2, batch.inside * (near + _BACKGROUND_WEIGHT))
        loss = loss + divergence + _IMAGE_PIXELS / 2 * (error.mean() + _LEAST_IMAGE_ERROR).log()
        residual = (mean.detach() - batch.image).abs() + _LEAST_IMAGE_ERROR**0.5 / 2
        loss = loss + _NEAR * _mean(residual / spread.exp() + spread, batch.inside)
        return (loss + self._raters_loss(batch, condition)).mean()

    def _raters_loss(self, batch: Batch, condition: Tensor) -> Tensor:
        panel, count = self.panel(condition, batch.outline), batch.marked.sum(1, keepdim=True)
        entropy = functional.binary_cross_entropy_with_logits
        anyone = (count > 0).float()
        loss = entropy(self.anyone_marks(condition), anyone[:, 0], reduction="none")
        loss = loss * batch.drawn.amax(1)
        marks = entropy(panel.marks, batch.marked, reduction="none") * batch.drawn * anyone
        bias, variance = batch.deviations.unbind(3)
        square = (bias - panel.bias) ** 2 + variance + _LEAST_RATER_VARIANCE
        apart = square.sqrt() / panel.log_spread.exp() + panel.log_spread
        return (loss + (marks + apart * batch.marked * (count > 1)).sum(1)).sum(1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    weights = weights.expand_as(values).flatten(1)
    return (values.flatten(1) * weights).sum(1) / weights.sum(1).clamp_min(1e-6)


class GeneratorNetwork(nn.Module):
    def __init__(self, window: Window, variables: Sequence[Variable], width: int) -> None:
        super().__init__()
        self._variables, self._widths = variables, [each.width for each in variables]
        self.predictors = Predictors(window, width, sum(self._widths))
        self.cases = CaseNetworks(window, width, sum(self._widths))

    def predictors_loss(self, batch: Batch, attributes: Tensor, known: Tensor) -> Tensor:
        """`known` is (B, variables)."""
        pairs = (each.split(self._widths, 1) for each in (self.predictors(batch), attributes))
        losses = [
            functional.cross_entropy(own, wanted, reduction="none", label_smoothing=0.05)
            if variable.categories
            else functional.smooth_l1_loss(own, wanted, reduction="none", beta=0.1)[:, 0]
            for variable, own, wanted in zip(self._variables, *pairs, strict=True)
        ]
        return (torch.stack(losses, 1) * known).sum(1).mean()

    @torch.no_grad()
    def predicted(self, batch: Batch) -> np.ndarray:
        """(B, variables) values."""
        outputs = self.predictors(batch).cpu().split(self._widths, 1)
        columns = [
            own.argmax(1)
            if v.categories
            else (v.mean + v.deviation * own[:, 0].double()).clamp(v.low, v.high)
            for v, own in zip(self._variables, outputs, strict=True)
        ]
        return np.stack(columns, 1).astype(float)
