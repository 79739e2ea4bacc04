"""Ops, losses, `build` and Network."""
