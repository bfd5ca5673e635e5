"""Judging one outline against a model's panel, and calibrating a model for that."""
