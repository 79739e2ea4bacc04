"""NumPy's arrays, and SciPy's sparse ones."""
