"""Zarr arrays whose chunks have unequal lengths. Zarr has them from 3.2 on, which needs Python 3.12."""

import numpy as np
import pytest
import zarr

import fe_slicing as fs
from fe_slicing.sources._chunks import in_whole_chunks
from tests.support import close, noise

LENGTHS = ((10, 25, 5), (8, 8, 8, 6))


class Unequal(zarr.Array):
    """Describes its chunks as such an array does."""

    read_chunk_sizes = write_chunk_sizes = LENGTHS

    @property
    def chunks(self):
        raise NotImplementedError


def unequal(values):
    return Unequal(zarr.create_array({}, data=values, chunks=(5, 8)).async_array)


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_they_are_read(memory):
    x = noise(40, 30)
    close(fs.sliced(np.tanh, fs.SlidingSlicer((8, 8), overlap=0.5), memory=memory)(unequal(x)), np.tanh(x))


def test_they_are_written():
    x, out = noise(40, 30), unequal(np.zeros((40, 30), "float32"))
    fs.sliced(np.tanh, fs.SlidingSlicer((8, 8), overlap=0.5)).store(out, unequal(x))
    close(out[...], np.tanh(x))


def test_a_box_is_divided_at_their_borders():
    strips = [strip for _, strip in in_whole_chunks([range(4, 38), range(9, 20)], LENGTHS, 4, 25 * 8 * 4)]
    rows, columns = (range(4, 10), range(10, 35), range(35, 38)), (range(9, 16), range(16, 20))
    assert strips == [(row, column) for row in rows for column in columns]
