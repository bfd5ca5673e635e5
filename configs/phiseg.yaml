# A rival: PHiSeg (Baumgartner et al., 2019), on the same encoder.
network:
  kind: phiseg
consensus:
  law: single
  draws: 1
diffusion:
  steps: 1
