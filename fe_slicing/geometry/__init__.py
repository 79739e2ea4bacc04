"""Plans, which say where pieces lie, and readers, which cut those pieces from a batch."""
