"""Checking a data set, and measuring it."""
