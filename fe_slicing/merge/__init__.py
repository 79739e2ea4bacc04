"""Mergers: they take the results of pieces one at a time, and keep only what the output needs."""
