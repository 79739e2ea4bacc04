"""The Slicer base, the built-in slicers, and the adapter for the plain hooks."""
