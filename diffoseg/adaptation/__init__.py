"""Learning a rater that a model was not trained with, from a few cases."""
