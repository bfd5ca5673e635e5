"""A model's masks as folders of files."""
