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

from diffoseg.diffusion.process import most_likely
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.inferers.plain import PlainDenoiser
from diffoseg.inferers.representative import pool_size, representative_set
from diffoseg.inferers.sampling import Drawn, Sampler, groups_of
from diffoseg.inferers.tiling import labels_on_own_grid
from diffoseg.inferers.windows import ReferenceMask, WindowCache, WindowFinder, Windows
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.networks.fast.network import FastNetwork
from diffoseg.utils.boxes import intersection, relative
from diffoseg.utils.defaults import NUM_SAMPLES
from diffoseg.utils.devices import advising_on_memory
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import checked_arguments


class KeyForEach(tuple):
    """As the inferer's `key`: one for each image of the batch."""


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
        image_channels: How many of the input's channels are the image, if positions follow them.
    """

    # Leave out the local noise and the denoiser, where the network can.
    _level_sets = False
    # Without it, each window has its own size and its own calls, as `diffusion.sampler` says.
    _batched = True
    # Set on a copy that only ever sees one batch of images.
    _cache: WindowCache | None = None
    _encoded: tuple[Tensor, Tensor] | None = None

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
        centred: bool = False,
        image_channels: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.scheduler, self.num_samples, self.steps = scheduler, num_samples, steps
        self.seed, self.representative = seed, representative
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
        key: object = None,
        stratified: bool = False,
        reference: ReferenceMask | None = None,
    ) -> Tensor:
        """Images (B, C, *S) -> uint8 classes (B, N, *S).

        Args:
            network: One of diffoseg's, or any that maps (cat([noisy, image], 1), timesteps) to
                logits, and takes `rater` third if that is given. It runs in evaluation mode.
            rater: Weights over the raters, (B, M) or (M,). None asks for the panel.
            output_size: Give the masks at this size, cut from resampled probabilities.
            key: Decides all randomness, in place of the seed and the image.
            stratified: Take evenly spaced latent quantiles, which estimates averages better.
            reference: A mask that one rater drew, for a batch of one.
        """
        images = torch.as_tensor(inputs).as_subclass(Tensor)
        model = self._checked(images, network, rater)
        size = tuple(output_size or images.shape[2:])
        if not isinstance(key, KeyForEach):
            key = KeyForEach(self._keys(images) if key is None else [key] * len(images))
        count = self.num_samples
        if self.representative:
            count, stratified = pool_size(count, math.prod(size), model.pool_factor), True
        with _evaluating(network):
            masks = self._draw(model, images, rater, key, (count, *size), stratified, reference)
        if self.representative:
            chosen = [representative_set(pool, self.num_samples, model) for pool in masks]
            return batch_like(chosen, inputs)
        return batch_like(masks, inputs)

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

    def _checked(self, images: Tensor, network: Any, rater: Tensor | None) -> MultiRaterNetwork:
        if images.ndim not in (4, 5) or images.numel() == 0:
            cause = f"the images have the shape {tuple(images.shape)}."
            raise DiffosegError(cause, "Pass (batch, channels, *spatial).")
        if rater is not None and not (
            isinstance(rater, Tensor) and rater.shape[:-1] in ((), (1,), images.shape[:1])
        ):
            raise DiffosegError(
                f"rater is {rater!r}.", "Pass a tensor of weights over the raters: (B, M) or (M,)."
            )
        if not isinstance(network, MultiRaterNetwork):
            return PlainDenoiser(network, self.scheduler, images)
        if rater is not None and network.prompt_block is None:
            raise DiffosegError("the network has no prompt block.", "Leave the rater out.")
        wanted = (network.options.in_channels, network.num_classes)
        if (images.shape[1], self.scheduler.num_classes) != wanted:
            raise DiffosegError(
                f"the images have {images.shape[1]} channel(s) and the scheduler "
                f"{self.scheduler.num_classes} classes, but the network has {wanted[0]} and "
                f"{wanted[1]}.",
                "Use the preprocessing and the scheduler of the network's own bundle.",
            )
        return network

    def _draw(
        self,
        network: MultiRaterNetwork,
        images: Tensor,
        rater: Tensor | None,
        keys: Sequence[object],
        shape: tuple[int, ...],
        stratified: bool,
        reference: ReferenceMask | None,
    ) -> Tensor:
        """(B, C, *S) -> (B, *shape) on the CPU. A 2-D network takes a volume by slices."""
        working, own = images.shape[-network.dims :], shape[-network.dims :]
        planes = images.reshape(*images.shape[:2], -1, *working)
        rater = None if rater is None else rater.float().expand(len(images), -1)
        first = None if rater is None else rater[0]
        # A scheduler of the user's own may draw its noise in any way.
        batched = isinstance(network, FastNetwork) and (
            network.options.local
            or (self._batched and type(self.scheduler) is CategoricalScheduler)
        )
        finder = WindowFinder(
            network, planes, self.patch_size, self.centred, batched, self._batched, reference, first
        )
        finder.encoded = self._encoded
        # A local latent is the same in every tile, so tiles need no rater to hold them together.
        in_parts = planes.shape[2] > 1 or (len(finder.tiles) > 1 and not network.options.local)
        by_rater = reference is None and (network.panel_is_raters or (in_parts and not stratified))
        prompts = [None] * len(images) if rater is None else rater.numpy(force=True)
        groups = [
            groups_of(network, key, prompt, shape[0], stratified=stratified, by_rater=by_rater)
            for key, prompt in zip(keys, prompts, strict=True)
        ]
        steps = self.steps or self.scheduler.default_steps
        sampler = Sampler(
            network, self.scheduler, steps, groups, stratified, self._level_sets, batched
        )
        device = next(network.parameters(), images).device
        fix = "Lower the number of samples, or give --device cpu."
        with advising_on_memory(device, fix), torch.inference_mode():
            # NumPy's zeros take no memory until written, and most of a volume never is.
            masks = np.zeros((len(images), shape[0], planes.shape[2], *own), np.uint8)
            cache = self._cache if reference is None else None
            for windows in cache.through(finder) if cache else finder:
                for drawn in sampler(windows):
                    _paint(masks, windows, drawn, working)
        # Wrapped anew, because a caller could not change a tensor made in inference mode.
        return torch.from_numpy(masks.reshape(len(images), *shape))


def _paint(masks: np.ndarray, windows: Windows, drawn: Drawn, working: Sequence[int]) -> None:
    """Write the most likely labels into (B, N, planes, *S), which may be another grid."""
    own, probabilities = masks.shape[3:], drawn.probabilities
    resampled = own != tuple(working)
    labels = np.empty(0) if resampled else most_likely(probabilities).byte().cpu().numpy()
    for row in np.unique(drawn.windows).tolist():
        part, region = windows.parts[row], windows.regions[row]
        which, box = np.flatnonzero(drawn.windows == row), intersection(region.box, part.tile) or ()
        if resampled:
            chosen = probabilities[which]
            if region.own is not None:
                chosen[:, 1:] *= torch.from_numpy(region.own).to(chosen.device)
            box, moved = labels_on_own_grid(chosen, region.box, box, working, own)
            found = moved.cpu().numpy()
        else:
            found = labels[which] if region.own is None else labels[which] * region.own
            found = found[:, *relative(box, region.box)]
        for sample, mask in zip(drawn.samples[which].tolist(), found, strict=True):
            target = masks[part.image, sample, part.plane][box]
            np.maximum(target, mask, out=target)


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
