# A baseline: the same encoder predicts the raters' mean mask, and samples are its level sets.
network:
  kind: unet
consensus:
  draws: 1
diffusion:
  steps: 1
