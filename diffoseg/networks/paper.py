"""The paper's network: one U-Net that sees the image and the noisy mask at every step."""

import torch
from monai.networks.nets import DiffusionModelUNet
from monai.networks.nets.diffusion_model_unet import get_timestep_embedding
from torch import Tensor, nn

from diffoseg.diffusion.chain import Denoiser, reverse_chain
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.schedules import TIMESTEPS, CosineSchedule
from diffoseg.networks.base import (
    MethodSection,
    MultiRaterNetwork,
    NetworkOptions,
    Targets,
    TrainingOutput,
    without_evidence,
)
from diffoseg.networks.layers import conv, over_space, resize, zeroed
from diffoseg.networks.methods import register_method
from diffoseg.networks.prompts import (
    BANK_SIZE,
    CODE_HEIGHT,
    ChannelAttentionBlock,
    Conditioning,
    ExpertPromptBlock,
    conditioning,
)

_CHANNELS = (32, 32, 64, 96, 128)


class PaperPromptBlock(ExpertPromptBlock):
    """The block at the paper's sizes, with a bank of maps and the rater's code for the input."""

    def _add_layers(self) -> None:
        dims, channels = self.dims, self.channels
        # The paper has no 3-D model. There, 96 a side would make the bank 100 times the network.
        side = 96 if dims == 2 else 16
        self.code = zeroed(conv(dims, self.num_raters, _CHANNELS[0], bias=False))
        self.bank = nn.Parameter(torch.rand(BANK_SIZE, channels, *[side] * dims))
        self.choose = nn.Linear(channels, BANK_SIZE)
        self.refine = conv(dims, channels, channels)
        widths = [(2 * channels, channels), (channels, channels), (channels, self.num_raters)]
        self.rater_maps = nn.Sequential(
            *(
                nn.Sequential(conv(dims, inputs, outputs), nn.GroupNorm(1, outputs), nn.LeakyReLU())
                for inputs, outputs in widths
            )
        )
        self.fuse = nn.Sequential(
            *(ChannelAttentionBlock(dims, channels + 1) for _ in range(3)),
            zeroed(conv(dims, channels + 1, channels, 1)),
        )

    def _residual(self, features: Tensor, rater: Tensor, foreground: Tensor | None) -> Tensor:
        weights = self.choose(features.flatten(2).mean(2)).softmax(1)
        # Resizing is linear, so shrinking the bank first gives the same sum for less work.
        bank = resize(self.bank, features.shape[2:])
        mixed = self.refine(torch.einsum("bp,p...->b...", weights, bank))
        maps = self.rater_maps(torch.cat([features, mixed], 1))
        own = (maps * over_space(rater, maps)).sum(1, keepdim=True)
        return self.fuse(torch.cat([features, own], 1))


@register_method("paper")
class PaperNetwork(MultiRaterNetwork):
    """Its sizes are fixed. configs/paper.yaml has the paper's schedule of training."""

    class PromptSettings(MethodSection):
        conditioning: Conditioning = conditioning("both")

    size_multiple = 2 ** (len(_CHANNELS) - 1)
    pixels_at_once = 2**16
    pool_factor = 1  # Each mask takes many seconds on a CPU.
    whole_images = True
    diffuses = True

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.unet = DiffusionModelUNet(
            self.dims,
            in_channels=options.in_channels + self.num_classes,
            out_channels=self.num_classes,
            num_res_blocks=2,
            channels=_CHANNELS,
            attention_levels=(False, False, False, True, True),
            num_head_channels=32,
        )

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = PaperPromptBlock(self.dims, _CHANNELS[-1], num_raters)

    def compile_core(self) -> None:
        self._predict = torch.compile(self._predict)  # type: ignore[method-assign]

    def place(self, device: torch.device) -> None:
        # On a CPU, group normalisation is slower in the channels-last layout.
        if device.type == "cuda":
            super().place(device)
        else:
            self.to(device)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        return reverse_chain(self.denoiser(features, prompt, noise.count), noise)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        # Summed over pixels. The mean's gradients fall below Adam's epsilon in the deep layers.
        denoise = self.denoiser(features, targets.prompt, count)
        return TrainingOutput(denoise=denoise, weight=targets.x_0[0, 0].numel())

    def typical_logits(self, image: Tensor) -> Tensor:
        return without_evidence(self.denoiser(image, None, 1), image, self.num_classes)

    def denoiser(self, image: Tensor, prompt: Tensor | None, count: int) -> Denoiser:
        """p(x_0 | x_t) for `count` samples of each image."""
        images = image.repeat_interleave(count, 0)
        prompts = None if prompt is None else prompt.repeat_interleave(count, 0)

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            # The paper counts its timesteps from 1.
            timesteps = CosineSchedule(TIMESTEPS).timesteps_at(alpha_bar) + 1
            return self._predict(torch.cat([images, noisy], 1), timesteps, prompts)

        return denoise

    def _predict(self, inputs: Tensor, timesteps: Tensor, prompt: Tensor | None) -> Tensor:
        unet, block = self.unet, self.prompt_block
        if prompt is None or block is None:
            return unet(inputs, timesteps)
        # MONAI's forward has no way to change the middle block's output from that output.
        time = unet.time_embed(get_timestep_embedding(timesteps, _CHANNELS[0]))
        hidden = unet.conv_in(inputs)
        if self.options.conditioning != "block":
            # What constant one-hot input channels would add to the first convolution's output.
            code = over_space(CODE_HEIGHT * prompt, inputs).expand(-1, -1, *inputs.shape[2:])
            hidden = hidden + block.code(code)
        skips = [hidden]
        for down in unet.down_blocks:
            hidden, outputs = down(hidden, time)
            skips += outputs
        hidden = unet.middle_block(hidden, time)
        if self.options.conditioning != "one-hot":
            hidden = block(hidden, prompt)
        per_block = len(skips) // len(_CHANNELS)
        for up in unet.up_blocks:
            hidden = up(hidden, skips[-per_block:], time)
            del skips[-per_block:]
        return unet.out(hidden)
