"""The merger for windows and tiles."""
