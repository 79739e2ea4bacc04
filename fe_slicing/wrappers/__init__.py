"""Arrays with metadata: removing it from the inputs, and giving the results the part that is still valid."""
