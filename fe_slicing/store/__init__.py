"""Sweeps whose outputs are divided into blocks, and their sinks: files, a result in memory, and a lazy result."""

from fe_slicing.store._bounded import in_blocks as in_blocks
from fe_slicing.store._lazy import lazy as lazy
from fe_slicing.store._run import store as store
