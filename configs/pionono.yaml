# A rival: Pionono (Schmidt et al., 2023), on the same encoder.
network:
  kind: pionono
consensus:
  law: single
  draws: 1
diffusion:
  steps: 1
train: # The method learns all its parts together, so Stage I is only a warm-up.
  stage2_share: 0.85
  freeze_stage1: false
