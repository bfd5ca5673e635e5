"""The default network: the image is encoded once, and each step costs little.

From the encoding come J readings of the image, each a soft mask p_j with a prior share pi_j.
A step weighs them against the noisy mask by Bayes' rule,

    r_j ~ pi_j * exp(kappa * <p_j, onehot(x_a)>),    kappa = log(1 + a K / (1 - a)),

which is exact for hard readings and needs no learning at any lesion size. Three small
convolutions then correct sum_j r_j p_j locally.
"""

import torch
from einops import rearrange
from torch import Tensor, nn

from diffoseg.diffusion.losses import cross_entropy
from diffoseg.diffusion.process import one_hot
from diffoseg.draws import pick
from diffoseg.networks.base import Denoiser, DiffusionNetwork
from diffoseg.networks.encoder import LEVELS, Encoder
from diffoseg.networks.layers import conv, halve, over_space, pool_where, resize, zeroed
from diffoseg.networks.prompts import SmallPromptBlock

_CANDIDATE_VOTE = 0.02
_LOCAL_WIDTH = 16
_SHARPNESS = 2.0
_SHARE_LOSS_WEIGHT = 0.01
_TINY = 1e-7


def _with_background(foreground_logits: Tensor) -> Tensor:
    """The background's logit is fixed at zero, so networks give K - 1 channels."""
    return torch.cat([torch.zeros_like(foreground_logits[:, :1]), foreground_logits], 1)


def _foreground_shares(logits: Tensor) -> Tensor:
    """(B, K - 1, ...) logits -> probabilities of the same classes."""
    return logits.sigmoid() if logits.shape[1] == 1 else _with_background(logits).softmax(1)[:, 1:]


class FastNetwork(DiffusionNetwork):
    size_multiple = 2 ** (LEVELS - 1)

    def __init__(
        self, dims: int, in_channels: int, num_classes: int, *, width: int, readings: int
    ) -> None:
        super().__init__()
        self.dims, self.width, self.readings = dims, width, readings
        lesions = num_classes - 1
        self.encoder = Encoder(dims, in_channels, width)
        self.vote = conv(dims, width, lesions, 1)
        nn.init.constant_(self.vote.get_parameter("bias"), -3.0)
        # Readings start as evenly spaced level sets of the vote, which is already a good sampler.
        self.cuts = nn.Parameter(torch.logit((torch.arange(readings) + 0.5) / readings))
        self.departures = zeroed(conv(dims, width, readings * lesions, 1))
        self.shares = nn.Sequential(
            nn.Linear(width + 1, 64), nn.SiLU(), zeroed(nn.Linear(64, readings))
        )
        self.local_image = conv(dims, width, _LOCAL_WIDTH, 1)
        self.local_level = nn.Linear(2, _LOCAL_WIDTH)
        self.local_mask = conv(dims, 2 * lesions, _LOCAL_WIDTH)
        self.local = nn.Sequential(
            nn.ReLU(),
            conv(dims, _LOCAL_WIDTH, _LOCAL_WIDTH, dilation=2),
            nn.ReLU(),
            zeroed(conv(dims, _LOCAL_WIDTH, lesions)),
        )
        self.prompt_block = None

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = SmallPromptBlock(self.dims, self.width, num_raters, self.readings)

    def encode(self, image: Tensor) -> Tensor:
        return self.encoder(image)

    def candidates(self, features: Tensor) -> Tensor:
        return self._lesion_vote(features)[:, 0] > _CANDIDATE_VOTE

    def _lesion_vote(self, features: Tensor) -> Tensor:
        return _foreground_shares(self.vote(features).float().detach()).sum(1, keepdim=True)

    def bind(
        self, features: Tensor, prompt: Tensor | None = None, leaning: Tensor | None = None
    ) -> Denoiser:
        lesion = self._lesion_vote(features)
        size = lesion.flatten(1).sum(1, keepdim=True).log1p() / 4
        share_logits = self.shares(torch.cat([pool_where(features, lesion), size], 1))
        if prompt is not None and self.prompt_block is not None:
            features, shift = self.prompt_block(features, lesion, prompt)
            share_logits = share_logits + shift
        return _FastDenoiser(self, features, share_logits.float().log_softmax(1), leaning)


class _FastDenoiser(Denoiser):
    def __init__(
        self, network: FastNetwork, features: Tensor, log_shares: Tensor, leaning: Tensor | None
    ) -> None:
        self.network = network
        self.log_shares = log_shares
        self.vote_logits = network.vote(features).float()
        departures = rearrange(
            network.departures(features).float(), "b (k j) ... -> b k j (...)", j=network.readings
        )
        level_sets = self.vote_logits.flatten(2).unsqueeze(2) + network.cuts.unsqueeze(1)
        readings = _foreground_shares(_SHARPNESS * level_sets + departures)
        self.readings = rearrange(readings, "b k j p -> b j (k p)").contiguous()
        self.local_image = network.local_image(halve(features))
        self.pinned = None if leaning is None else self._readings_at(leaning)

    def _readings_at(self, leaning: Tensor) -> Tensor:
        """(B, N, J) one-hot: the reading at each quantile of area. Shares are kept exactly."""
        by_area = self.readings.sum(2).argsort(1)
        shares = self.log_shares.exp().gather(1, by_area)
        chosen = by_area.gather(1, pick(shares.unsqueeze(1), leaning.unsqueeze(0), dim=2))
        return nn.functional.one_hot(chosen, self.network.readings).float()

    def __call__(self, x_a: Tensor, alpha_bar: Tensor) -> Tensor:
        batch, count, *space = x_a.shape
        num_classes = self.vote_logits.shape[1] + 1
        observed = one_hot(x_a.flatten(0, 1), num_classes)
        kappa = torch.log1p(alpha_bar * num_classes / (1 - alpha_bar))
        # Evidence for each foreground class over the background, per pixel.
        evidence = (observed[:, 1:] - observed[:, :1]) * over_space(kappa.view(-1, 1), observed)
        with torch.autocast(x_a.device.type, enabled=False):
            fit = evidence.view(batch, count, -1) @ self.readings.transpose(1, 2)
            self.weights = (self.log_shares.unsqueeze(1) + fit).softmax(2)
            weights = self.weights if self.pinned is None else self.pinned
            mixed = (weights @ self.readings).view(batch * count, -1, *space)
        background = (1 - mixed.sum(1, keepdim=True)).clamp_min(0)
        self.mixed_logits = (mixed + _TINY).log() - (background + _TINY).log()
        correction = self._correction(evidence, mixed.detach(), alpha_bar)
        return _with_background(self.mixed_logits.detach() + correction)

    def _correction(self, evidence: Tensor, mixed: Tensor, alpha_bar: Tensor) -> Tensor:
        network = self.network
        a = alpha_bar.reshape(-1, 1)
        level = network.local_level(torch.cat([a, a.sqrt()], 1))
        hidden = network.local_mask(halve(torch.cat([evidence, 2 * mixed - 1], 1)))
        hidden = (hidden + over_space(level, hidden)).unflatten(0, alpha_bar.shape)
        hidden = (hidden + self.local_image.unsqueeze(1)).flatten(0, 1)
        return resize(network.local(hidden).float(), evidence.shape[2:])

    def extra_loss(self, x_0: Tensor, vote: Tensor) -> Tensor:
        clean = one_hot(x_0.flatten(0, 1), vote.shape[1])
        # The maximisation step of EM: shares move towards how often each reading explains a mask.
        shares = -(self.weights.detach() * self.log_shares.unsqueeze(1)).sum(2).mean()
        return (
            cross_entropy(_with_background(self.vote_logits), vote)
            + cross_entropy(_with_background(self.mixed_logits), clean)
            + _SHARE_LOSS_WEIGHT * shares
        )
