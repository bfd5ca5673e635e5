"""From a network and an image to masks."""
