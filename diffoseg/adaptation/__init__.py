"""Raters that a model was not trained with: new ones from a few cases, and blends."""
