"""The errors that "auto" takes for a lack of memory. Their words are those in the libraries' binaries and headers."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs


def run(error):
    def model(x):
        if len(x) > 2:
            raise error
        return -x

    return fs.sliced(model, fs.ConcatSlicer(1), slices_per_call="auto", join="concat")(np.arange(8))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 1.00 MiB)."),
        RuntimeError("Invalid buffer size: 32.00 GiB"),
        RuntimeError("Failed to allocate memory on MPS device"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("FIND was unable to find an engine to execute this computation after trying 4 plans."),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 536870912 bytes."),
        jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory allocating 64 bytes."),
        ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 536870912 bytes."),  # From a warm jit.
        tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor"),
    ],
    ids=lambda error: str(error)[:40],
)
def test_auto_goes_on(error):
    np.testing.assert_array_equal(run(error), -np.arange(8))


@pytest.mark.parametrize(
    "error",
    [RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"), ValueError("shapes differ"), KeyError("out of memory")],
)
def test_other_errors_end_the_call(error):
    with pytest.raises(type(error)):
        run(error)
