"""A trained model: images in, masks out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffoseg.bundle.pipeline import prepare_case
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config, derived
from diffoseg.data.case import Case
from diffoseg.inference.batches import (
    Prepared,
    as_array,
    batched,
    digest,
    prepare_batch,
    with_given,
)
from diffoseg.inference.presence import presence_probability
from diffoseg.inference.raters.inferer import Mix, RaterInferer
from diffoseg.inference.raters.prompt import Prompt
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.errors import DiffosegError, suggest, whole_number

Rater = str | Mapping[str, float] | None


class Model:
    """Draws the masks that a panel, or one of its raters, might draw. Get one from `load`."""

    def __init__(
        self,
        network: MultiRaterNetwork,
        spec: ModelSpec,
        path: Path,
        training_patients: frozenset[str],
        adapted: Mapping[str, Prompt] | None = None,
    ) -> None:
        self.network = network.eval()
        self.spec = spec
        self.path = path
        self.training_patients = training_patients
        self.trained_raters = () if network.prompt_block is None else spec.fingerprint.raters
        self.adapted = dict(adapted or {})

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, preset={self.config.preset!r}, raters={self.raters})"

    @property
    def raters(self) -> list[str]:
        """The raters that can be asked for: those of Stage II in order, then any adapted ones."""
        return [*self.trained_raters, *self.adapted]

    @property
    def prompts(self) -> dict[str, Prompt]:
        return {name: Prompt(n) for n, name in enumerate(self.trained_raters)} | self.adapted

    @property
    def labels(self) -> tuple[int, ...]:
        """The training files' label value for each class. Masks hold positions in this."""
        return self.spec.fingerprint.labels

    @property
    def config(self) -> Config:
        return self.spec.config

    @property
    def trained_on_lidc(self) -> bool:
        return self.spec.fingerprint.lidc

    def sample(
        self,
        images: Any,
        num_samples: int = NUM_SAMPLES,
        *,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        spacing: Sequence[float] | None = None,
        representative: bool = False,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        """Independent draws: (B, C, *S) -> (B, N, *S) uint8 classes, on the device of `images`.

        An image's masks depend on that image and the seed, not on the rest of the batch.

        Args:
            images: Intensities as the training files store them. A 2-D model also takes
                volumes, slices first, and draws each sample as one rater throughout.
            rater: None for the panel, a name in `raters`, or weights by name for a blend.
            steps: Denoising steps, if not the model's own number.
            spacing: Millimetres per pixel along each axis of S, if not the training data's.
            representative: Cover the range evenly, from tight to generous, in place of drawing
                independently. Scores of the two kinds do not compare.
            given: (B, *S) classes that someone drew on these images. The result is then what
                `rater`, or the rest of the panel, would have drawn on the same case.
            given_by: Who drew `given`, if it was one of `raters`.
        """
        batch = self._knowing(prepare_batch(images, spacing, self.spec), given, given_by, rater)
        masks = [self._draw(one, num_samples, rater, steps, seed, representative) for one in batch]
        return batched(masks, images)

    def segment(
        self,
        images: Any,
        rater: Rater = None,
        *,
        steps: int | None = None,
        seed: int = SEED,
        spacing: Sequence[float] | None = None,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        """The mask with the best expected Dice, which may be empty: (B, C, *S) -> (B, *S)."""
        batch = self._knowing(prepare_batch(images, spacing, self.spec), given, given_by, rater)
        return batched([self._best(one, rater, steps, seed) for one in batch], images)

    def presence_probability(self, images: Any) -> Tensor | None:
        """(B,) or (B, slices): whether anyone would mark the centre. None if it was not learnt."""
        if not derived(self.config.network.spotter):
            return None
        batch = prepare_batch(images, None, self.spec)
        return torch.stack([presence_probability(self.network, self.spec, p.image) for p in batch])

    def sample_case(
        self,
        case: Case,
        *,
        num_samples: int,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        representative: bool = False,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        prepared = self._prepare_case(case, given, given_by, rater)
        return self._draw(prepared, num_samples, rater, steps, seed, representative)

    def segment_case(
        self,
        case: Case,
        *,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        return self._best(self._prepare_case(case, given, given_by, rater), rater, steps, seed)

    def steps_or_default(self, steps: int | None) -> int:
        if steps is None:
            return derived(self.config.diffusion.steps)
        return whole_number("steps", steps, least=1)

    def prompt_for(self, rater: Rater) -> Tensor | None:
        """Weights on `raters` that sum to 1, or None for the panel."""
        if rater is None:
            return None
        if not self.raters:
            raise DiffosegError(
                "this model has Stage I only, so it cannot draw as one rater.",
                "Leave the rater out, or run `diffoseg train` on it with --stage 2.",
                self.path,
            )
        blend = rater if isinstance(rater, Mapping) else {rater: 1.0}
        for name in blend:
            if name not in self.raters:
                fix = suggest(str(name), self.raters)
                raise DiffosegError(f"the model has no rater {name!r}.", fix, self.path)
        weights = [blend.get(name, 0.0) for name in self.raters]
        if not all(isinstance(w, Real) and 0 <= w < math.inf for w in weights) or not any(weights):
            raise DiffosegError(
                f"{dict(blend)} is not a blend.", "Give weights of 0 or more, not all of them 0."
            )
        shares = torch.tensor([float(weight / max(weights)) for weight in weights])
        return shares / shares.sum()

    def mix_for(self, rater: Rater) -> Mix:
        weights = self.prompt_for(rater)
        if weights is None:
            return [(Prompt(None), 1.0)]
        pairs = zip(self.prompts.values(), weights.tolist(), strict=True)
        return [(prompt, weight) for prompt, weight in pairs if weight]

    def inferer(
        self, prepared: Prepared, steps: int | None, seed: int, *, by_image: bool = True
    ) -> RaterInferer:
        """Hashing the image keeps draws independent across cases, however they are batched."""
        levels = self.spec.schedule.levels(self.steps_or_default(steps))
        seed = whole_number("seed", seed, least=0)
        key = (seed, digest(prepared.image), prepared.repeat) if by_image else seed
        return RaterInferer(self.network, self.spec, prepared, levels, key)

    def inferer_for(self, case: Case, steps: int | None, seed: int) -> RaterInferer:
        return self.inferer(self._prepare_case(case, None, None, None), steps, seed)

    def check_takes_given(self) -> None:
        if not self.trained_raters or not derived(self.config.prompts.given):
            raise DiffosegError(
                "this model has not learnt to draw from a given mask.",
                "With the fast network and cases that two raters read, run `diffoseg train DATA "
                "--init MODEL --stage 2 --set prompts.given=true --out NEW`.",
                self.path,
            )

    def _prepare_case(self, case: Case, given: Any, given_by: str | None, rater: Rater) -> Prepared:
        prepared = Prepared(prepare_case(case, self.spec), case.image.shape[1:])
        masks = None if given is None else as_array(given)[None]
        return next(iter(self._knowing([prepared], masks, given_by, rater)))

    def _knowing(
        self, batch: Iterable[Prepared], given: Any, given_by: str | None, rater: Rater
    ) -> Iterable[Prepared]:
        """`batch`, each image with its given mask if there are any."""
        if given is None:
            if given_by is not None:
                raise DiffosegError("given_by is set, but given is not.", "Pass that rater's mask.")
            return batch
        self.check_takes_given()
        if given_by is not None and given_by == rater:
            raise DiffosegError(
                f"the mask of {rater!r} is the given one.", "Ask for another rater."
            )
        # To the network, an adapted rater is a stranger.
        reference_rater, known = self.prompt_for(given_by), len(self.trained_raters)
        reference_rater = torch.zeros(known) if reference_rater is None else reference_rater[:known]
        return with_given(batch, given, reference_rater, len(self.labels))

    def _draw(
        self,
        prepared: Prepared,
        num_samples: int,
        rater: Rater,
        steps: int | None,
        seed: int,
        representative: bool,
    ) -> Tensor:
        count = whole_number("num_samples", num_samples, least=1)
        return self.inferer(prepared, steps, seed).requested(
            self.mix_for(rater), count, representative=representative
        )

    def _best(self, prepared: Prepared, rater: Rater, steps: int | None, seed: int) -> Tensor:
        return self.inferer(prepared, steps, seed).best(self.mix_for(rater))
