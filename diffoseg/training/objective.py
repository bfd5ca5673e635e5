"""The targets and the loss of one batch, in either stage."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from diffoseg.bundle import pipeline
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.consensus import draw_mask, draw_weights, mix_masks, present_raters
from diffoseg.inferers.tiling import pad_to
from diffoseg.networks.base import ClassifiesPresence, ConditionsOnMask, MultiRaterNetwork, Targets
from diffoseg.networks.layers import over_space
from diffoseg.training.patches import on_device
from diffoseg.training.readings import imputed, vote_of
from diffoseg.transforms.augmentation import augment
from diffoseg.utils.devices import has_fast_bfloat16, sent
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import uniform

# (logits, label, noisy, timesteps) -> a loss for each mask, or their mean.
Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Wherever Stage II can change the panel's masks, this share of images keeps teaching them.
_PANEL_SHARE = 0.25
_UNKNOWN_REFERENCE_SHARE = 0.2
_IMAGES_PER_GIVEN = 2
_PRESENCE_WEIGHT = 0.5


def _uses_bfloat16(config: Config, device: torch.device) -> bool:
    if config.train.precision != "auto":
        return config.train.precision == "bfloat16"
    if device.type == "cpu" and config.input.spatial_dims == 3:
        # oneDNN's bfloat16 gradients are garbage for 3-D maps of two voxels a side.
        deepest = min(config.train.patch_size) // config.method.size_multiple
        if deepest <= 2 or config.network.backbone is not None:
            return False
    return has_fast_bfloat16(device)


class Objective(nn.Module):
    """The loss as a module's forward, which is what DistributedDataParallel wraps."""

    def __init__(
        self,
        network: MultiRaterNetwork,
        spec: ModelSpec,
        loss: Loss | None,
        negatives: int,
        stage: int,
        denoises: Callable[[], bool] = lambda: True,
    ) -> None:
        super().__init__()
        own, config = pipeline.loss(spec).build(), spec.config
        self.network, self.scheduler, self.diffusion_loss = network, own.scheduler, loss or own
        self._config, self._negatives, self._denoises = config, negatives, denoises
        self._device = next(network.parameters()).device
        self.in_bfloat16 = _uses_bfloat16(config, self._device)
        self._labels = torch.tensor(spec.fingerprint.labels, device=self._device)
        self._channels = spec.fingerprint.channels
        self._stage, self._by_name = stage, network.prompt_block is not None

    def forward(self, batch: dict[str, Tensor], generator: Generator) -> Tensor:
        """Encode each patch once, and learn from several targets of it."""
        inputs, raters = augment(
            *on_device(batch, self._config.input.position, self._device),
            self._config.augment,
            image_channels=self._channels,
            generator=generator,
        )
        if "rater_quantiles" in batch:
            quantiles = sent(batch["rater_quantiles"], self._device)
        else:
            quantiles = inputs.new_full(raters.shape[:2], 0.5)
        real = len(inputs) - self._negatives
        with self._precision():
            features = self.network.encode(inputs)
        self._impute(raters[:real], batch["undrawn"][:real], features[:real], generator)
        targets = self.draw_targets(raters[:real], generator, quantiles[:real])
        panel = None
        if self._stage == 1 and self._by_name:
            panel = self.draw_targets(raters[:real], generator, quantiles[:real], by_name=False)
        with self._precision():
            loss = self._loss(features[:real], targets, generator)
            if panel is not None:
                # To fit the panel's targets, the encoder would have to tell who read each case.
                loss = loss + self._loss(features[:real].detach(), panel, generator)
            if self._negatives:
                marked = (raters.flatten(1).amax(1) > 0).float()
                presence = cast(ClassifiesPresence, self.network).presence_logit(features, inputs)
                error = functional.binary_cross_entropy_with_logits(presence, marked)
                loss = loss + _PRESENCE_WEIGHT * error
        if self._stage == 2 and self.network.options.given:
            again = -(-real // _IMAGES_PER_GIVEN)
            first = (each[:again] for each in (features, raters, quantiles))
            given = self._loss_given_one(generator, *first)
            loss = torch.lerp(loss, given, again / (real + again))
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise DiffosegError(
                f"the loss of stage {self._stage} depends on no weight that trains.",
                "In a method of your own, compute it from self.prompted(features, targets.prompt).",
            )
        return loss

    def draw_targets(
        self,
        raters: Tensor,
        generator: Generator,
        quantiles: Tensor,
        among: Tensor | None = None,
        by_name: bool = True,
    ) -> Targets:
        """Stage I draws from the consensus. Stage II takes one rater's own mask for each image.

        Args:
            quantiles: (B, M), how generous each rater is in the rest of the image, from 0 to 1.
            among: (B, M), the raters to draw from when another's mask is given.
            by_name: False asks for the panel's targets, though the network has prompts.
        """
        config, stage, num_classes = self._config, self._stage, self.network.num_classes
        consensus, frozen = config.consensus, config.train.freeze_stage1
        draws = consensus.draws
        if (stage == 2 and frozen) or config.network.local:
            draws = min(draws, config.train.noisy_draws)
        has_panel = not config.method.panel_is_raters
        teach_panel = has_panel and (among is not None or not frozen)
        among = present_raters(raters) if among is None else among
        prompt = None
        if self._by_name and by_name:
            prompt = draw_weights(among, law="single", generator=generator)
            if teach_panel:
                chances = uniform((len(prompt), 1), generator, prompt.device)
                prompt = prompt * (chances >= _PANEL_SHARE)
            among = torch.where(prompt.any(1, keepdim=True), prompt > 0, among)
        rows = among.repeat_interleave(draws, 0)
        mixing = draw_weights(rows, law=consensus.law, alpha=consensus.alpha, generator=generator)
        mixed = mix_masks(raters, mixing, num_classes)
        x_0 = draw_mask(mixed, generator=generator, hardening=consensus.hardening)
        # Whether a rater marks a lesion is learnt apart from its shape, so a miss casts no vote.
        marked = raters.flatten(2).amax(2) > 0
        chosen = torch.stack([among, among & (marked | ~marked.any(1, keepdim=True))], 1)
        weights = chosen / chosen.sum(2, keepdim=True).clamp_min(1)
        means = mix_masks(raters, weights.flatten(0, 1), num_classes)
        missed = (weights[:, 0] * ~marked).sum(1)
        generosity = (mixing.unflatten(0, (-1, draws)) * quantiles.unsqueeze(1)).sum(2)
        x_0 = x_0.unflatten(0, (len(raters), draws))
        return Targets(x_0, means[0::2], means[1::2], missed, prompt, generosity)

    def _impute(
        self, raters: Tensor, undrawn: Tensor, features: Tensor, generator: Generator
    ) -> None:
        """Fill in, in place, the structures that each reading lacks."""
        for rater in undrawn.any(0).nonzero()[:, 0].tolist():
            prompts = torch.eye(raters.shape[1], device=self._device)
            rows = sent(undrawn[:, rater].nonzero()[:, 0], self._device)
            prompt = prompts[rater].expand(len(rows), -1) if self._by_name else None
            with self._precision():
                vote = vote_of(self.network, features.detach()[rows], prompt, self.scheduler)
            bits = sent(undrawn[:, rater], self._device)[rows]
            raters[rows, rater] = imputed(raters[rows, rater], bits, self._labels, vote, generator)

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self.in_bfloat16)

    def _loss_given_one(
        self, generator: Generator, features: Tensor, raters: Tensor, quantiles: Tensor
    ) -> Tensor:
        """Learn the other raters' masks from one rater's. A case with no other is not told it."""
        present = present_raters(raters)
        reference = draw_weights(present, law="single", generator=generator)
        several = present.sum(1, keepdim=True) > 1
        others = present & ~(several & (reference > 0))
        targets = self.draw_targets(raters, generator, quantiles, others)
        mask = (raters * over_space(reference > 0, raters)).sum(1)
        known = uniform((len(mask), 1), generator, mask.device) >= _UNKNOWN_REFERENCE_SHARE
        with self._precision():
            conditioned = cast(ConditionsOnMask, self.network).condition_on_mask(
                features, mask, reference * known, targets.prompt
            )
            plain = pad_to(features, conditioned.shape[1:])
            chosen = torch.where(over_space(several, features), conditioned, plain)
            return self._loss(chosen, targets, generator)

    def _loss(self, features: Tensor, targets: Targets, generator: Generator) -> Tensor:
        settings, scheduler = self._config.train, self.scheduler
        count = min(settings.noisy_draws, targets.x_0.shape[1]) * self._denoises()
        output = self.network.training_output(features, targets, count)
        loss = torch.as_tensor(output.loss)
        if output.denoise is not None and count:
            label = targets.x_0[:, :count].flatten(0, 1).unsqueeze(1)
            timesteps = scheduler.training_timesteps(len(label), label.device, generator)
            noisy = scheduler.add_noise(label, timesteps, generator)
            logits = output.denoise(noisy, scheduler.alpha_bar(timesteps))
            denoising = self.diffusion_loss(logits, label, noisy, timesteps)
            loss = (output.weight * denoising).mean() + loss
        if output.empty_logit is None:
            return loss
        misses = functional.binary_cross_entropy_with_logits(output.empty_logit, targets.missed)
        return loss + settings.miss_weight * misses
