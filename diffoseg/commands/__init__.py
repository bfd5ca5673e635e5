"""One function for each command: paths in, files out."""
