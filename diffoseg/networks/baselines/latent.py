"""What the methods with a Gaussian latent share."""

from torch import Tensor, nn

from diffoseg.networks.base import NetworkOptions
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.foreground import lesion_head, lesion_map
from diffoseg.networks.layers import conv, over_space
from diffoseg.utils.devices import in_fast_layout


class VotingNetwork(EncoderNetwork):
    """Also learns the raters' vote, which weights the loss by size and says where to sample."""

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.vote = lesion_head(self.dims, self.width, self.num_classes)

    def foreground(self, features: Tensor) -> Tensor:
        return lesion_map(self.vote(features))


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
        image = self.from_image(features).repeat_interleave(int(latent.shape[1]), 0)
        image = in_fast_layout(image)
        return self.combine(
            image + over_space(self.from_latent(latent.flatten(0, 1)), image)
        ).float()


def gaussian_kl(mean: Tensor, log_deviation: Tensor, to_mean: Tensor, to_log: Tensor) -> Tensor:
    """KL between diagonal Gaussians, summed over the last axis."""
    log_ratio = log_deviation - to_log
    distance = (mean - to_mean) * (-to_log).exp()
    return (((2 * log_ratio).exp() + distance.square() - 1) / 2 - log_ratio).sum(-1)
