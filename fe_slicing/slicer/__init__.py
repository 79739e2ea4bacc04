"""The Slicer base, the built-in slicers, and iterating over pieces."""
