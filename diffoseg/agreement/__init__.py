"""Inter-observer studies: `raters`.

Each case's masks are scored by `measures`, and joined into a consensus by `fusing`.
The `study` sums the scores up over patients, and judges a `candidate`, for the `report`.
A label of a label map is a structure like any named one.
"""
