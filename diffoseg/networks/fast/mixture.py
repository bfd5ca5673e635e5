"""A mixture of soft masks for one image: the coarse choice that each sample starts from.

Component 0 is the empty mask. The others begin as evenly spaced level sets of the raters' vote,
and each learns from the targets that it fits best. Drawing a component by its weight is exact,
where a short reverse chain would under-draw minority opinions.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.clicks import weights_given
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.foreground import (
    any_lesion_logit,
    lesion_head,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, pointwise, zeroed
from diffoseg.utils.rng import pick

# A target is shared among components whose IoU with it is within about this much of the best.
_IOU_TOLERANCE = 0.02
_COMPONENT_LOSS_WEIGHT = 0.5


@dataclass(frozen=True)
class Mixture:
    """For B images of P pixels, with J components besides the empty one.

    Attributes:
        vote_logits: (B, K - 1, P), of the mean of the masks that are not empty.
        logits: (B, J, K - 1, P).
        log_weights: (B, 1 + J).
    """

    vote_logits: Tensor
    logits: Tensor
    log_weights: Tensor

    def masks(self) -> Tensor:
        """Each component's most likely foreground labels, one-hot and shaped like `logits`."""
        logits = self.logits.detach()
        marked = logits > 0
        if logits.shape[2] > 1:
            marked = marked & (logits == logits.amax(2, keepdim=True))
        return marked.float()

    def given(self, noise: SamplingNoise) -> Self:
        """With the weights that the components have once the clicks are known."""
        if not (clicked := noise.clicked()):
            return self
        log_weights = self.log_weights.clone()
        for image, clicks in clicked:
            logits = with_background(self.logits[image]).unflatten(2, clicks.shape)
            log_weights[image] = weights_given(log_weights[image], logits, clicks)
        return replace(self, log_weights=log_weights)

    def at(self, quantiles: Tensor) -> Tensor:
        """Quantiles of area -> (B, N) components. Uniform ones give each its exact weight."""
        areas = self.masks().sum((2, 3)).long()
        # Ties go by position. A stable sort would do that too, but ONNX has none.
        keys = areas * areas.shape[1] + torch.arange(areas.shape[1], device=areas.device)
        by_area = functional.pad(keys.argsort(dim=1) + 1, (1, 0))
        weights = self.log_weights.exp().gather(1, by_area)
        return by_area.gather(1, pick(weights.unsqueeze(1), quantiles, dim=2))

    def logits_of(self, chosen: Tensor) -> Tensor:
        """(B, N) components -> (B * N, K - 1, P). The empty one's are arbitrary."""
        images = torch.arange(chosen.shape[0], device=chosen.device).unsqueeze(1)
        # PyTorch 2.4 cannot export `flatten` to ONNX after such indexing.
        return self.logits[images, (chosen - 1).clamp_min(0)].reshape(-1, *self.logits.shape[2:])

    def assign(self, targets: Tensor) -> Tensor:
        """One-hot foregrounds (B, T, K - 1, P) -> each one's responsibilities, (B, T, 1 + J)."""
        masks = self.masks()
        shared = torch.einsum("btkp,bjkp->btjk", targets, masks)
        union = targets.sum(3).unsqueeze(2) + masks.sum(3).unsqueeze(1) - shared
        iou = torch.where(union > 0, shared / union.clamp_min(1), 1).mean(3)
        marked = targets.flatten(2).amax(2, keepdim=True)
        return torch.cat([1 - marked, marked * (iou / _IOU_TOLERANCE).softmax(2)], 2)

    def loss(self, targets: Tensor, assigned: Tensor, vote: Tensor) -> Tensor:
        """Cross-entropy of the vote (B, K, P), of each component's targets, and of the weights."""
        vote_loss = summed_cross_entropy(self.vote_logits, vote)
        weights = assigned[:, :, 1:]
        weights = weights / weights.sum((1, 2), keepdim=True).clamp_min(1)
        normalisers = functional.softplus(any_lesion_logit(self.logits, 2)).sum((2, 3))
        wanted = weights.transpose(1, 2) @ targets.flatten(2)
        component_loss = (weights.sum(1) * normalisers).sum(1)
        component_loss = component_loss - (wanted * self.logits.flatten(2)).sum((1, 2))
        weight_loss = -(assigned.mean(1) * self.log_weights).sum(1)
        pixel_loss = vote_loss + _COMPONENT_LOSS_WEIGHT * component_loss
        return (pixel_weight(self.vote_logits) * pixel_loss + weight_loss).mean()


class MixtureHead(nn.Module):
    """From the encoder's features to `count` components, the empty one included."""

    def __init__(self, dims: int, width: int, num_classes: int, count: int) -> None:
        super().__init__()
        lesions, marked = num_classes - 1, count - 1
        self.vote = lesion_head(dims, width, num_classes)
        self.departures = zeroed(conv(dims, width, marked * lesions, 1))
        cuts = torch.logit((torch.arange(marked) + 0.5) / marked)
        self.departures.get_parameter("bias").data.copy_(cuts.repeat_interleave(lesions))
        self.shares = nn.Sequential(
            nn.Linear(width + 1, 64), nn.SiLU(), zeroed(nn.Linear(64, count))
        )

    def forward(self, features: Tensor, weight_logits: Tensor) -> Mixture:
        """`weight_logits` are those of `shares`, as a prompt and a given mask have shifted them."""
        vote = pointwise(self.vote, features).float().flatten(2)
        departures = pointwise(self.departures, features).float()
        logits = vote.unsqueeze(1) + departures.view(vote.shape[0], -1, *vote.shape[1:])
        return Mixture(vote, logits, weight_logits.float().log_softmax(1))
