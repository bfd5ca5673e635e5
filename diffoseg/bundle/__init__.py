"""What a stored model is."""
