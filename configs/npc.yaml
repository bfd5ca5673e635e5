# The fast network with the resizing and augmentation that the NPC-170 papers use.
input:
  normalisation: mr
  spacing: null
  size: [128, 128]
  position: none
augment:
  flips: true
  turns: true
  rotation: 20
  zoom: 0
  contrast: 0
  noise: 0.1
