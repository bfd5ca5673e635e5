"""What the observers' disagreement means for the dose.

A case's dose is found by `finding` and read as a `grid`. An outline is filled with `points`, whose
doses make a `histogram`. The `study` takes `metrics` from it, and tests the user's constraints.
"""
