"""Every kind of model at one budget, in one table."""
