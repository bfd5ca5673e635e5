"""The paper's network: one U-Net that sees the image and the noisy mask at every step."""

import torch
from monai.networks.nets import DiffusionModelUNet
from monai.networks.nets.diffusion_model_unet import get_timestep_embedding
from torch import Tensor

from diffoseg.diffusion.process import one_hot
from diffoseg.diffusion.schedules import cosine_time
from diffoseg.networks.base import (
    Denoiser,
    DiffusionNetwork,
    PromptOptions,
    Targets,
    TrainingOutput,
)
from diffoseg.networks.prompts import PaperPromptBlock

_CHANNELS = (32, 32, 64, 96, 128)
TIMESTEPS = 250


class PaperNetwork(DiffusionNetwork):
    size_multiple = 2 ** (len(_CHANNELS) - 1)
    pixels_at_once = 2**16
    pool_times = 1  # Each mask takes many seconds on a CPU.
    prompt_block: PaperPromptBlock | None

    def __init__(self, dims: int, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.dims, self.num_classes = dims, num_classes
        self.unet = DiffusionModelUNet(
            dims,
            in_channels=in_channels + num_classes,
            out_channels=num_classes,
            num_res_blocks=2,
            channels=_CHANNELS,
            attention_levels=(False, False, False, True, True),
            num_head_channels=32,
        )
        self.prompt_block = None
        self._conditioning = "both"

    def add_prompts(self, num_raters: int, options: PromptOptions | None = None) -> None:
        self._conditioning = (options or PromptOptions()).conditioning
        self.prompt_block = PaperPromptBlock(self.dims, _CHANNELS[0], _CHANNELS[-1], num_raters)

    def compile_core(self) -> None:
        self._predict = torch.compile(self._predict)  # type: ignore[method-assign]

    def place(self, device: torch.device) -> None:
        # On a CPU, group normalisation is slower in the channels-last layout.
        if device.type == "cuda":
            super().place(device)
        else:
            self.to(device)

    def encode(self, image: Tensor) -> Tensor:
        return image

    def candidates(self, features: Tensor) -> Tensor:
        return torch.ones_like(features[:, 0], dtype=torch.bool)

    def denoiser(self, features: Tensor, prompt: Tensor | None, quantile: Tensor) -> Denoiser:
        return self._repeated(features, prompt, len(quantile))

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        # Summed over pixels. The mean's gradients fall below Adam's epsilon in the deep layers.
        denoise = self._repeated(features, targets.prompt, count)
        return TrainingOutput(denoise, weight=targets.x_0[0, 0].numel())

    def _repeated(self, image: Tensor, prompt: Tensor | None, count: int) -> Denoiser:
        images = image.repeat_interleave(count, 0)
        prompts = None if prompt is None else prompt.repeat_interleave(count, 0)

        def denoise(x_a: Tensor, alpha_bar: Tensor) -> Tensor:
            inputs = torch.cat([images, one_hot(x_a, self.num_classes)], 1)
            return self._predict(inputs, TIMESTEPS * cosine_time(alpha_bar), prompts)

        return denoise

    def _predict(self, inputs: Tensor, timesteps: Tensor, prompt: Tensor | None) -> Tensor:
        unet, block = self.unet, self.prompt_block
        if prompt is None or block is None:
            return unet(inputs, timesteps)
        # MONAI's forward has no way to change the middle block's output from that output.
        time = unet.time_embed(get_timestep_embedding(timesteps, _CHANNELS[0]))
        hidden = unet.conv_in(inputs)
        if self._conditioning != "block":
            hidden = hidden + block.input_term(prompt, inputs)
        skips = [hidden]
        for down in unet.down_blocks:
            hidden, outputs = down(hidden, time)
            skips += outputs
        hidden = unet.middle_block(hidden, time)
        if self._conditioning != "one-hot":
            hidden = block(hidden, prompt)
        per_block = len(skips) // len(_CHANNELS)
        for up in unet.up_blocks:
            hidden = up(hidden, skips[-per_block:], time)
            del skips[-per_block:]
        return unet.out(hidden)
