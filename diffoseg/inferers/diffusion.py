"""The inferer: masks for each image of a batch, by slice and by tile, where a lesion can be."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from diffoseg.diffusion.chain import reverse_chain
from diffoseg.diffusion.noise import OneImageOnlyError, SamplingNoise
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.inferers.batching import SampleGroup, WindowBatch, sample_groups, window_batches
from diffoseg.inferers.representative import pool_size, representative_set
from diffoseg.inferers.windows import EncodedImages, GivenMasks
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions
from diffoseg.utils.defaults import NUM_SAMPLES
from diffoseg.utils.devices import advising_on_memory, batch_factor
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import checked_arguments

_LEAST = 1e-30


class CategoricalDiffusionInferer(Inferer):
    """Draws `num_samples` masks for each image, by running the scheduler's reverse chain.

    Args:
        steps: Calls of the network for each mask. By default the scheduler's own number.
        seed: With one, an image's masks depend on that image and the seed alone. Without, they
            follow PyTorch's global random state.
        representative: Choose a set that covers the range evenly, from a larger pool.
        patch_size: What one of diffoseg's networks was trained on. A backbone that normalises
            each image by itself then encodes through a sliding window of this size.
        centred: The lesion is at the image's centre, so look at a patch of the middle first.
            Unless it is given, it is off, or in a run's validation as the run has it.
        image_channels: How many of the input's channels are the image, if positions follow them.
        views: Average the features of eight flips and turns, for a network that trained on those.

    Example:
        >>> import torch
        >>> def network(inputs, timesteps):  # Marks the image's bright pixels, whatever the noise.
        ...     return torch.cat([-inputs[:, 2:], inputs[:, 2:]], 1)
        >>> scheduler = diffoseg.diffusion.CategoricalScheduler(num_classes=2)
        >>> inferer = diffoseg.inferers.CategoricalDiffusionInferer(scheduler, 3, steps=4, seed=0)
        >>> inferer(torch.tensor([[[[-9.0, 9.0]]]]), network).tolist()
        [[[[0, 1]], [[0, 1]], [[0, 1]]]]
    """

    @checked_arguments
    def __init__(
        self,
        scheduler: CategoricalScheduler,
        num_samples: PositiveInt = NUM_SAMPLES,
        steps: PositiveInt | None = None,
        *,
        seed: NonNegativeInt | None = None,
        representative: bool = False,
        patch_size: tuple[PositiveInt, ...] | None = None,
        centred: bool | None = None,
        image_channels: PositiveInt | None = None,
        views: bool = False,
    ) -> None:
        super().__init__()
        self.scheduler, self.num_samples, self.steps = scheduler, num_samples, steps
        self.seed, self.representative, self.views = seed, representative, views
        self.patch_size, self.centred, self.image_channels = patch_size, centred, image_channels

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some of the constructor's arguments."""
        changed = copy.copy(self)
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed

    def __call__(
        self,
        inputs: Tensor,
        network: Callable[..., Tensor],
        rater: Tensor | None = None,
        *,
        output_size: Sequence[int] | None = None,
        keys: Sequence[object] | None = None,
        stratified: bool = False,
        level_sets: bool = False,
        given: GivenMasks | None = None,
        clicks: Tensor | None = None,
        encoded: EncodedImages | None = None,
    ) -> Tensor:
        """Images (B, C, *S) -> uint8 classes (B, N, *S).

        Args:
            network: One of diffoseg's, or any that maps (cat([noisy, image], 1), timesteps) to
                logits, and takes `rater` third if that is given. It runs in evaluation mode.
            rater: Weights over the raters, (B, M) or (M,). None asks for the panel.
            output_size: Give the masks at this size, cut from resampled probabilities.
            keys: For each image, what decides its randomness in place of the seed and its pixels.
            stratified, level_sets: As in `SamplingNoise`. Both estimate averages better.
            given: Masks that one rater drew on these images.
            clicks: (B, *S) classes that the masks must have, and -1 where they are unknown.
            encoded: From `self.encoded`, if these same `inputs` are sampled more than once.
        """
        if encoded is None or encoded.images is not inputs or encoded.network is not network:
            encoded = self.encoded(torch.as_tensor(inputs).as_subclass(Tensor), network)
        model, images = encoded.network, encoded.images
        if rater is not None and model is network and model.prompt_block is None:
            raise DiffosegError("the network has no prompt block.", "Leave the rater out.")
        prompt = None if rater is None else _for_each_image(rater, len(images))
        size, count = tuple(output_size or images.shape[2:]), self.num_samples
        if self.representative:
            count, stratified = pool_size(count, math.prod(size), model.pool_factor), True
        keys = keys or list(self._keys(images))
        groups = _groups(encoded, keys, prompt, count, stratified, given is not None)
        levels = self.scheduler.sampling_alpha_bars(self.steps or self.scheduler.default_steps)
        noise: dict[str, Any] = {"scheduler": self.scheduler, "alpha_bars": levels}
        noise |= {"stratified": stratified, "level_sets": level_sets}
        most_pixels = model.pixels_at_once * batch_factor(encoded.device)
        known = None
        if clicks is not None:
            known = clicks.numpy(force=True).reshape(len(images), -1, *encoded.shape)
        fix = "Lower the number of samples, or give --device cpu."
        with _evaluating(network), advising_on_memory(encoded.device, fix), torch.inference_mode():
            # NumPy's zeros take no memory until written, and most of a volume never is.
            shape = (len(images), count, encoded.planes.shape[2], *size[-model.dims :])
            painted = np.zeros(shape, np.uint8)
            for found in encoded.windows(given, prompt, known):
                for batch in window_batches(*found, groups, most_pixels, known, **noise):
                    try:
                        drawn = model.sample(batch.features, batch.prompt, batch.noise)
                    except OneImageOnlyError:
                        drawn = torch.cat([model.sample(*one) for one in batch.one_by_one()])
                    _check_sampled(drawn, model, batch)
                    if batch.noise.clicked():
                        drawn = batch.noise.obeyed(drawn.clamp_min(_LEAST).log()).softmax(1)
                    batch.paint(drawn, painted, encoded.shape)
                    del batch, drawn  # Before the next ones are made.
        # Wrapped only now, because a caller could not change a tensor made in inference mode.
        masks = torch.from_numpy(painted.reshape(len(images), count, *size))
        if self.representative:
            sets = [representative_set(pool, self.num_samples, model.num_classes) for pool in masks]
            return batch_like(sets, inputs)
        return batch_like(masks, inputs)

    def encoded(self, images: Tensor, network: Callable[..., Tensor]) -> EncodedImages:
        """(B, C, *S) images, which `network` encodes when they are first sampled."""
        if images.ndim not in (4, 5) or images.numel() == 0:
            cause = f"the images have the shape {tuple(images.shape)}."
            raise DiffosegError(cause, "Pass (batch, channels, *spatial).")
        if not isinstance(network, MultiRaterNetwork):
            network = PlainDenoiser(network, self.scheduler, images)
        wanted = (network.options.in_channels, network.num_classes)
        if (images.shape[1], self.scheduler.num_classes) != wanted:
            raise DiffosegError(
                f"the images have {images.shape[1]} channel(s) and the scheduler "
                f"{self.scheduler.num_classes} classes, but the network has {wanted[0]} and "
                f"{wanted[1]}.",
                "Use the preprocessing and the scheduler of the network's own bundle.",
            )
        return EncodedImages(network, images, self.patch_size, bool(self.centred), self.views)

    def digest(self, image: Tensor) -> bytes:
        """Seeding by a (C, *S) image keeps draws independent across cases, however batched."""
        pixels = np.ascontiguousarray(image.float().numpy(force=True)[: self.image_channels])
        return hashlib.blake2b(pixels.data, digest_size=16).digest()

    def _keys(self, images: Tensor) -> Iterator[object]:
        copies: Counter[bytes] = Counter()
        for image in images:
            if self.seed is None:
                yield int(torch.randint(2**62, ()))
            else:
                digest = self.digest(image)
                yield self.seed, digest, copies[digest]
                copies[digest] += 1


def _for_each_image(rater: object, count: int) -> Tensor:
    if not isinstance(rater, Tensor) or rater.shape[:-1] not in ((), (1,), (count,)):
        fix = "Pass a tensor of weights over the raters: (B, M) or (M,)."
        raise DiffosegError(f"rater is {rater!r}.", fix)
    return rater.float().expand(count, -1)


def _groups(
    encoded: EncodedImages,
    keys: Sequence[object],
    prompt: Tensor | None,
    count: int,
    stratified: bool,
    given: bool,
) -> list[list[SampleGroup]]:
    """Those of each image. A sample that is drawn in parts keeps to one rater throughout."""
    network = encoded.network
    # A local latent is the same in every tile, so tiles need no rater to hold them together.
    in_parts = encoded.planes.shape[2] > 1 or (len(encoded.tiles) > 1 and not network.options.local)
    by_rater = not given and (network.panel_is_raters or (in_parts and not stratified))
    raters = network.options.num_raters if by_rater and network.prompt_block is not None else 0
    prompts = [None] * len(encoded.images) if prompt is None else prompt.numpy(force=True)
    return [
        sample_groups(key, own, count, stratified=stratified, raters=raters)
        for key, own in zip(keys, prompts, strict=True)
    ]


def _check_sampled(drawn: object, network: MultiRaterNetwork, batch: WindowBatch) -> None:
    """One mask would otherwise be broadcast to all the samples."""
    count = batch.noise.rater_quantiles.numel()
    wanted = (count, network.num_classes, *batch.features.shape[2:])
    if (got := tuple(getattr(drawn, "shape", ()))) != wanted:
        raise DiffosegError(
            f"{type(network).__name__}.sample returned {got}, but {wanted} was expected.",
            "Return (B * N, K, *S) probabilities, with N = noise.count.",
        )


def batch_like(masks: Sequence[Tensor] | Tensor, images: Any) -> Tensor:
    """Each image's masks as one batch, on the images' device and with their place in space."""
    batch = masks
    if not isinstance(batch, Tensor):
        batch = masks[0].unsqueeze(0) if len(masks) == 1 else torch.stack(list(masks))
    if not isinstance(images, Tensor):
        return batch
    batch, space = batch.to(images.device), images.shape[2:]
    if isinstance(images, MetaTensor) and batch.shape[-len(space) :] == space:
        return MetaTensor(batch).copy_meta_from(images)
    return batch


@contextmanager
def _evaluating(network: object) -> Iterator[None]:
    """MONAI's `eval_mode` would leave a frozen part in training mode afterwards."""
    training = []
    if isinstance(network, nn.Module) and network.training:
        training = [module for module in network.modules() if module.training]
        network.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class PlainDenoiser(MultiRaterNetwork):
    """Any network(cat([noisy, image]), timesteps). It may see any distance, so it is not tiled."""

    pixels_at_once = 2**18
    diffuses = True
    tiled = False

    def __init__(
        self, network: Callable[..., Tensor], scheduler: CategoricalScheduler, inputs: Tensor
    ) -> None:
        sizes = {"spatial_dims": inputs.ndim - 2, "in_channels": inputs.shape[1], "num_raters": 0}
        super().__init__(NetworkOptions(**sizes, num_classes=scheduler.num_classes))
        self.network, self.scheduler = network, scheduler

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        images = features.repeat_interleave(noise.count, 0)
        rater = () if prompt is None else (prompt.repeat_interleave(noise.count, 0),)

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            timesteps = self.scheduler.timesteps_at(alpha_bar).round().long().clamp_min(0)
            logits = self.network(torch.cat([noisy, images], 1), timesteps, *rater)
            if (shape := getattr(logits, "shape", None)) != noisy.shape:
                got = type(logits).__name__ if shape is None else tuple(shape)
                raise DiffosegError(
                    f"the network returned {got}, but {tuple(noisy.shape)} was expected.",
                    "network(cat([noisy, image], 1), timesteps) must give a logit for each class.",
                )
            return logits.as_subclass(Tensor)

        return reverse_chain(denoise, noise)
