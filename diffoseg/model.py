"""A trained model as users call it: tensors of images in, masks out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.bands import Bands
from diffoseg.batch_model import BatchModel
from diffoseg.batches import Batch, checked_clicks, checked_given, checked_priors, each_image
from diffoseg.data.items import PHYSICAL
from diffoseg.inferers.diffusion import batch_like
from diffoseg.io.regions import members
from diffoseg.named_raters.blending import Rater as Rater
from diffoseg.panel import FOREGROUND, image_kind
from diffoseg.transforms.resampling import spacing_of
from diffoseg.utils.defaults import COVERAGE, NUM_SAMPLES, SEED
from diffoseg.utils.errors import DiffosegError, suggest


class Model(BatchModel):
    """Draws the masks that a panel, or one of its raters, might draw. Get one from `load`.

    Attributes:
        preprocessing, network, inferer, postprocessing: The parts that an image passes through.

    Example:
        >>> model = diffoseg.load("diffoseg-demo/run")
        >>> images = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms")[0]["image"][None]
        >>> bool(model.segment(images, "tight").sum() <= model.segment(images, "generous").sum())
        True
    """

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, preset={self.config.preset!r}, raters={self.raters})"

    def unpack(self, masks: Tensor) -> dict[str, Tensor]:
        """Classes of any shape, as booleans for each named structure, or for each `label_N`."""
        tables = members(self.labels, self.structures).items()
        return {
            name: torch.from_numpy(table).to(masks.device)[masks.int()] for name, table in tables
        }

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
        prior: Any = None,
        clicks: Any = None,
    ) -> Tensor:
        """Independent draws: (B, C, *S) -> (B, N, *S) uint8 classes, on the device of `images`.

        An image's masks depend on that image and the seed, not on the rest of the batch.

        Args:
            images: Intensities as the training files store them. A 2-D model also takes
                volumes, slices first, and draws each sample as one rater throughout.
            rater: None for the panel, a name in `raters`, or weights by name for a blend.
            steps: Denoising steps, if not the model's own number.
            spacing: Millimetres per pixel along each axis of S. By default that of an item of
                `MultiRaterDataset`, or else the training data's.
            representative: Cover the range evenly, from tight to generous, in place of drawing
                independently. Scores of the two kinds do not compare.
            given: (B, *S) classes that someone drew on these images. The result is then what
                `rater`, or the rest of the panel, would have drawn on the same case.
            given_by: Who drew `given`, if it was one of `raters`.
            prior: (B, K - 1, *S) probabilities, for a model that was trained with `data.prior`.
            clicks: (B, *S) classes that the masks must have, and -1 where they are unknown.

        Example:
            >>> image = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms")[0]["image"]
            >>> diffoseg.load("diffoseg-demo/run").sample(image[None], num_samples=4).shape
            torch.Size([1, 4, 32, 32])
        """
        options: dict[str, Any] = {"rater": rater, "steps": steps, "seed": seed}
        options |= {"num_samples": num_samples, "representative": representative}
        masks: list[Tensor] = []
        each = self._prepare_each(images, spacing, given, given_by, rater, prior, clicks)
        for batch in self._batched(each):
            masks += self.sample_batch(batch, **options)
        return batch_like(masks, images)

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
        prior: Any = None,
        clicks: Any = None,
    ) -> Tensor:
        """The mask with the best expected Dice, which may be empty: (B, C, *S) -> (B, *S).

        Example:
            >>> image = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms")[0]["image"]
            >>> diffoseg.load("diffoseg-demo/run").segment(image[None], "tight").shape
            torch.Size([1, 32, 32])
        """
        masks: list[Tensor] = []
        each = self._prepare_each(images, spacing, given, given_by, rater, prior, clicks)
        for batch in self._batched(each):
            masks += self.segment_batch(batch, rater=rater, steps=steps, seed=seed)
        return batch_like(masks, images)

    def bands(
        self,
        images: Any,
        coverage: float = COVERAGE,
        *,
        structure: str | None = None,
        spacing: Sequence[float] | None = None,
        prior: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """An inner and an outer mask, each (B, *S), between which a rater's outline lies.

        Of new patients' masks that are not empty, the share `coverage` or more are held: 95% of the
        mask lies in the outer, and 95% of the inner in the mask. It needs `diffoseg.calibrate`.

        Args:
            structure: One of the names that `unpack` gives. By default all of them together.

        Example:
            >>> import torch
            >>> crop = torch.zeros(1, 1, 128, 128)
            >>> crop[..., 58:70, 58:70] = 255
            >>> inner, outer = diffoseg.load("lidc").bands(crop, coverage=0.9)
            >>> bool(inner.sum() < 144 < outer.sum())
            True
        """
        tables, edges = members(self.labels, self.structures), []
        if structure is not None and structure not in tables:
            cause = f"the model has no structure {structure!r}."
            raise DiffosegError(cause, suggest(str(structure), tables), self.path)
        name = structure or (FOREGROUND if len(tables) > 1 else next(iter(tables)))
        prepared = self._prepare_each(images, spacing, None, None, None, prior, None)
        for batch, source in zip(prepared, each_image(images, spacing), strict=True):
            width = self.outlines.band_width(image_kind(len(batch.output_size)), name, coverage)
            image = source.as_subclass(Tensor).numpy()
            panel = self.panels(batch, image, self._spacing_of(source))[name]
            edges.append([torch.from_numpy(e.whole(panel.shape)) for e in Bands(panel).at(width)])
        inner, outer = (batch_like([each[n].byte() for each in edges], images) for n in range(2))
        return inner, outer

    def _spacing_of(self, image: MetaTensor) -> tuple[float, ...]:
        """Its own, or else that of the training data."""
        dims, usual = image.ndim - 1, self.spec.fingerprint.spacing
        if not image.meta.get(PHYSICAL) and len(usual) == dims:
            return tuple(usual)
        return spacing_of(image.affine, dims)

    def _prepare_each(
        self,
        images: Any,
        spacing: Sequence[float] | None,
        given: Any,
        given_by: str | None,
        rater: Rater,
        prior: Any,
        clicks: Any,
    ) -> Iterator[Batch]:
        if given is None and given_by is not None:
            raise DiffosegError("given_by is set, but given is not.", "Pass that rater's mask.")
        if given is not None:
            self.check_takes_given()
            if given_by is not None and given_by == rater:
                cause = f"the mask of {rater!r} is the given one."
                raise DiffosegError(cause, "Ask for another rater.")
            given = checked_given(given, images, len(self.labels))
        copies: Counter[object] = Counter()
        if prior is not None:
            prior = checked_priors(prior, images, self.spec.fingerprint.priors)
        if clicks is not None:
            clicks = checked_clicks(clicks, images, len(self.labels))
        for index, source in enumerate(each_image(images, spacing)):
            image = self.prepare(source, prior=None if prior is None else prior[index])
            digest = image.identities[0][0]
            # Copies of one image in a batch are independent draws too.
            image.identities = [(digest, copies[digest])]
            copies[digest] += 1
            image.reused = isinstance(rater, Mapping) or rater in list(self.adapted)
            image = image if clicks is None else self.with_clicks(image, clicks[index])
            yield image if given is None else self.with_given(image, given[index], given_by)
