"""Scores of a model, or of the raters, with intervals."""
