"""Training with slices_per_call="auto", where a call that runs out of memory may already have changed something."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.network.models import linear, sgd, weights_of
from tests.support import close, every_trainer, noise

BATCH = {"x": noise(16, 3), "y": noise(16, 2, seed=1)}


def tight(backend, where):
    """A model that fits four rows. In Keras it fails while the graph runs, and not while it is traced."""
    model = linear(backend)

    def check(x):
        if len(x) > 4:
            raise MemoryError
        return x

    def hook(module, inputs, output):
        if where == "forward":
            check(output)
        else:
            output.register_hook(check)

    if backend == "torch":
        model.register_forward_hook(hook)
        return model

    def checked(x):
        return tf.ensure_shape(tf.numpy_function(check, [x], x.dtype, stateful=False), x.shape)

    @tf.custom_gradient
    def through(x):
        return (checked(x), tf.identity) if where == "forward" else (tf.identity(x), checked)

    layers = [keras.Input((3,)), *model.layers, keras.layers.Lambda(lambda x: through(x), output_shape=(2,))]
    return fs.build(lambda: keras.Sequential(layers), sgd(backend))


def network(models, merge_grad, slices_per_call):
    ops = []
    for number, model in enumerate(models):
        ops += [
            fs.ModelOp(model, "x", f"p{number}"),
            fs.MeanSquaredError((f"p{number}", "y"), f"loss{number}"),
            fs.UpdateOp(model, f"loss{number}", merge_grad=merge_grad),
        ]
    losses = fs.MeanUnslicer([f"loss{number}" for number in range(len(models))])
    slicers = [fs.ConcatSlicer(2, slice=("x", "y"), unslice=None), losses]
    return fs.Network(ops, slicers=slicers, slices_per_call=slices_per_call)


def trained(models, merge_grad, slices_per_call):
    net = network(models, merge_grad, slices_per_call)
    losses = [net.transform(BATCH, "train")["loss0"] for _ in range(2)]
    return np.concatenate([*map(weights_of, models), fs.to_number(losses)])


@every_trainer
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(("others", "merge_grad"), [(0, "batch"), (0, 8), (0, 3), (1, "batch")])
def test_halving_counts_each_gradient_once(backend, where, others, merge_grad, caplog):
    def models():
        return [*(linear(backend) for _ in range(others)), tight(backend, where)]

    close(trained(models(), merge_grad, "auto"), trained(models(), merge_grad, 1))
    halvings = [record.args for record in caplog.records if record.name == "fe_slicing"]
    assert halvings == ([(3, 1)] if merge_grad == 3 else [(8, 4), (4, 2)])


def test_a_call_is_not_made_again_once_an_optimizer_has_stepped_in_it():
    models = [linear("torch"), tight("torch", "forward")]
    with pytest.raises(MemoryError) as caught:
        network(models, 4, "auto").transform(BATCH, "train")
    assert "had already trained" in caught.value.__notes__[-1]


def test_pieces_are_not_lost_when_the_optimizer_runs_out_of_memory():
    failures = [MemoryError()]

    class Hungry(torch.optim.SGD):
        def step(self):
            if failures:
                raise failures.pop()
            super().step()

    with pytest.raises(MemoryError) as caught:
        network([linear("torch", lambda weights: Hungry(weights, 0.1))], 4, "auto").transform(BATCH, "train")
    assert "had already trained" in caught.value.__notes__[-1]
