import collections
import pickle
import tracemalloc
import weakref

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.support import KINDS, Halves, Lazy, Recorder, close, every_backend, identity, noise, same

CUTTERS = [
    fs.ConcatSlicer(2),
    fs.AxisSlicer(0),
    fs.SlidingSlicer((2, 3), 1),
    fs.HaloSlicer((-1, 1), 1),
    fs.FlipSlicer(1),
    Halves(),
]


def test_keys_name_arguments_and_outputs():
    Pair = collections.namedtuple("Pair", "rows total")

    def fn(scale, x, *, mask, note):
        return Pair(scale * x * mask, x.sum())

    x, mask = noise(5, 2), noise(5, 1)
    result = fs.sliced(fn, [fs.ConcatSlicer(2, slice=(1, "mask"), unslice=0), fs.SumUnslicer(1)])(
        3, x, mask=mask, note="hi"
    )
    assert isinstance(result, Pair)
    close(result.rows, 3 * x * mask)
    close(result.total, x.sum())


def test_claims():
    x = noise(4, 2)
    result = fs.sliced(
        lambda a, k, b: {"map": a + b, "top": a.max() * k},
        [fs.ConcatSlicer(3, unslice="map"), fs.MaxUnslicer()],
    )(x, 2, x)
    same(result["map"], x + x)
    assert result["top"] == 2 * x.max()
    with pytest.raises(fs.SlicingError, match="No slicer merges the output 'extra'"):
        fs.sliced(lambda a: {"map": a, "extra": a}, fs.ConcatSlicer(3, slice=0, unslice="map"))(x)
    with pytest.raises(fs.SlicingError, match="MaxUnslicer and MinUnslicer have no keys"):
        fs.sliced(identity, [fs.ConcatSlicer(3), fs.MaxUnslicer(), fs.MinUnslicer()])
    with pytest.raises(fs.SlicingError, match="needs a slicer that cuts"):
        fs.sliced(identity, fs.ConcatSlicer(3, mode="train"))
    with pytest.raises(fs.SlicingError, match="ConcatSlicer.*none to cut"):
        fs.sliced(identity, fs.ConcatSlicer(3))(x=x)
    with pytest.raises(fs.SlicingError, match=r"scale has an entry for \['typo'\]"):
        fs.sliced(identity, fs.SlidingSlicer((2, 2), scale={"typo": 2}))(x)


@pytest.mark.parametrize("backend", ["np", "torch"])
@pytest.mark.parametrize("slices_per_call", [1, 2])
@pytest.mark.parametrize("slicer", CUTTERS, ids=lambda slicer: type(slicer).__name__)
def test_a_model_may_work_in_place_and_reuse_its_output(backend, slicer, slices_per_call):
    buffers = {}

    def model(x, *, offset):
        offset += 1
        x += offset
        buffer = buffers.setdefault(tuple(x.shape), fs.zeros_like(x))
        buffer[...] = x
        return buffer

    x, offset = fs.to_tensor(noise(4, 5), backend), fs.to_tensor(np.float32([1]), backend)
    close(fs.sliced(model, slicer, slices_per_call=slices_per_call)(x, offset=offset), noise(4, 5) + 2)
    same(x, noise(4, 5))
    assert offset == 1


@every_backend
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_pieces_go_to_the_model_and_results_come_home(backend, framework):
    x = noise(5, 3, dtype="float32" if backend == "jax" else "float64")
    model = (
        torch.nn.Linear(3, 2) if framework == "torch" else keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    )
    result = fs.sliced(model, fs.ConcatSlicer(2))(fs.to_tensor(x, backend))
    assert isinstance(result, KINDS[backend])
    close(result, model(fs.to_tensor(x.astype("float32"), framework.replace("keras", "tf"))))


def test_device():
    model = Recorder()
    fs.sliced(
        lambda x: (model.calls.append(x.device.type), torch.ones(x.shape))[1],
        fs.ConcatSlicer(2),
        device="meta",
    )(torch.ones(3))
    assert model.calls == ["meta", "meta"]
    with pytest.raises(fs.SlicingError, match="cannot go to device='cuda'"):
        fs.sliced(identity, fs.ConcatSlicer(2), device="cuda")(np.ones(3))


@every_backend
def test_slices_per_call_stacks_concatenates_and_keeps_shapes_apart(backend):
    for slicer, shapes in [
        (fs.AxisSlicer(0), [(3, 4), (2, 4)]),
        (fs.AxisSlicer(1), [(15,), (5,)]),
        (fs.ConcatSlicer(2), [(4, 4), (1, 4)]),
        (fs.SlidingSlicer((1, -1), squeeze_window=True), [(3, 4), (2, 4)]),
    ]:
        model = Recorder()
        tiled, x = fs.sliced(model, slicer, slices_per_call=3), fs.to_tensor(noise(5, 4), backend)
        same(tiled(x), x)
        model.calls.clear()  # Only the first call checks the join.
        same(tiled(x), x)
        assert model.shapes == shapes


def test_per_sample_arguments_are_repeated():
    x, gain, table = noise(2, 8), noise(2, 1), noise(3)
    tiled = fs.sliced(
        lambda x, gain, table: x * gain + table.sum(),
        fs.SlidingSlicer((-1, 2)),
        slices_per_call=3,
        per_sample="gain",
    )
    close(tiled(x, gain=gain, table=table), x * gain + table.sum())
    with pytest.raises(fs.SlicingError, match="per_sample names 'gain'.*one row"):
        tiled(x, gain=table, table=table)
    with pytest.raises(fs.SlicingError, match="per_sample names 'gain'.*uncut arguments"):
        tiled(x)


@pytest.mark.parametrize("model", [np.mean, lambda x: x.mean(0)])
def test_an_output_that_cannot_be_split_is_refused(model):
    with pytest.raises(fs.SlicingError, match="MeanUnslicer: the output 0 cannot be split by piece"):
        fs.sliced(model, [fs.ConcatSlicer(1), fs.MeanUnslicer()], slices_per_call=2)(noise(4, 4))


@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((4, 4), 3, "mirror"),
        fs.HaloSlicer((2, 2), 1, pad_mode="edge"),
        fs.AxisSlicer(1),
        fs.ConcatSlicer(1),
    ],
)
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_lazy_inputs_are_never_read_whole(slicer, slices_per_call):
    lazy = Lazy(noise(15, 14).astype(">f4"))
    result = fs.sliced(
        torch.nn.Identity(),
        slicer,
        slices_per_call=1 if isinstance(slicer, fs.HaloSlicer) else slices_per_call,
    )(lazy)
    close(result, noise(15, 14))
    assert max(lazy.reads) <= 32


def test_pieces_and_results_are_let_go():
    alive = []

    def model(piece):
        assert not any(ref() is not None for ref in alive)
        result = piece + 1
        alive.extend(map(weakref.ref, (piece, result)))
        return result

    for slicer in CUTTERS[:-1]:
        close(fs.sliced(model, slicer)(noise(4, 5)), noise(4, 5) + 1)


def test_no_second_array_of_the_outputs_size_is_made():
    x = noise(1001, 1003)
    tracemalloc.start()
    fs.sliced(identity, fs.SlidingSlicer((64, 64), overlap=0.5, pad_mode="mirror", unslice_mode="gaussian"))(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


def test_a_models_error_passes_through_with_a_note():
    def model(piece):
        if piece[0] == 4:
            raise ZeroDivisionError("mine")
        return piece

    tiled = fs.sliced(model, fs.SlidingSlicer((4,)))
    with pytest.raises(ZeroDivisionError) as caught:
        tiled(np.arange(12.0))
    assert caught.value.args == ("mine",)
    assert "piece 1 of 3" in caught.value.__notes__[0]
    assert "[4:8]" in caught.value.__notes__[0]
    same(tiled(np.ones(12)), np.ones(12))


def test_a_skipped_piece_is_skipped_in_every_slicer():
    model = Recorder(lambda x, label: (x, label + 1, x.sum()))
    slicers = [
        fs.SlidingSlicer((2,), slice=0, skip=lambda p: not p.any(), fill=-1),
        fs.AxisSlicer(0, slice=1),
        fs.StackUnslicer(2),
    ]
    image, labels, sums = fs.sliced(model, slicers)(np.float32([1, 2, 0, 0, 3, 4]), np.arange(3))
    assert (image.tolist(), labels.tolist(), sums.tolist()) == ([1, 2, -1, -1, 3, 4], [1, -1, 3], [3, 7])
    assert len(model.calls) == 2
    image, labels, sums = fs.sliced(model, slicers)(np.zeros(6), np.arange(3))
    assert (image.tolist(), labels.tolist(), sums.tolist()) == ([-1] * 6, [-1] * 3, [])
    assert len(model.calls) == 3


def test_progress(capsys):
    fs.sliced(identity, fs.ConcatSlicer(1), progress=True, slices_per_call=2)(noise(7))
    assert "7/7" in capsys.readouterr().err


def test_pickling_and_nesting():
    tiled = pickle.loads(pickle.dumps(fs.sliced(fs.sliced(np.square, fs.FlipSlicer(0)), fs.SlidingSlicer((4,), 3))))
    close(tiled(noise(9)), noise(9) ** 2)


def test_verify():
    assert fs.sliced(np.cumsum, fs.ConcatSlicer(2)).verify(np.ones(4, "uint8")) == 2
    assert fs.sliced(identity, fs.ConcatSlicer(2)).verify(np.array([np.nan, np.inf, 1])) == 0
    assert fs.sliced(np.cumsum, fs.ConcatSlicer(2)).verify(np.array([np.nan, 1, 1])) == np.inf


@pytest.mark.parametrize("slices_per_call", [1, 4])
@pytest.mark.parametrize("slicer", [fs.ConcatSlicer(2), fs.SlidingSlicer((-1, 4)), fs.FlipSlicer(1), Halves()])
def test_a_mask_is_kept_or_refused(slicer, slices_per_call):
    x, masking = noise(8, 8), lambda piece: np.ma.masked_less(piece, 0.5)
    with pytest.raises(TypeError, match="lose its mask"):
        fs.sliced(masking, slicer, slices_per_call=slices_per_call)(x)
    tiled = fs.sliced(identity, slicer, slices_per_call=slices_per_call)
    if isinstance(slicer, Halves):
        with pytest.raises(TypeError, match="lose its mask"):
            tiled(masking(x))
    else:
        same(tiled(masking(x)).filled(9), masking(x).filled(9))


def test_a_masked_array_is_not_converted_or_batched():
    masked = np.ma.masked_less(noise(8, 8), 0)
    with pytest.raises(TypeError, match="lose its mask"):
        fs.sliced(torch.nn.Bilinear(8, 8, 1), fs.ConcatSlicer(8, slice=0))(noise(8, 8), masked)
    with pytest.raises(TypeError, match="lose its mask"):
        next(fs.batch([masked], 1))


compilers = pytest.mark.parametrize(
    ("compile", "backend"), [(jax.jit, "jax"), (tf.function, "tf")], ids=["jit", "tf.function"]
)


@compilers
@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize(
    "slicer",
    [*CUTTERS, fs.NestedSlicer(fs.SlidingSlicer((-1, 4), pad_mode="mirror"), fs.FlipSlicer(1))],
    ids=lambda slicer: type(slicer).__name__,
)
def test_under_tracing(compile, backend, slicer, slices_per_call):
    tiled = fs.sliced(lambda x: 2 * x, slicer, slices_per_call=slices_per_call)
    close(compile(lambda x: tiled(x))(fs.to_tensor(noise(4, 5), backend)), 2 * noise(4, 5))


@compilers
def test_what_needs_values_is_refused_under_tracing(compile, backend):
    x = fs.to_tensor(noise(4), backend)
    for tiled in (
        fs.sliced(identity, fs.SlidingSlicer((2,), skip=lambda p: False)),
        fs.sliced(identity, fs.ConcatSlicer(2), slices_per_call="auto"),
    ):
        with pytest.raises(fs.SlicingError, match="under tf.function or jit"):
            compile(tiled)(x)


def test_uncut_axes_may_be_dynamic_but_cut_axes_may_not():
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Conv1D(3, 3, padding="same")])
    x, signature = noise(2, 9, 2), [tf.TensorSpec((None, 9, 2))]
    close(tf.function(fs.sliced(model, fs.HaloSlicer((-1, 3, -1), 1)), input_signature=signature)(x), model(x))
    gaps = fs.sliced(identity, fs.SlidingSlicer((-1, 2, -1), 3, "constant", fill=7))
    close(tf.function(gaps, input_signature=signature)(x), gaps(x))
    with pytest.raises(fs.SlicingError, match="must be static"):
        tf.function(fs.sliced(identity, fs.ConcatSlicer(2)), input_signature=signature)(x)


def test_a_misspelt_unslicer_key_does_not_leave_its_output_to_another_rule():
    slicers = [fs.SlidingSlicer((4,), overlap=0.5), fs.MaxUnslicer("paek")]
    with pytest.raises(fs.SlicingError, match="MaxUnslicer unslices 'paek'"):
        fs.sliced(lambda x: {"same": x, "peak": x}, slicers)(noise(10))


def test_a_finish_that_would_never_run_is_refused():
    with pytest.raises(fs.SlicingError, match="finish would never run"):
        fs.sliced(np.sum, [fs.SlidingSlicer((4,), finish=np.sign), fs.SumUnslicer()])(noise(8))
    with pytest.raises(fs.SlicingError, match="finish would never run"):
        fs.SlidingSlicer((4,), slice="x", unslice=None, finish=np.sign)


def test_an_array_that_can_only_be_sliced_is_read_where_it_is_needed_whole():
    x = noise(3, 5)
    same(fs.to_number(Lazy(x)), x)
    close(fs.sliced(identity, fs.FlipSlicer(0))(Lazy(x)), x)
    assert fs.sliced(identity, fs.ConcatSlicer(2)).verify(Lazy(x)) == 0
    same(fs.Network([fs.LambdaOp(identity, "x", "y")]).predict_on_batch(Lazy(x)), x)


@pytest.mark.parametrize("reach", [lambda t: t.data, lambda t: t.numpy()])
def test_an_uncut_torch_argument_cannot_be_changed_behind_torchs_back(reach):
    def model(x, count):
        reach(count)[...] += 1
        return x + count

    count = torch.zeros(1)
    assert fs.sliced(model, fs.ConcatSlicer(1, slice=0))(torch.zeros(3), count).tolist() == [1, 1, 1]
    assert count == 0


@pytest.mark.parametrize("kind", ["functional", "sequential", "subclass"])
def test_a_keras_model_gets_the_dtype_that_it_declares(kind):
    layers = [keras.layers.Rescaling(1, -1e9, dtype="float64"), keras.layers.Dense(1, kernel_initializer="ones")]

    class Subclass(keras.Model):
        def call(self, x):
            return layers[1](layers[0](x))

    model, x = Subclass(dtype="float64"), np.full((3, 4), 1e9 + 3)
    if kind == "functional":
        model = keras.Model(inputs := keras.Input((4,), dtype="float64"), model.call(inputs))
    elif kind == "sequential":
        model = keras.Sequential([keras.Input((4,), dtype="float64"), *layers], name="s")
        model.dtype_policy = "float64"
    else:
        model.layers_in_use = layers
    assert fs.to_number(model(x)).tolist() == [[12]] * 3
    assert fs.sliced(model, fs.ConcatSlicer(2))(x).tolist() == [[12]] * 3
    assert fs.Network([fs.ModelOp(model, "x", "y")]).predict_on_batch(x).tolist() == [[12]] * 3


@pytest.mark.parametrize("backend", ["np", "torch"])
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_float64_is_cast_before_it_moves_to_a_device_that_lacks_it(backend, slices_per_call):
    moved = []

    class Moves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            result = fn(*args, **(kwargs or {}))
            if fn is torch.Tensor.to and result.is_meta and not args[0].is_meta:
                moved.append(args[0].dtype)
            return result

    class Model(torch.nn.Linear):
        def forward(self, x):
            return torch.zeros(x.shape)

    tiled = fs.sliced(Model(1, 1, device="meta"), fs.ConcatSlicer(2), slices_per_call=slices_per_call)
    with Moves():
        tiled(fs.to_tensor(np.ones((4, 3)), backend))
    assert set(moved) == {torch.float32}


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda x: None, "expected a value"),
        (lambda x: {"a": x}, "Expected the outputs"),
        (lambda x: x.double(), "expected dtype float32"),
        (lambda x: x[:1], "expected shape"),
        (lambda x: x.to_sparse(), "dense"),
        (lambda x: x.numpy(), "Cannot mix frameworks"),
    ],
)
def test_a_late_piece_is_checked_like_the_first(later, message):
    with pytest.raises((fs.SlicingError, TypeError), match=message):
        fs.sliced(lambda x: later(x) if x[0] > 4 else x, fs.AxisSlicer(0))(torch.arange(10.0).reshape(5, 2))
