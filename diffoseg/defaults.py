"""Defaults that the command line and the Python API share."""

NUM_SAMPLES = 16
SEED = 0
