# The shipped LIDC model: a wider fast network and a longer schedule, for a GPU.
network:
  width: 32
train:
  minutes: null
  iterations: 8000
  batch_size: 128
