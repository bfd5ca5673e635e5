"""Scoring a radiology report against a reference, with a sub-score and reasons for each error."""
