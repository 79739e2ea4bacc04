"""Lazy arrays: where their bytes lie, and reading them in slabs of their own chunks."""
