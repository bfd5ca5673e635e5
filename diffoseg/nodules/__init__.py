"""From a point in a whole scan to masks of the one lesion there."""
