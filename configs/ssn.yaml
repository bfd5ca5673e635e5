# A rival: Stochastic segmentation networks (Monteiro et al., 2020), on the same encoder.
network:
  kind: ssn
consensus:
  law: single
  draws: 4
diffusion:
  steps: 1
