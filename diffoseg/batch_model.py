"""A trained model's parts, and how it draws the masks of a batch.

A batch moves in a line: preprocessing, network and inferer, a rater's correction, postprocessing.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.batches import Batch, Transform, batched
from diffoseg.bundle import pipeline
from diffoseg.bundle.patients import Patients
from diffoseg.bundle.record import Calibration, OutlineCalibration, weights_digest
from diffoseg.bundle.spec import ModelSpec
from diffoseg.calibrations import OutlineCalibrations
from diffoseg.config import Config
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.profiles import DataProfile
from diffoseg.inferers.diffusion import CategoricalDiffusionInferer, batch_like
from diffoseg.inferers.representative import pool_size, representative_set
from diffoseg.inferers.windows import EncodedImages, GivenMasks
from diffoseg.io.regions import members
from diffoseg.named_raters.blending import Rater, blend_masks, blend_samples, rater_weights
from diffoseg.named_raters.correction import WorkingGrid
from diffoseg.named_raters.rater import NamedRater, marks, with_misses
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.panel import PANEL, PanelSamples, panels_in
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import batch_factor
from diffoseg.utils.errors import DiffosegError, whole_number

# How many masks vote on a best mask.
_VOTES = 16
_BATCH_PIXELS = 2**20


class BatchModel:
    """What `Model` and the commands draw with. It takes cases and batches, and no loose tensors."""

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

    def panels(
        self, prepared: Case | Batch, image: np.ndarray, spacing: Sequence[float]
    ) -> dict[str, PanelSamples]:
        """For one image, by structure, as bands and the reviewer take them."""
        samples = self.sample_case(prepared, **PANEL).numpy()
        return panels_in(samples, members(self.labels, self.structures), image, spacing)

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
