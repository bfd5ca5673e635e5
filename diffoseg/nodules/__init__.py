"""Lung nodules in whole scans: `predict --at` and `measure`.

A point goes through `outlining` to masks, and through `measuring` to a volume.
`measure` does that for a list of points, whose `visits` of one lesion give its `growth`.
"""
