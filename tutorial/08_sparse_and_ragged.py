# %% [markdown]
# # Sparse and ragged data
#
# `ConcatSlicer` and `AxisSlicer` cut sparse and ragged tensors along their first axis, and `batch` and `unbatch`
# regroup them. They stay sparse or ragged throughout, and in their own framework.

# %%
import numpy as np
import scipy.sparse
import tensorflow as tf
import torch

import fe_slicing as fs

# %% [markdown]
# ## A sparse matrix through a model that needs dense rows
#
# Only 100 rows are ever dense at once.

# %%
rng = np.random.default_rng(0)
counts = scipy.sparse.random_array((10_000, 20_000), density=0.001, format="csr", dtype="float32", rng=rng)
weights = rng.normal(size=(20_000, 4)).astype("float32")
dense_bytes = []


def embed(rows):
    dense = rows.toarray()
    dense_bytes.append(dense.nbytes)
    return dense @ weights


embedded = fs.sliced(embed, fs.ConcatSlicer(100))(counts)
print(f"{counts.shape} -> {embedded.shape}, correct: {np.allclose(embedded, counts @ weights, atol=1e-4)}")
print(f"Dense at once: {max(dense_bytes) / 1e6:.0f} MB of {sum(dense_bytes) / 1e6:.0f} MB")

# %% [markdown]
# ## Ragged rows, one at a time
#
# `AxisSlicer(0)` hands the model each row as an ordinary tensor, with no padding to mask. The results are stacked
# into a ragged tensor again.

# %%
rows = [[3, 1, 4], [1], [], [5, 9, 2, 6], [5, 3]]
ragged = tf.ragged.constant(rows)
print("TensorFlow:", fs.sliced(tf.cumsum, fs.AxisSlicer(0))(ragged).to_list())

nested = torch.nested.nested_tensor([torch.tensor(row, dtype=torch.int64) for row in rows], layout=torch.jagged)
totals = fs.sliced(lambda row: row.cumsum(0), fs.AxisSlicer(0))(nested)
print("PyTorch:", [row.tolist() for row in totals.unbind()])

# %% [markdown]
# ## Regroup a stream
#
# A batch may mix kinds of leaves. `unbatch` and `batch` are lazy, so together they change the batch size of a stream
# of any length. `spec_of` describes a value without its data.

# %%
record = {"name": ["a", "b", "c", "d", "e"], "tokens": ragged, "counts": counts[:5], "label": None}
for batch in fs.batch(fs.unbatch([record, record]), 4):
    print(f"{batch['name']}: {type(batch['tokens']).__name__}, {type(batch['counts']).__name__}, {batch['label']}")
print(fs.spec_of(ragged), "has rows of", fs.spec_of(ragged).unbatch())

# %% [markdown]
# ## Or pad
#
# Dense elements of different lengths make a batch only if you say what to pad them with.

# %%
sequences = [np.array(row, "int32") for row in rows]
print("Padded:", next(fs.batch(sequences, 3, pad_value=-1)).tolist())
try:
    next(fs.batch(sequences, 3))
except fs.SlicingError as error:
    print("Refused:", error)
