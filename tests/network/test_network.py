import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.network.models import linear, weights_of
from tests.support import KINDS, Recorder, close, every_backend, every_trainer, identity, noise, same

BATCH = {"x": noise(5, 3, dtype="float64"), "y": noise(5, 2, seed=1), "id": "case"}


def regression(model, *slicers, extra=(), **options):
    ops = [fs.ModelOp(model, "x", "pred"), fs.MeanSquaredError(("pred", "y"), "loss"), *extra]
    return fs.Network(ops, slicers=list(slicers), **options)


@every_trainer
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_sliced_equals_unsliced(backend, slices_per_call):
    model, batch = linear(backend), dict(BATCH)
    whole = regression(model).transform(batch, "eval")
    slicers = fs.ConcatSlicer(2, slice=("x", "y"), unslice="pred"), fs.MeanUnslicer("loss")
    result = regression(model, *slicers, slices_per_call=slices_per_call).transform(batch, "eval")
    assert list(result) == list(whole) == ["x", "y", "id", "pred", "loss"]
    assert list(batch) == list(BATCH)
    assert all(result[key] is BATCH[key] for key in BATCH)
    for key in ("pred", "loss"):
        assert isinstance(result[key], KINDS[backend])
        close(result[key], whole[key])


@every_backend
def test_a_plain_callable_runs_inference_with_tiles_and_mixed_outputs(backend):
    x = noise(1, 9)
    slicers = [fs.HaloSlicer((-1, 3), 1, "x", "a", skip=lambda piece: False), fs.MaxUnslicer("b")]
    model = fs.build(lambda: lambda t: {"b": t[:, 0] * 0, "a": t * 2}, None)
    result = fs.Network([fs.ModelOp(model, "x", ("a", "b"))], slicers=slicers, slices_per_call=2).transform(
        {"x": fs.to_tensor(x, backend)}, "infer"
    )
    assert isinstance(result["a"], KINDS[backend])
    same(result["a"], 2 * x)
    assert fs.to_number(result["b"]).tolist() == [0]


@every_trainer
def test_merge_grad_one_steps_on_every_piece(backend):
    a, b = linear(backend), linear(backend)
    slicers = fs.ConcatSlicer(2, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")
    result = regression(a, *slicers, extra=[fs.UpdateOp(a, "loss", merge_grad=1)]).transform(BATCH, "train")
    by_hand = regression(b, extra=[fs.UpdateOp(b, "loss")])
    for start in (0, 2, 4):
        by_hand.transform({key: BATCH[key][start : start + 2] for key in "xy"}, "train")
    close(weights_of(a), weights_of(b), 1e-6)
    assert np.abs(weights_of(a) - weights_of(linear(backend))).max() > 1e-3
    assert not getattr(result["loss"], "requires_grad", False)


def test_intermediates_and_unclaimed_keys():
    cut = fs.ConcatSlicer(2, slice=("x", "y"), unslice=None)
    result = regression(linear("torch"), cut, fs.MeanUnslicer("loss")).transform(BATCH, "eval")
    assert "pred" not in result
    with pytest.raises(KeyError, match=r"ConcatUnslicer\('pred'\)") as caught:
        result["pred"]
    assert isinstance(caught.value, fs.SlicingError)

    model = Recorder(lambda x: x[:, :2])
    network = regression(model, fs.ConcatSlicer(2, slice=("x", "y"), unslice="pred"))
    with pytest.raises(fs.SlicingError, match=r"MeanUnslicer\('loss'\)"):
        network.transform(BATCH, "eval")
    assert model.calls == []
    with network("eval", 1, "", desired_output_keys={"pred"}):
        same(network.run_step(BATCH)["pred"], BATCH["x"][:, :2])
    with network("eval", 1, "", desired_output_keys={"loss"}), pytest.raises(fs.SlicingError, match="'loss'"):
        network.run_step(BATCH)
    with pytest.raises(fs.SlicingError, match="with network"):
        network.run_step(BATCH)


def test_absent_keys():
    network = regression(linear("torch"), fs.ConcatSlicer(2, slice=("x", "y"), unslice="pred"), fs.MeanUnslicer("loss"))
    assert list(network.transform({"x": BATCH["x"]}, "infer")) == ["x", "pred"]
    with pytest.raises(fs.SlicingError, match=r"ConcatSlicer: the key 'y'.*present are \['x'\]"):
        network.transform({"x": BATCH["x"]}, "eval")
    with pytest.raises(fs.SlicingError, match=r"ModelOp reads the key 'x'.*\['z'\]"):
        regression(identity).transform({"z": 1}, "infer")
    assert len(network.transform([BATCH, BATCH], "eval")) == 2


@pytest.mark.parametrize("slicers", [None, fs.ConcatSlicer(2, slice="x", unslice="z")])
def test_ops_and_pops_may_work_in_place(slicers):
    def bump(x, shift):
        shift += 1
        x += shift
        return x

    batch = {"x": np.zeros(3), "shift": np.zeros(1)}
    pops = [fs.LambdaOp(bump, ("z", "shift"), "more"), fs.Delete("shift")]
    result = fs.Network([fs.LambdaOp(bump, ("x", "shift"), "z")], pops, slicers).transform(batch, "infer")
    assert {key: value.tolist() for key, value in result.items()} == {
        "x": [0] * 3,
        "z": [1] * 3,
        "more": [2] * 3,
    }
    assert batch["shift"] == 0


def test_a_sliced_key_comes_back_as_it_went_in_unless_it_is_unsliced():
    x, op = noise(5), fs.LambdaOp(np.square, "x", "x")
    assert fs.Network([op], slicers=fs.ConcatSlicer(2, slice="x", unslice=None)).transform({"x": x}, "infer")["x"] is x
    same(fs.Network([op], slicers=fs.ConcatSlicer(2, slice="x")).transform({"x": x}, "infer")["x"], x**2)
    same(fs.Network([], slicers=fs.ConcatSlicer(2, slice="x")).transform({"x": x}, "infer")["x"], x)


def test_slices_per_call_groups_only_the_models():
    before, model, after = Recorder(), Recorder(), Recorder()
    ops = [fs.LambdaOp(before, "x", "a"), fs.ModelOp(model, "a", "b"), fs.LambdaOp(after, "b", "c")]
    result = fs.Network(ops, slicers=fs.AxisSlicer(0, "x", "c"), slices_per_call=3, join="stack").transform(
        {"x": noise(4, 2)}, "infer"
    )
    same(result["c"], noise(4, 2))
    assert (before.shapes, model.shapes, after.shapes) == ([(2,)] * 4, [(3, 2), (1, 2)], [(2,)] * 4)


def test_scheduled_slicers():
    model = Recorder()
    schedule = fs.EpochScheduler({2: fs.ConcatSlicer(2, slice="x", unslice="y", ds_id="!small")})
    network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=schedule)
    for epoch, ds_id in ((1, ""), (2, "small"), (2, "")):
        network.transform({"x": noise(4)}, "eval", epoch, ds_id)
    assert model.shapes == [(4,), (4,), (2,), (2,)]
    assert network.slicers == [schedule]


def test_usable_after_an_error():
    network = fs.Network(
        [fs.LambdaOp(lambda x: x[1:2] + x[1], "x", "y")],
        slicers=[fs.ConcatSlicer(2, slice="x", unslice=None), fs.SumUnslicer("y")],
    )
    with pytest.raises(IndexError) as caught:
        network.transform({"x": np.ones(3)}, "infer")
    assert "piece 1 of 2" in caught.value.__notes__[0]
    assert network.transform({"x": np.ones(4)}, "infer")["y"] == 4


def test_tensorflow_traces_once_per_piece_shape():
    traces = []

    class Spy(keras.layers.Layer):
        def call(self, x):
            traces.append((tuple(x.shape), tf.inside_function()))
            return x

    model = fs.build(lambda: keras.Sequential([keras.Input((3,)), Spy(), keras.layers.Dense(2)]), "adam")
    flip = fs.LambdaOp(lambda x: x if tf.reduce_sum(x) > 0 else -x, "x", "seen")
    slicers = fs.ConcatSlicer(2, slice=("x", "y"), unslice="seen"), fs.MeanUnslicer("loss")
    traces.clear()
    for merge_grad in (1, "batch"):
        network = regression(model, *slicers, extra=[flip, fs.UpdateOp(model, "loss", merge_grad=merge_grad)])
        for epoch in (1, 2, 3):
            network.transform(BATCH, "train", epoch)
    assert traces == [((2, 3), True), ((1, 3), True)] * 2


def test_an_op_sees_the_current_epoch():
    class Epoch(fs.TensorOp):
        def forward(self, data, state):
            return tf.constant((state | {"more": 1})["epoch"])

    network = fs.Network([fs.ModelOp(linear("tf"), "x", "pred"), Epoch(outputs="epoch")])
    assert [int(network.transform(BATCH, "eval", epoch)["epoch"]) for epoch in (1, 2, 1)] == [1, 2, 1]


@every_trainer
def test_dropout_follows_the_mode(backend):
    model = fs.build(
        lambda: torch.nn.Dropout(0.5) if backend == "torch" else keras.Sequential([keras.layers.Dropout(0.5)]),
        None,
    )
    for mode, trainable, drops in (("eval", True, False), ("train", True, True), ("train", False, False)):
        network = fs.Network([fs.ModelOp(model, "x", "y", trainable=trainable)])
        assert (fs.to_number(network.transform({"x": np.ones((9, 9), "float32")}, mode)["y"]) == 0).any() == drops


@every_trainer
def test_trainable_and_gradients(backend):
    def train(updated, **options):
        first, second = linear(backend, outputs=3), linear(backend)
        ops = [
            fs.ModelOp(first, "x", "h"),
            fs.ModelOp(second, "h", "pred", **options),
            fs.MeanSquaredError(("pred", "y"), "loss"),
        ]
        model = (first, second)[updated]
        fs.Network([*ops, fs.UpdateOp(model, "loss")]).transform(BATCH, "train")
        return weights_of(model)

    close(train(0, trainable=False), train(0), 1e-6)
    for updated, options in ((1, {"trainable": False}), (0, {"gradients": False})):
        with pytest.raises(fs.SlicingError, match="does not depend on any trainable weight"):
            train(updated, **options)


@every_trainer
@pytest.mark.parametrize("name", ["adadelta", "adagrad", "adam", "adamax", "rmsprop", "sgd"])
def test_named_and_scheduled_optimizers(backend, name):
    model = linear(backend, fs.EpochScheduler({2: name}))
    network, start = regression(model, extra=[fs.UpdateOp(model, "loss")]), weights_of(model)
    network.transform(BATCH, "train", epoch=1)
    same(weights_of(model), start)
    network.transform(BATCH, "train", epoch=2)
    assert type(model.current_optimizer).__name__.lower() == name
    assert (weights_of(model) != start).any()


def test_weights_path(tmp_path):
    source = torch.nn.Linear(3, 2)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    same(fs.build(lambda: torch.nn.Linear(3, 2), "sgd", tmp_path / "w.pt").weight, source.weight)

    def make():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])

    source = make()
    source.save_weights(tmp_path / "w.weights.h5")
    same(weights_of(fs.build(make, "adam", tmp_path / "w.weights.h5")), weights_of(source))


def test_bad_networks():
    model = linear("torch")
    with pytest.raises(fs.SlicingError, match="ConcatSlicer has the keys"):
        fs.Network([], slicers=fs.ConcatSlicer(2))
    with pytest.raises(TypeError, match="one framework"):
        fs.Network([fs.ModelOp(model, "x", "a"), fs.ModelOp(linear("tf"), "x", "b")])
    with pytest.raises(TypeError, match="belongs in pops"):
        fs.Network([fs.NumpyOp("x", "y")])
    with pytest.raises(fs.SlicingError, match="no optimizer"):
        fs.UpdateOp(torch.nn.Linear(1, 1), "loss")
    with pytest.raises(fs.SlicingError, match="only run inference"):
        fs.build(lambda: np.abs, "adam")
    with pytest.raises(fs.SlicingError, match=r"outputs \['a', 'b'\], but gave 1"):
        fs.Network([fs.ModelOp(model, "x", ("a", "b"))]).transform(BATCH, "infer")
    slicers = fs.ConcatSlicer(2, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")
    update = fs.UpdateOp(model, "loss", merge_grad=1)
    with pytest.raises(fs.SlicingError, match="merge_grad=1"):
        regression(model, *slicers, extra=[update], slices_per_call=2).transform(BATCH, "train")


@pytest.mark.parametrize(
    "slicer", [fs.ConcatSlicer(3, slice="x", unslice="y"), fs.SlidingSlicer((3, -1), 2, slice="x", unslice="y")]
)
def test_a_device_given_by_name_with_a_large_output(slicer):
    x = noise(9, 1 << 20)
    close(
        fs.Network([fs.ModelOp(torch.nn.Identity(), "x", "y")], slicers=slicer, device="cpu").transform(
            {"x": x}, "infer"
        )["y"],
        x,
    )


def test_a_pop_does_not_get_the_old_value_of_a_key_that_was_rewritten_in_pieces():
    ops, pops = [fs.LambdaOp(np.negative, "x", "x")], [fs.LambdaOp(identity, "x", "z")]
    with pytest.raises(fs.SlicingError, match="'x' is made piece by piece and is needed whole"):
        fs.Network(ops, pops, fs.ConcatSlicer(4, slice="x", unslice=None)).transform({"x": noise(5)}, "eval")
    same(fs.Network(ops, pops, fs.ConcatSlicer(4, slice="x")).transform({"x": noise(5)}, "eval")["z"], -noise(5))


def test_a_dict_is_matched_by_name_even_to_a_list_of_one_output():
    with pytest.raises(fs.SlicingError, match=r"gave the keys \['a', 'b'\]"):
        fs.Network([fs.ModelOp(lambda x: {"a": x, "b": x}, "x", ["b"])]).transform({"x": noise(2)}, "infer")


def test_a_ds_id_that_no_op_could_match_is_refused():
    with pytest.raises(TypeError, match="ds_id"):
        fs.Network([fs.LambdaOp(identity, "x", "y", ds_id="1")]).transform({"x": noise(2)}, "infer", ds_id=1)
