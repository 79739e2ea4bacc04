"""Specs, batching, unbatching and queues, for any structure of leaves."""
