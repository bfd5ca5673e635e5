"""Scores and masks as pages, tables and pictures."""
