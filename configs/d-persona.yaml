# A rival: D-Persona (Wu et al., 2024), on the same encoder.
network:
  kind: d-persona
consensus:
  law: single
  draws: 1
diffusion:
  steps: 1
