# A baseline: the Probabilistic U-Net on the same encoder. It learns from single raters' masks.
network:
  kind: prob-unet
consensus:
  law: single
  draws: 1
diffusion:
  steps: 1
