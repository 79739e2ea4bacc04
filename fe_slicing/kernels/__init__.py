"""The C loops that copy and blend windows, and the fallbacks that are used when the loops are not built."""
