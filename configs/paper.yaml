# DiffOSeg as published, with its errors corrected (docs/method.md).
input:
  position: none
consensus:
  law: subset
  draws: 1
network:
  kind: paper
diffusion:
  schedule: cosine
  steps: 250
  loss: kl
augment:
  flips: true
  turns: true
  rotation: 0
  zoom: 0
  contrast: 0
train:
  minutes: null
  iterations: 210000
  stage2_share: 0.4285714 # 120,000 iterations, then 90,000
  batch_size: 12
  optimiser: adam
  learning_rate: 1.0e-4
  final_learning_rate: 1.0e-6
  warmup_iterations: 0
  decay_share: 1
  weight_decay: 0
  moving_average: 0.9999
  freeze_stage1: false
