"""Mergers of boxes, points and instance ids. They use only what a plugin can."""
