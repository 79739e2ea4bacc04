"""Unbatching and rebatching small NumPy records, beside tf.data."""

import itertools
from collections import deque

import numpy as np
import tensorflow as tf

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

RECORDS, BEFORE, AFTER = 100_000, 100, 32


def drain(stream):
    deque(stream, maxlen=0)


def one_by_one(batches):
    yield from fs.unbatch(batches)  # A generator in between hides from `batch` where the elements come from.


if __name__ == "__main__":
    data = {"x": np.random.default_rng(0).random((RECORDS, 8), "float32"), "y": np.arange(RECORDS)}
    batches = [{key: value[i : i + BEFORE] for key, value in data.items()} for i in range(0, RECORDS, BEFORE)]
    held = {key: value.reshape(-1, BEFORE, *value.shape[1:]) for key, value in data.items()}
    theirs = tf.data.Dataset.from_tensor_slices(held).unbatch()
    for a, b in zip(fs.batch(fs.unbatch(batches), AFTER), theirs.batch(AFTER), strict=True):
        np.testing.assert_array_equal(a["x"], b["x"])
    time = seconds(
        {
            "tf.data: unbatch().batch()": lambda: drain(theirs.batch(AFTER)),
            "ours: batch(unbatch())": lambda: drain(fs.batch(fs.unbatch(batches), AFTER)),
            "ours, through a Python generator": lambda: drain(fs.batch(one_by_one(batches), AFTER)),
        }
    )
    header(f"{RECORDS:,} records, from batches of {BEFORE} to {AFTER}", "s")
    for name, taken in time.items():
        row(name, taken)
    print()
    header("records of an endless stream", "extra MB")
    for records in (RECORDS, 20 * RECORDS):
        stream = fs.batch(fs.unbatch(itertools.cycle(batches)), AFTER)
        row(
            f"{records:,}",
            extra_megabytes(lambda stream=stream, n=records: drain(itertools.islice(stream, n // AFTER))),
        )
