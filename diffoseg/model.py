"""A trained model: images in, masks out.

A batch moves in a line: preprocessing, network and inferer, a rater's correction, postprocessing.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.bands import Bands
from diffoseg.batches import (
    Batch,
    Transform,
    batched,
    checked_clicks,
    checked_given,
    checked_priors,
    each_image,
)
from diffoseg.bundle import pipeline
from diffoseg.bundle.patients import Patients
from diffoseg.bundle.record import (
    Calibration,
    OutlineCalibration,
    weights_digest,
)
from diffoseg.bundle.spec import ModelSpec
from diffoseg.calibrations import OutlineCalibrations
from diffoseg.config import Config
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.items import PHYSICAL
from diffoseg.data.profiles import DataProfile
from diffoseg.inferers.diffusion import CategoricalDiffusionInferer, batch_like
from diffoseg.inferers.representative import pool_size, representative_set
from diffoseg.inferers.windows import EncodedImages, GivenMasks
from diffoseg.io.regions import members
from diffoseg.named_raters.blending import Rater as Rater
from diffoseg.named_raters.blending import blend_masks, blend_samples, rater_weights
from diffoseg.named_raters.correction import WorkingGrid
from diffoseg.named_raters.rater import NamedRater, marks, with_misses
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.panel import FOREGROUND, PANEL, PanelSamples, image_kind, panels_in
from diffoseg.transforms.resampling import resample_masks, spacing_of
from diffoseg.utils.defaults import COVERAGE, NUM_SAMPLES, SEED
from diffoseg.utils.devices import batch_factor
from diffoseg.utils.errors import DiffosegError, suggest, whole_number

# How many masks vote on a best mask.
_VOTES = 16
_BATCH_PIXELS = 2**20


class Model:
    """Draws the masks that a panel, or one of its raters, might draw. Get one from `load`.

    Attributes:
        preprocessing, network, inferer, postprocessing: The parts that an image passes through.

    Example:
        >>> model = diffoseg.load("diffoseg-demo/run")
        >>> images = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms")[0]["image"][None]
        >>> bool(model.segment(images, "tight").sum() <= model.segment(images, "generous").sum())
        True
    """

    def __init__(
        self,
        network: MultiRaterNetwork,
        spec: ModelSpec,
        path: Path,
        training_patients: Patients,
        adapted: Mapping[str, NamedRater] | None = None,
        calibration: Calibration | None = None,
        outlines: Mapping[str, OutlineCalibration] | None = None,
    ) -> None:
        self.calibration, self.outlines = calibration, OutlineCalibrations(outlines or {}, path)
        self.spec, self.path, self.training_patients = spec, path, training_patients
        self.preprocessing: Transform = pipeline.preprocessing(spec).build()
        self.network = network.eval()
        self.inferer: CategoricalDiffusionInferer = pipeline.inferer(spec).build()
        self.postprocessing: Transform = pipeline.postprocessing().build()
        self.trained_raters = () if network.prompt_block is None else spec.fingerprint.raters
        self.adapted = dict(adapted or {})
        self.grid = WorkingGrid.of(spec)
        self._clicked: tuple[object, EncodedImages] | None = None

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, preset={self.config.preset!r}, raters={self.raters})"

    @property
    def raters(self) -> list[str]:
        """The raters that can be asked for: those of Stage II in order, then any adapted ones."""
        return [*self.trained_raters, *self.adapted]

    @property
    def named_raters(self) -> dict[str, NamedRater]:
        return {name: NamedRater(n) for n, name in enumerate(self.trained_raters)} | self.adapted

    @property
    def labels(self) -> tuple[int, ...]:
        """The training files' label value for each class. Masks hold positions in this."""
        return self.spec.fingerprint.labels

    @property
    def structures(self) -> tuple[str, ...]:
        """The named structures, if it was trained on any. Bit n of a label is set in the n-th."""
        return self.spec.config.data.structures

    def unpack(self, masks: Tensor) -> dict[str, Tensor]:
        """Classes of any shape, as booleans for each named structure, or for each `label_N`."""
        tables = members(self.labels, self.structures).items()
        return {
            name: torch.from_numpy(table).to(masks.device)[masks.int()] for name, table in tables
        }

    def check_structures(self, cohort: Dataset) -> None:
        """For whatever takes the data's labels as this model's."""
        own, theirs = self.structures, cohort.structures
        if own != theirs and max(len(own), len(theirs), len(self.labels) - 1) > 1:
            raise DiffosegError(
                f"is read with the structures {list(theirs)}, but the model has {list(own)}.",
                "Give data with the model's structures, or name one with data.structures.",
                cohort.path,
            )

    def structures_in(self, cohort: Dataset) -> dict[str, str]:
        """For each of the data's named structures, the model's name for it."""
        if cohort.structures and set(cohort.structures) <= set(self.structures):
            return {name: name for name in cohort.structures}
        self.check_structures(cohort)
        # If any is left, the data and the model each have just one, under two names.
        return dict(zip(cohort.structures, members(self.labels, self.structures), strict=False))

    @property
    def config(self) -> Config:
        return self.spec.config

    @property
    def profile(self) -> DataProfile:
        return self.spec.fingerprint.profile

    @property
    def outlines_at_points(self) -> bool:
        """Whether it can outline the lesion at a point of a scan."""
        return self.config.input.position == "centre" and self.spec.dims == 2

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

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

    def panels(
        self, prepared: Case | Batch, image: np.ndarray, spacing: Sequence[float]
    ) -> dict[str, PanelSamples]:
        """For one image, by structure, as bands and the reviewer take them."""
        samples = self.sample_case(prepared, **PANEL).numpy()
        return panels_in(samples, members(self.labels, self.structures), image, spacing)

    def _spacing_of(self, image: MetaTensor) -> tuple[float, ...]:
        """Its own, or else that of the training data."""
        dims, usual = image.ndim - 1, self.spec.fingerprint.spacing
        if not image.meta.get(PHYSICAL) and len(usual) == dims:
            return tuple(usual)
        return spacing_of(image.affine, dims)

    def sample_batch(
        self,
        batch: Batch,
        *,
        num_samples: int,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        representative: bool = False,
        stratified: bool = False,
        level_sets: bool = False,
    ) -> list[Tensor]:
        """Each image's (N, *S) masks. All raters share the randomness, so their samples correspond.

        `stratified` and `level_sets` are as in `SamplingNoise`, and the others as in `sample`.
        """
        count = wanted = whole_number("num_samples", num_samples, least=1)
        keys = batch.keys(seed)
        if representative:
            count = pool_size(wanted, math.prod(batch.output_size), self.network.pool_factor)
            stratified = True
        options: dict[str, Any] = {"stratified": stratified, "level_sets": level_sets}
        (raters, weights), by_rater = self.blend_for(rater), []
        for named in raters:
            drawn = extra = self._draw(batch, named, count, steps, keys, **options)
            if named.misses < 0 and not marks(drawn.flatten(0, 1)).all():
                other_keys = [(key, "spares") for key in keys]
                extra = self._draw(batch, named, max(count, _VOTES), steps, other_keys, **options)
            if named.misses:
                for row, (own, more, key) in enumerate(zip(drawn, extra, keys, strict=True)):
                    if not batch.is_marked(row):
                        with_misses(own, named.misses, more, key, stratified=stratified)
            by_rater.append(named.corrected(drawn, batch.inputs, batch.output_size, self.grid))
        classes, results = len(self.labels), []
        for row, key in enumerate(keys):
            each = [drawn[row] for drawn in by_rater]
            masks = blend_samples(each, weights, classes, key, stratified=stratified)
            masks = representative_set(masks, wanted, classes)
            results.append(batch.postprocessed(row, masks, self.postprocessing, classes))
        return results

    def segment_batch(
        self, batch: Batch, *, rater: Rater = None, steps: int | None = None, seed: int = SEED
    ) -> list[Tensor]:
        """Each image's (*S) mask: a rater's with the best expected Dice, or a blend of those."""
        (raters, weights), classes, by_rater = self.blend_for(rater), len(self.labels), []
        for named in raters:
            best, sure = [], replace(named, misses=0)
            for row, own in enumerate(self.votes(batch, named, steps, seed)):
                best.append((sure if batch.is_marked(row) else named).best_mask(own, classes))
            masks = batch_like(best, None).unsqueeze(1)
            by_rater.append(named.corrected(masks, batch.inputs, batch.output_size, self.grid))
        results = []
        for row, each in enumerate(zip(*by_rater, strict=True)):
            mask = blend_masks([own[0] for own in each], weights, classes)
            results.append(batch.postprocessed(row, mask[None], self.postprocessing, classes)[0])
        return results

    def votes(self, batch: Batch, rater: NamedRater, steps: int | None, seed: int) -> Tensor:
        """(B, N, *S) masks, not yet corrected, whose mean estimates the probabilities."""
        keys = batch.keys(seed)
        return self._draw(batch, rater, _VOTES, steps, keys, stratified=True, level_sets=True)

    def _draw(
        self,
        batch: Batch,
        rater: NamedRater,
        count: int,
        steps: int | None,
        keys: Sequence[object],
        **options: Any,
    ) -> Tensor:
        """The inferer's (B, N, *S) masks for the trained rater or panel at `rater.start`."""
        start, given = rater.start, batch.given
        if given is not None and start is not None and given.rater[start]:
            # The network has never drawn a rater from that rater's own mask.
            given = replace(given, rater=torch.zeros_like(given.rater))
        prompt = None if start is None else torch.eye(self.network.options.num_raters)[start]
        # A correction works on the model's grid, and then moves the mask to the image's own.
        size = batch.working_size if rater.is_corrected else batch.output_size
        options |= {"output_size": size, "given": given, "encoded": self._encoded(batch)}
        options["clicks"] = batch.working_clicks()
        if self.config.diffusion.fitted_windows:
            options["level_sets"] = False
        steps = self.steps_or_default(steps)
        inferer = self.inferer.replace(num_samples=count, steps=steps, representative=False)
        return inferer(batch.inputs, self.network, prompt, keys=keys, **options)

    def sample_case(self, case: Case | Batch, **options: Any) -> Tensor:
        """`sample_batch` for one image."""
        return self.sample_batch(self.prepare(case), **options)[0]

    def segment_case(self, case: Case | Batch, **options: Any) -> Tensor:
        """`segment_batch` for one image."""
        return self.segment_batch(self.prepare(case), **options)[0]

    def presence(self, batch: Batch) -> list[float]:
        """For each slice, how likely a lesion is at its centre. It needs `network.spotter`."""
        return self._encoded(batch).presence()

    def prepare(
        self, source: Case | MetaTensor | Batch, *, own_noise: bool = True, prior: Any = None
    ) -> Batch:
        """A batch of one, which is encoded only once however often it is sampled.

        Args:
            own_noise: Without it, the seed alone decides the draws, and not the pixels too.
        """
        if isinstance(source, Batch):
            return source
        batch = Batch.of_one(source, self.preprocessing, prior)
        if own_noise:
            batch.identities = [(self.inferer.digest(batch.inputs[0]), 0)]
        return batch

    def with_given(self, image: Batch, mask: Tensor, given_by: str | None) -> Batch:
        """A batch of one, with the (*S) classes that someone drew on it."""
        # To the network, an adapted rater is a stranger.
        weights, known = rater_weights(given_by, self.raters, self.path), len(self.trained_raters)
        rater = torch.zeros(known) if weights is None else weights[:known]
        masks = resample_masks(mask[None], image.working_size)
        return replace(image, given=GivenMasks(masks, rater))

    def with_clicks(self, image: Batch, clicks: Tensor) -> Batch:
        """A batch of one, with (*S) classes that are known, and -1 elsewhere."""
        if clicks.shape != image.output_size:
            cause = "the preprocessing turns or crops the images, so clicks have no place on them."
            raise DiffosegError(cause, "Use the model's own preprocessing.", self.path)
        return replace(image, clicks=clicks[None], reused=True)

    def batched_cases(
        self, entries: Iterable[CaseFiles]
    ) -> Iterator[tuple[list[tuple[CaseFiles, Case]], Batch]]:
        """Batches, each with the cases in it."""
        read: deque[tuple[CaseFiles, Case]] = deque()

        def prepared(entry: CaseFiles) -> Batch:
            read.append((entry, entry.load()))
            return self.prepare(read[-1][1])

        for batch in self._batched(map(prepared, entries)):
            yield [read.popleft() for _ in batch.items], batch

    def steps_or_default(self, steps: int | None) -> int:
        own = self.config.diffusion.steps
        steps = (self.inferer.steps or own) if steps is None else steps
        steps = whole_number("steps", steps, least=1)
        if steps not in (1, own) and not self.network.diffuses:
            cause = f"steps is {steps}, but the {self.config.network.kind} network takes no steps."
            raise DiffosegError(cause, "Leave steps out.", self.path)
        return steps

    def blend_for(self, rater: Rater) -> tuple[list[NamedRater], list[float]]:
        """Whom to draw, and their positive weights that sum to 1."""
        if (weights := rater_weights(rater, self.raters, self.path)) is None:
            return [NamedRater(None)], [1.0]
        pairs = zip(self.named_raters.values(), weights.tolist(), strict=True)
        return [named for named, weight in pairs if weight], list(filter(None, weights.tolist()))

    def check_takes_given(self) -> None:
        if not self.trained_raters or not self.network.options.given:
            raise DiffosegError(
                "this model has not learnt to draw from a given mask.",
                "With the default method and cases that two raters read, run `diffoseg train DATA "
                "--init MODEL --stage 2 --set prompts.given=true --out NEW`.",
                self.path,
            )

    def _encoded(self, batch: Batch) -> EncodedImages:
        if batch.encoded is None and batch.clicks is not None:
            self._share_encoding(batch)
        batch.encoded = batch.encoded or self.inferer.encoded(batch.inputs, self.network)
        batch.encoded.keep = batch.reused
        batch.encoded.fitted = self.config.diffusion.fitted_windows
        return batch.encoded

    def _share_encoding(self, batch: Batch) -> None:
        """Clicks come call by call, so the last images that had any stay encoded."""
        state = weights_digest(self.network), self.network, self.device, vars(self.inferer).copy()
        last = self._clicked[1] if self._clicked and self._clicked[0] == state else None
        if last is None or not torch.equal(last.images, batch.inputs):
            last = self.inferer.encoded(batch.inputs, self.network)
        self._clicked, batch.encoded, batch.inputs = (state, last), last, last.images

    def _batched(self, images: Iterable[Batch]) -> Iterator[Batch]:
        return batched(images, _BATCH_PIXELS * batch_factor(self.device))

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
