"""Storing a result that is larger than memory, block by block, here or on a Dask cluster."""
