"""Defaults that the command line and the Python API share."""

NUM_SAMPLES = 16
PRESET = "fast"
SEED = 0
DEMO_FOLDER = "diffoseg-demo"
DEMO_MINUTES = 1.5
