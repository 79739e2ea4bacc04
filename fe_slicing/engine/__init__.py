"""`resolve`, the sweep and its sinks; and `sliced`, which puts them behind a plain call."""
