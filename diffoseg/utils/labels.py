"""How rater masks are stacked in arrays and tensors."""

# Fills the whole mask of a rater who did not read the case. An empty mask is an opinion.
MISSING = -1
