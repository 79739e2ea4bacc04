import numpy as np
import scipy.sparse
import tensorflow as tf
import torch

from fe_slicing import nest

DENSE = np.array([[0, 5, 0], [0, 0, 0], [1, 0, 2], [0, 0, 0], [0, 7, 0]], "float32")
ROWS = [[1, 2], [], [3], [4, 5], [6, 7]]
STRUCTURED = {
    "tf sparse": lambda: tf.sparse.from_dense(DENSE),
    "torch sparse": lambda: torch.tensor(DENSE).to_sparse(),
    "scipy csr": lambda: scipy.sparse.csr_array(DENSE),
    "scipy coo": lambda: scipy.sparse.coo_array(DENSE),
    "tf ragged": lambda: tf.ragged.constant(ROWS),
    "torch nested": lambda: torch.nested.nested_tensor(
        [torch.tensor(row, dtype=torch.int32) for row in ROWS], layout=torch.jagged
    ),
}


def plain(value):
    """A nest as comparable Python data that keeps each leaf's kind and each container's type."""
    if nest.is_nest(value):
        return type(value), {name: plain(child) for name, child in nest.children(value).items()}
    if value is None:
        return None
    if isinstance(value, tf.data.Dataset):
        return "dataset", [plain(element) for element in value]
    if isinstance(value, tf.SparseTensor):
        return "sparse", len(value.values), plain(tf.sparse.to_dense(value))
    if scipy.sparse.issparse(value):
        return "sparse", value.nnz, plain(value.toarray())
    if isinstance(value, tf.RaggedTensor):
        return "ragged", value.to_list()
    if isinstance(value, torch.Tensor) and value.is_nested:
        return "ragged", [row.tolist() for row in value.unbind()]
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return "sparse", value._nnz(), plain(value.to_dense())
    array = np.asarray(value.numpy() if isinstance(value, tf.Tensor) else value)
    return array.shape, "text" if array.dtype.kind in "OSU" else array.dtype.name, array.tolist()
