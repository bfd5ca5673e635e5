"""Defaults that the command line and the Python API share."""

NUM_SAMPLES = 16
PRESET = "fast"
BENCHMARK_PRESETS = (PRESET, "unet", "prob-unet", "paper")
SEED = 0
DEMO_FOLDER = "diffoseg-demo"
DEMO_MINUTES = 1.5

CONVENTION = "standard"
TOLERANCE = 2.0
FUSIONS = ("majority", "staple", "mean", "spread")
FORMATS = ("nifti", "seg", "rtstruct", "slicer")
MARGIN = 0.5
COVERAGE = 0.9
BAND = ("inner", "outer")
REVIEW_TABLE = "review.csv"
TRIAGE_ORDERS = ("pixels", "relative")
TRIAGE_TABLE = "triage.csv"
CONDITIONINGS = ("causal", "undirected", "deterministic")
MODES = ("edit", "sample")
CRITERIA = ("radcliq", "mrscore")
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
