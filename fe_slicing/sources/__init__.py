"""Lazy arrays: finding where their data is stored, and reading them in slabs that follow their chunks."""
