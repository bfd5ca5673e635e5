"""One module per way of laying out multi-rater data on disk."""
