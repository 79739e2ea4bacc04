"""The errors with which each framework and its libraries say that memory has run out."""

import re

# These errors are recognised by their text, since many are a plain RuntimeError, and a compiled JAX function raises a
# ValueError.
_WORDS = (
    "out of memory",  # The allocators of CUDA, ROCm, MPS and XLA.
    "can't allocate memory|not enough memory",  # torch on the CPU, on Linux and on Windows.
    "Invalid buffer size: |Failed to allocate memory",  # MPS, for one buffer that is too large.
    "CU[A-Z_]+_ALLOC(ATION)?_FAILED",  # cuBLAS, cuDNN, cuFFT and cuSOLVER.
    "unable to find an engine to execute|Unable to find a valid cuDNN algorithm",  # No cuDNN workspace fits.
    "RESOURCE_EXHAUSTED",
)
_ANY = re.compile("|".join(_WORDS), re.IGNORECASE)


def says_out_of_memory(error: BaseException) -> bool:
    return _ANY.search(str(error)) is not None
