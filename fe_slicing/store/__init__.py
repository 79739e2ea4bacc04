"""Computing a result block by block: into storage, here or on a Dask cluster, or in memory within a budget."""

from fe_slicing.store._bounded import in_blocks as in_blocks
from fe_slicing.store._run import store as store
