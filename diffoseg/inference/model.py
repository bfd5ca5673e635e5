"""A trained model: images in, masks out."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.config import Config, derived
from diffoseg.consensus.target import checked_classes
from diffoseg.data.case import Case
from diffoseg.defaults import NUM_SAMPLES, SEED
from diffoseg.errors import DiffosegError, suggest, whole_number
from diffoseg.inference.best_mask import best_expected_dice
from diffoseg.inference.description import Description
from diffoseg.inference.drawing import Given, Request, draw
from diffoseg.inference.grids import resample_masks
from diffoseg.inference.preparing import prepare_case, prepare_image
from diffoseg.inference.spotting import lesion_chance
from diffoseg.networks.base import Network

Rater = str | Mapping[str, float] | None

_SEGMENT_SAMPLES = 16


@dataclass(frozen=True)
class _Prepared:
    """A normalised image on the working grid. `repeat` counts its earlier copies in the batch."""

    image: Tensor
    own_shape: tuple[int, ...]
    repeat: int = 0
    given: Given | None = None


class Model:
    """Draws the masks that a panel, or one of its raters, might draw. Get one from `load`."""

    def __init__(
        self,
        network: Network,
        description: Description,
        path: Path,
        training_patients: frozenset[str],
    ) -> None:
        self.network = network.eval()
        self.description = description
        self.path = path
        self.training_patients = training_patients

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, preset={self.config.preset!r}, raters={self.raters})"

    @property
    def raters(self) -> list[str]:
        """The raters that can be asked for, in order. Empty after Stage I alone."""
        return [] if self.network.prompt_block is None else list(self.description.facts.raters)

    @property
    def labels(self) -> tuple[int, ...]:
        """The training files' label value for each class. Masks hold positions in this."""
        return self.description.facts.labels

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def trained_on_lidc(self) -> bool:
        return self.description.facts.lidc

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
        batch = self._knowing(self._prepare_batch(images, spacing), given, given_by, rater)
        masks = [self._draw(one, num_samples, rater, steps, seed, representative) for one in batch]
        return _batched(masks, images)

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
        batch = self._knowing(self._prepare_batch(images, spacing), given, given_by, rater)
        return _batched([self._best(one, rater, steps, seed) for one in batch], images)

    def lesion_chance(self, images: Any) -> Tensor | None:
        """(B,) or (B, slices): whether anyone would mark the centre. None if it was not learnt."""
        if not derived(self.config.network.spotter):
            return None
        batch = self._prepare_batch(images, None)
        return torch.stack([lesion_chance(self.network, self.description, p.image) for p in batch])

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
        """(M,) weights on the simplex, or None for the panel."""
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
        return torch.tensor([float(weight) / sum(weights) for weight in weights])

    def check_takes_given(self) -> None:
        if not self.raters or not derived(self.config.prompts.given):
            raise DiffosegError(
                "this model has not learnt to draw from a given mask.",
                "With the fast network and cases that two raters read, run `diffoseg train DATA "
                "--init MODEL --stage 2 --set prompts.given=true --out NEW`.",
                self.path,
            )

    def _prepare_case(
        self, case: Case, given: Any, given_by: str | None, rater: Rater
    ) -> _Prepared:
        prepared = _Prepared(prepare_case(case, self.description), case.image.shape[1:])
        masks = None if given is None else _as_array(given)[None]
        return next(self._knowing([prepared], masks, given_by, rater))

    def _knowing(
        self, batch: Iterable[_Prepared], given: Any, given_by: str | None, rater: Rater
    ) -> Iterator[_Prepared]:
        """`batch`, each image with its given mask if there are any."""
        if given is None:
            if given_by is not None:
                raise DiffosegError("given_by is set, but given is not.", "Pass that rater's mask.")
            yield from batch
            return
        self.check_takes_given()
        if given_by is not None and given_by == rater:
            raise DiffosegError(
                f"the mask of {rater!r} is the given one.", "Ask for another rater."
            )
        giver = self.prompt_for(given_by)
        giver = torch.zeros(len(self.raters)) if giver is None else giver
        batch, masks = list(batch), torch.from_numpy(np.array(_as_array(given)))
        if masks.shape != (wanted := (len(batch), *batch[0].own_shape)):
            raise DiffosegError(
                f"given has the shape {tuple(masks.shape)}.", f"Pass one mask per image: {wanted}."
            )
        for prepared, mask in zip(batch, masks, strict=True):
            classes = checked_classes(mask[None, None], len(self.labels))[0].to(torch.int8)
            if classes.min() < 0:
                raise DiffosegError("a given mask is -1, which means not read.", "Give a real one.")
            classes = resample_masks(classes, prepared.image.shape[1:], len(self.labels))
            yield replace(prepared, given=Given(classes[0], giver))

    def _prepare_batch(self, images: Any, spacing: Sequence[float] | None) -> Iterator[_Prepared]:
        batch = _as_array(images)
        if batch.ndim not in (4, 5) or batch.size == 0:
            raise DiffosegError(
                f"images has the shape {batch.shape}.",
                "Pass (batch, channels, rows, columns). For volumes, put slices before rows.",
            )
        if spacing is not None and (np.shape(spacing) != (batch.ndim - 2,) or not min(spacing) > 0):
            raise DiffosegError(
                f"spacing is {spacing}.", "Give one positive size per spatial axis."
            )
        copies: Counter[bytes] = Counter()
        for image in batch:
            prepared = prepare_image(image, spacing, self.description)
            digest = _digest(prepared)
            yield _Prepared(prepared, image.shape[1:], copies[digest])
            copies[digest] += 1

    def _draw(
        self,
        prepared: _Prepared,
        num_samples: int,
        rater: Rater,
        steps: int | None,
        seed: int,
        spread: bool = False,
    ) -> Tensor:
        request = Request(
            num_samples=whole_number("num_samples", num_samples, least=1),
            prompt=self.prompt_for(rater),
            levels=self.description.schedule.levels(self.steps_or_default(steps)),
            # Hashing the image keeps draws independent across cases, however they are batched.
            key=(whole_number("seed", seed, least=0), _digest(prepared.image), prepared.repeat),
            spread=spread,
            given=prepared.given,
        )
        return draw(self.network, self.description, prepared.image, prepared.own_shape, request)

    def _best(self, prepared: _Prepared, rater: Rater, steps: int | None, seed: int) -> Tensor:
        samples = self._draw(prepared, _SEGMENT_SAMPLES, rater, steps, seed, spread=True)
        return torch.from_numpy(best_expected_dice(samples.numpy(), len(self.labels)))


def _as_array(images: Any) -> np.ndarray:
    if isinstance(images, Tensor):
        plain = images.detach().cpu().as_subclass(Tensor)
        return (plain.float() if plain.is_floating_point() else plain).numpy()
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        raise DiffosegError(
            f"images is a {type(images).__name__} that does not hold real numbers.",
            "Pass a tensor or an array. For files, use diffoseg.predict.",
        )
    return array


def _batched(masks: list[Tensor], images: Any) -> Tensor:
    stacked = masks[0].unsqueeze(0) if len(masks) == 1 else torch.stack(masks)
    return stacked.to(images.device) if isinstance(images, Tensor) else stacked


def _digest(image: Tensor) -> bytes:
    return hashlib.blake2b(image.contiguous().numpy().data, digest_size=16).digest()
