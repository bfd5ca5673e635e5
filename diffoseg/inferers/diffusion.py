"""The inferer: masks for each image of a batch, by slice and by tile, where a lesion can be."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.inferers.chain import deterministic_chain, reverse_chain
from diffoseg.inferers.plain import PlainDenoiser
from diffoseg.inferers.representative import representative_set
from diffoseg.inferers.tiling import labels_on_own_grid, tiles
from diffoseg.inferers.windows import ReferenceMask, Window, batch_of, find_window
from diffoseg.networks.base import MultiRaterNetwork, SamplingNoise
from diffoseg.networks.local import LocalFastNetwork
from diffoseg.utils.boxes import intersection
from diffoseg.utils.defaults import NUM_SAMPLES
from diffoseg.utils.devices import advising_on_memory
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.local_noise import LocalNoise
from diffoseg.utils.rng import seeded, uniform
from diffoseg.utils.settings import checked_arguments


@dataclass(frozen=True)
class _Request:
    """What to draw on one image. `key` decides all randomness."""

    prompt: Tensor | None
    key: object
    output_size: tuple[int, ...]
    reference: ReferenceMask | None


@dataclass(frozen=True)
class _Group:
    """The numbers of samples that share a prompt, with the latent quantile of each."""

    samples: Tensor
    prompt: Tensor | None
    quantiles: Tensor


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

    # Cut the vote at each quantile, with no local noise. Only for networks with a local latent.
    _level_sets = False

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
        keys = self._keys(images) if key is None else [key] * len(images)
        prompts = [None] * len(images) if rater is None else rater.float().expand(len(images), -1)
        masks = []
        with _evaluating(network):
            for image, prompt, own_key in zip(images, prompts, keys, strict=True):
                draw = partial(self._draw, model, image, _Request(prompt, own_key, size, reference))
                if self.representative:
                    masks.append(representative_set(draw, self.num_samples, size, model))
                else:
                    masks.append(draw(self.num_samples, stratified))
        return batch_like(masks, inputs)

    def digest(self, image: Tensor) -> bytes:
        """Seeding by a (C, *S) image keeps draws independent across cases, however batched."""
        pixels = image[: self.image_channels].detach().float().cpu().contiguous().numpy()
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
        image: Tensor,
        request: _Request,
        count: int,
        stratified: bool,
    ) -> Tensor:
        """(C, *S) -> (N, *output_size) on the CPU. A 2-D network takes a volume by slices."""
        working, own = image.shape[-network.dims :], request.output_size[-network.dims :]
        planes = image.reshape(len(image), -1, *working).unbind(1)
        whole = tuple(slice(0, length) for length in working)
        parts = list(tiles(working)) if network.tiled else [(whole, whole)]
        groups = _groups(network, request, count, stratified, parts=len(planes) * len(parts))
        steps = self.steps or self.scheduler.default_steps
        alpha_bars = self.scheduler.sampling_alpha_bars(steps)
        device = next(network.parameters(), image).device
        fix = "Lower the number of samples, or give --device cpu."
        with advising_on_memory(device, fix), torch.inference_mode():
            # NumPy's zeros take no memory until written, and most of a volume never is.
            drawn = np.zeros((count, len(planes), *own), np.uint8)
            masks = torch.from_numpy(drawn)
            for (index, plane), (tile, seen) in product(enumerate(planes), parts):
                if (known := request.reference) is not None:
                    known = replace(known, mask=known.mask.reshape(-1, *working)[index])
                window = find_window(
                    network,
                    plane,
                    seen,
                    request.prompt,
                    known,
                    self.patch_size,
                    centred=self.centred,
                )
                if window is None or (kept := intersection(window.box, tile)) is None:
                    continue
                for samples, probabilities in self._sample_window(
                    network, window, groups, alpha_bars, request.key, stratified
                ):
                    box, labels = labels_on_own_grid(probabilities, window.box, kept, working, own)
                    masks[:, index][:, *box][samples] = labels.cpu()
        # Wrapped anew, because a caller could not change a tensor made in inference mode.
        return torch.from_numpy(drawn).view(count, *request.output_size)

    def _sample_window(
        self,
        network: MultiRaterNetwork,
        window: Window,
        groups: list[_Group],
        alpha_bars: list[float],
        key: object,
        stratified: bool,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the numbers of samples that may not be empty with their p(x_0), a few at once."""
        features, device = window.features, window.features.device
        # Every part starts from the same key. Parts of one shape then share their noise, which is
        # what holds the slices of a sample together for a network that ignores the quantiles.
        generator = seeded(key, "noise", device=device)
        # Level sets hold no hidden maps, and share the prompt block's work.
        pixels = network.pixels_at_once * (8 if self._level_sets else 1)
        at_once = max(pixels // math.prod(features.shape[2:]), 1)
        for group in groups:
            prompt = batch_of(group.prompt, features)
            marked = (
                group.quantiles >= network.empty_probability(features, prompt).cpu()
            ).nonzero()
            for some in marked[:, 0].split(at_once) if len(marked) else ():
                quantiles = group.quantiles[some].to(device)
                local = LocalNoise(key, group.samples[some].tolist(), window.box, device)
                if isinstance(network, LocalFastNetwork) and not self._level_sets:
                    start, denoise = network.chain_start(features, prompt, quantiles, local)
                    probabilities = deterministic_chain(denoise, start, alpha_bars)
                elif network.diffuses and not network.options.local:
                    probabilities = reverse_chain(
                        network.denoiser(features, prompt, quantiles),
                        (len(some), *features.shape[2:]),
                        self.scheduler,
                        alpha_bars,
                        generator=generator,
                        device=device,
                    )
                else:
                    noise = SamplingNoise(
                        quantiles, generator, stratified, None if self._level_sets else local
                    )
                    probabilities = network.sample(features, prompt, noise)
                    _check_sampled(probabilities, network, len(some), features)
                yield group.samples[some], probabilities


def _check_sampled(drawn: Any, network: MultiRaterNetwork, count: int, features: Tensor) -> None:
    """One mask would otherwise be broadcast to all the samples."""
    wanted = (count, network.num_classes, *features.shape[2:])
    if (got := tuple(getattr(drawn, "shape", ()))) != wanted:
        raise DiffosegError(
            f"{type(network).__name__}.sample returned {got}, but {wanted} was expected.",
            "Return (B * N, K, *S) probabilities, with N = len(noise.quantiles).",
        )


def batch_like(masks: Sequence[Tensor], images: Any) -> Tensor:
    """Each image's masks as one batch, on the images' device and with their place in space."""
    batch = masks[0].unsqueeze(0) if len(masks) == 1 else torch.stack(list(masks))
    if not isinstance(images, Tensor):
        return batch
    batch, space = batch.to(images.device), images.shape[2:]
    if isinstance(images, MetaTensor) and batch.shape[-len(space) :] == space:
        return MetaTensor(batch).copy_meta_from(images)
    return batch


def _groups(
    network: MultiRaterNetwork, request: _Request, count: int, stratified: bool, *, parts: int
) -> list[_Group]:
    """Fix each sample's rater and quantile before any part is drawn, so that it is of one piece.

    Parts drawn independently would average out, and understate the spread of the volume.
    """
    samples = torch.arange(count)
    if stratified:
        quantiles = (samples + 0.5) / count
    else:
        quantiles, uniforms = uniform((2, count), seeded(request.key, "habits"), samples.device)
    has_one = request.prompt is not None or request.reference is not None
    by_rater = network.panel_is_raters or (parts > 1 and not stratified)
    if has_one or not by_rater or network.prompt_block is None:
        return [_Group(samples, request.prompt, quantiles)]
    prompts = torch.eye(network.options.num_raters)
    rater = ((quantiles if stratified else uniforms) * len(prompts)).long()
    return [
        _Group(samples[rater == m], prompts[m], quantiles[rater == m])
        for m in rater.unique().tolist()
    ]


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
