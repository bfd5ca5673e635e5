"""`evaluate`, `score` and `compare`: paths in, and scores with their report out."""
