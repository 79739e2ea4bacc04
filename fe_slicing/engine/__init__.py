"""The one `run` that calls a model on pieces, and `sliced`, which puts it behind a plain call."""
