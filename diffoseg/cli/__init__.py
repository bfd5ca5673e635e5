"""Parsing and printing. Nothing here imports PyTorch until a command runs."""
