"""The loaded model, and what it writes."""
