"""Other methods on the same encoder, to compare with."""
