"""Inter-observer studies: `raters`.

Each case's masks are scored by `measures`, and joined into a consensus by `fusing`.
`direction` says where they differ, and `dose` what that means for the plan. The `study` sums the
scores up over patients, and judges a `candidate`. Its `pages` show the `findings`, the `report`'s
tables and the `record`, once with names and once after `blinding`.
A label of a label map is a structure like any named one.
"""
