import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.support import close, noise

X, W, TRUTH = noise(3, 9, 7), noise(7, seed=1)[:1], noise(3, 9, 7, seed=2) > 0
SLICERS = [
    fs.SlidingSlicer((-1, 4, 4), overlap=0.5, unslice_mode="gaussian"),
    fs.SlidingSlicer((2, 4, 3), pad_mode="mirror"),
    fs.HaloSlicer((-1, 3, 3), 1),
    fs.AxisSlicer(1),
    fs.NestedSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(1)),
]


def dice(scores, truth):
    return -2 * fs.mean(scores * truth) / (fs.mean(scores) + fs.mean(truth))


def gradients(backend, wrap):
    """Of whole-array Dice, for a weight and for the input, through a model that ends in a sigmoid."""
    x, w, truth = fs.to_tensor((X, W, TRUTH.astype("float32")), backend)
    if backend == "jax":
        return jax.grad(lambda w, x: dice(wrap(lambda p: jax.nn.sigmoid(p * w))(x), truth), (0, 1))(w, x)
    if backend == "torch":
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        return torch.autograd.grad(dice(wrap(lambda p: torch.sigmoid(p * w))(x), truth), (w, x))
    w = tf.Variable(w)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = dice(wrap(lambda p: tf.sigmoid(p * w))(x), truth)
    return tape.gradient(loss, (w, x))


@pytest.mark.parametrize("backend", ["torch", "tf", "jax"])
@pytest.mark.parametrize(
    "options", [{"gradients": True}, {"recompute": True, "slices_per_call": 3}], ids=["gradients", "recompute"]
)
@pytest.mark.parametrize("slicer", SLICERS, ids=lambda slicer: type(slicer).__name__)
def test_any_loss_on_the_merged_output_gets_its_exact_gradient(backend, slicer, options):
    for ours, whole in zip(
        gradients(backend, lambda fn: fs.sliced(fn, slicer, **options)), gradients(backend, lambda fn: fn), strict=True
    ):
        close(ours, whole, 1e-7)


@pytest.mark.parametrize("backend", ["torch", "tf"])
def test_an_inner_sliced_follows_the_outer(backend):
    def nested(fn):
        return fs.sliced(fs.sliced(fn, fs.FlipSlicer(1)), fs.ConcatSlicer(2), recompute=True)

    close(gradients(backend, nested)[0], gradients(backend, lambda fn: fn)[0], 1e-7)


def test_without_gradients_torch_builds_no_graph():
    assert not fs.sliced(torch.nn.Linear(7, 2), fs.ConcatSlicer(2))(torch.tensor(X, requires_grad=True)).requires_grad


def test_recompute_replays_torch_dropout_and_counts_batch_statistics_once():
    def run(**options):
        torch.manual_seed(0)
        layers = torch.nn.ReLU(inplace=True), torch.nn.Linear(7, 7), torch.nn.BatchNorm1d(9), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers)
        fs.sliced(lambda x: model(x), fs.ConcatSlicer(2), **options)(torch.tensor(X)).square().sum().backward()
        return [*(weight.grad for weight in model.parameters()), *model.buffers(), torch.rand(1)]

    for ours, kept in zip(run(recompute=True), run(gradients=True), strict=True):
        close(ours, kept, 1e-6)


@pytest.mark.parametrize("compile", [lambda fn: fn, tf.function], ids=["eager", "tf.function"])
def test_recompute_replays_keras_dropout_and_counts_batch_statistics_once(compile):
    def run(**options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((9, 7)), keras.layers.Dense(7), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        )
        tiled = fs.sliced(lambda x: model(x, training=True), fs.ConcatSlicer(2), **options)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tiled(x) ** 2)
            return tape.gradient(loss, model.trainable_variables)

        return [*compile(step)(tf.constant(X)), *(variable.numpy() for variable in model.variables)]

    for ours, kept in zip(run(recompute=True), run(gradients=True), strict=True):
        close(ours, kept, 1e-6)


def test_recompute_replays_jax_dropout():
    def loss(w, **options):
        def model(x, keys):
            return x * w * jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (9, 7)))(keys)

        keys = jax.random.split(jax.random.PRNGKey(0), 3)
        return jnp.mean(fs.sliced(model, fs.ConcatSlicer(2), **options)(jnp.asarray(X), keys) ** 2)

    close(
        jax.jit(jax.grad(lambda w: loss(w, recompute=True)))(2.0),
        jax.grad(lambda w: loss(w, gradients=True))(2.0),
        1e-6,
    )


def test_randomness_that_cannot_be_replayed_is_an_error():
    tf.random.set_seed(0)
    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        result = fs.sliced(lambda x: tf.nn.dropout(x * w, 0.5), fs.ConcatSlicer(2), recompute=True)(tf.constant(X))
    with pytest.raises(fs.SlicingError, match="replayed"):
        tape.gradient(result, w)


def test_recompute_keeps_no_activations():
    def kept(**options):
        sizes = []
        model = torch.nn.Sequential(torch.nn.Linear(7, 500), torch.nn.Tanh(), torch.nn.Linear(500, 1))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.shape[-1]), t)[1], lambda t: t):
            assert fs.sliced(model, fs.ConcatSlicer(1), **options)(X).requires_grad
        return sizes

    assert 500 in kept(gradients=True)
    assert 500 not in kept(recompute=True)


def test_recompute_needs_a_framework():
    with pytest.raises(fs.SlicingError, match="needs torch, TensorFlow or JAX"):
        fs.sliced(np.abs, fs.ConcatSlicer(1), recompute=True)(X)
