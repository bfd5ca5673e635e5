"""Other methods on the same encoder, written from their papers, and what they share.

With this small encoder and a short budget, their scores compare the ideas and are not the papers'.
All fit masks by cross-entropy, weighted by size as the default method's is.
"""

from typing import Any

from pydantic import field_validator
from torch import Tensor, nn

from diffoseg.networks.base import NetworkOptions, Targets
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.encoder_settings import EncoderSettings
from diffoseg.networks.foreground import lesion_head, lesion_map, pixel_weight, summed_cross_entropy
from diffoseg.networks.layers import conv, for_each_sample, over_space
from diffoseg.utils.settings import AUTO, setting

# For a method that learns all its parts together, Stage I is only a warm-up.
WARM_UP = {"train.stage2_share": 0.85, "train.freeze_stage1": False}


def loss_weight(default: float, term: str) -> Any:
    """Declare `network.loss_weight`.

    Each default is the best of three or more values, by GED on validation patients of LIDC and,
    but for `prob-unet`, of BU-BIL.
    """
    return setting(default, f"Of {term}: {default:g}", ge=0, auto=lambda *_: default)


class RivalSettings(EncoderSettings):
    preset = {"consensus.law": "single", "consensus.draws": 1, "diffusion.steps": 1}

    @field_validator("loss_weight", mode="before", check_fields=False)
    @classmethod
    def _null_is_auto(cls, value: Any) -> Any:
        return AUTO if value is None else value


class VotingNetwork(EncoderNetwork):
    """Also learns the raters' vote, which weights the loss by size and says where to sample."""

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.vote = lesion_head(self.dims, self.width, self.num_classes)

    def foreground(self, features: Tensor) -> Tensor:
        return lesion_map(self.vote(features))

    def with_vote(self, loss: Tensor, features: Tensor, targets: Targets) -> Tensor:
        """The mean of (B,) sums over pixels, with the vote's own loss and weighted by size."""
        vote = self.vote(features)
        return (pixel_weight(vote) * (loss + summed_cross_entropy(vote, targets.vote))).mean()


class LatentDecoderNetwork(VotingNetwork):
    """One latent vector joins the features before three 1 x 1 convolutions."""

    def _add_decoder(self, size: int) -> None:
        dims, width = self.dims, self.width
        self.from_image = conv(dims, width, width, 1)
        self.from_latent = nn.Linear(size, width, bias=False)
        self.combine = nn.Sequential(
            nn.ReLU(),
            conv(dims, width, width, 1),
            nn.ReLU(),
            lesion_head(dims, width, self.num_classes),
        )

    def _decode(self, features: Tensor, latent: Tensor) -> Tensor:
        """(B, N, latent) -> logits (B * N, K - 1, *S)."""
        image = for_each_sample(self.from_image(features), int(latent.shape[1]))
        shift = over_space(self.from_latent(latent.flatten(0, 1)), image)
        return self.combine(image + shift).float()


def gaussian_kl(mean: Tensor, log_deviation: Tensor, to_mean: Tensor, to_log: Tensor) -> Tensor:
    """KL between diagonal Gaussians, summed over the last axis."""
    log_ratio = log_deviation - to_log
    distance = (mean - to_mean) * (-to_log).exp()
    return (((2 * log_ratio).exp() + distance.square() - 1) / 2 - log_ratio).sum(-1)
