"""`benchmark` and `protocol`: methods trained and scored alike over folds, in one table."""
