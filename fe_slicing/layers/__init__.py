"""`layerwise`: reading a model's graph, and moving bands of rows through its layers."""
