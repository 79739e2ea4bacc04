"""The C loops that copy and blend windows, and what stands in for them where they are not built."""
