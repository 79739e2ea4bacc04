"""What goes into a call of layerwise and what comes out, and its place in the rest of the library."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.array
import jax.numpy as jnp
import numpy as np
import pytest
import skimage.data
import torch
import torch.nn.functional as F
import zarr
from monai.data import MetaTensor
from torch import nn

import fe_slicing as fs
from tests.layers.support import Module, equal, passes_in, plan_of, randn, ready, small_net
from tests.support import KINDS, Lazy, close, every_backend

either_way = pytest.mark.parametrize("memory", ["2GB", "100kB"])


def labels(scores):
    return scores.argmax(1, keepdim=True).byte()


@either_way
@every_backend
def test_the_result_is_of_the_inputs_kind(backend, memory):
    model, x = small_net(nn.InstanceNorm2d).float(), torch.randn(1, 1, 60, 50)
    result = fs.layerwise(model, memory=memory)(fs.to_tensor(x, backend))
    assert isinstance(result, KINDS[backend])
    close(result, model(x))


def test_a_call_that_fits_is_the_models_own():
    model, x, calls = small_net(), randn(1, 1, 60, 50), []
    model.register_forward_hook(lambda module, inputs, output: calls.append(type(output)))
    assert torch.equal(fs.layerwise(model)(x), model(x))
    assert calls.count(torch.Tensor) == 2


@either_way
def test_several_inputs_and_outputs_keep_their_structure(memory):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = small_net(), nn.Conv2d(3, 2, 3, 2, 1)

        def forward(self, pair, shift, *, gain=1):
            y = self.body(pair["image"] * pair["mask"]) + shift[..., None, None]
            return {"maps": (y, self.head(y) * gain), "level": y.mean((2, 3)), "nothing": None, "input": pair["image"]}

    model, pair, shift = ready(Net()), {"image": randn(2, 1, 60, 50), "mask": randn(1, 1, 60, 50) > 0}, randn(2, 3)
    result = fs.layerwise(model, memory=memory, finish={("maps", 0): labels})(pair, shift, gain=3)
    expected = model(pair, shift, gain=3)
    equal(result, {**expected, "maps": (labels(expected["maps"][0]), expected["maps"][1])})
    assert result["input"].data_ptr() != pair["image"].data_ptr()
    with pytest.raises(fs.SlicingError, match="finish has an entry for .'scores'"):
        fs.layerwise(model, finish={"scores": labels})(pair, shift)


@either_way
def test_outputs_of_other_resolutions_are_cropped_back(memory):
    model = ready(
        Module(
            lambda x, net: (y := net(x), F.avg_pool2d(y, 2), F.interpolate(y, None, 3), y[..., 4:-4, :]), small_net()
        )
    )
    x = randn(1, 1, 61, 49)
    same, half, triple, valid = model(F.pad(x, (0, 1, 0, 1)))
    expected = same[..., :61, :49], half, triple[..., :183, :147], valid[..., :53, :49]
    equal(fs.layerwise(model, memory=memory)(x), expected)


@pytest.mark.parametrize(
    ("shape", "before"), [((1, 61, 49), lambda x: x), ((1, 60, 50, 1), lambda x: x.permute(0, 3, 1, 2))]
)
def test_other_layouts(shape, before):
    model, x = (
        ready(Module(lambda x, *own: own[1](own[0](before(x))), nn.Conv2d(1, 16, 3), nn.Conv2d(16, 1, 3))),
        randn(*shape),
    )
    equal(fs.layerwise(model, memory="40kB")(x), model(x))


def with_stride_8(fn):
    def forward(x, *rest):
        *inputs, down, up = rest
        return fn(x + up(down(x)), *inputs)

    return ready(Module(forward, nn.Conv2d(4, 4, 8, 8), nn.ConvTranspose2d(4, 4, 8, 8)))


@pytest.mark.parametrize(
    ("fn", "index"),
    [
        (lambda y: y.cumsum(3), (..., slice(41), slice(43))),
        (lambda y: y.cumsum(2).cumsum(3).permute(0, 3, 2, 1).repeat(1, 1, 1, 100), (slice(None), slice(43), slice(41))),
        (lambda y: y.sort(2).values.sort(3).values.mean(2), (..., slice(43))),
    ],
)
def test_padding_is_cropped_behind_a_layer_that_runs_whole(fn, index):
    model, x = with_stride_8(fn), randn(1, 4, 41, 43)
    equal(fs.layerwise(model)(x), model(F.pad(x, (0, 5, 0, 7)))[index])


def test_padding_that_cannot_be_cropped_is_refused():
    with pytest.raises(fs.SlicingError, match=r"padded to \(1, 4, 40, 48\).*Pad the input yourself"):
        fs.layerwise(with_stride_8(lambda y: y.flatten(2)))(randn(1, 4, 40, 43))


@either_way
def test_only_the_inputs_that_belong_together_are_padded(memory):
    net = with_stride_8(lambda y, mask, style: y * mask * style.mean((2, 3), keepdim=True))
    gain, x, mask, style = randn(1), randn(1, 4, 41, 43), randn(1, 1, 41, 43), randn(1, 4, 16, 16) + 3
    result = fs.layerwise(lambda gain, *inputs: gain * net(*inputs), memory=memory)(gain, x, mask, style)
    equal(result, gain * net(F.pad(x, (0, 5, 0, 7)), F.pad(mask, (0, 5, 0, 7)), style)[..., :41, :43])


def test_a_large_batch_of_small_pictures_is_cut_too():
    model, x = small_net(nn.InstanceNorm2d), randn(200, 1, 8, 8)
    assert all(step.layout.repeat == 1 for step in passes_in(plan_of(model, x, memory="300kB")))
    equal(fs.layerwise(model, memory="300kB")(x), model(x))


def test_no_cell_of_a_convolution_is_computed_twice(monkeypatch):
    model, x, cells, conv2d = small_net(), randn(1, 1, 200, 30), [], torch.conv2d

    def counted(*args):
        cells.append((result := conv2d(*args)).numel())
        return result

    monkeypatch.setattr(torch, "conv2d", counted)
    fs.layerwise(model, memory="300kB")(x)
    assert len(cells) > 40
    assert sum(cells) == 200 * 30 * (8 + 8 // 4 + 8 + 3)


@either_way
def test_nothing_of_the_callers_is_changed(memory):
    class Careless(nn.Module):
        def forward(self, x):
            self.seen = x
            return x.sub_(1)

    model, x = ready(nn.Sequential(Careless(), small_net())), randn(1, 1, 60, 50)
    before, weights, state = x.clone(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = fs.layerwise(model, memory=memory, finish=lambda scores: scores.neg_())(x)
    assert torch.equal(x, before) and torch.equal(state, torch.get_rng_state()) and not hasattr(model[0], "seen")
    equal(model.state_dict(), weights, 0)
    equal(result, -model(x))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.ramps, self.gain = {}, None

    def forward(self, x):
        if x.shape not in self.ramps:
            self.ramps[x.shape] = torch.linspace(0, 1, x.shape[-1], dtype=x.dtype)
        self.gain = torch.full((), 2) if self.gain is None else self.gain
        return x * self.gain + self.ramps[x.shape]


@either_way
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net(x)])
def test_a_models_cache_gets_no_tensor_without_values(wrap, memory):
    model, x = Caching(), randn(1, 4, 100, 50)
    run = fs.layerwise(wrap(model), memory=memory)
    equal([run(x), run(x), model(x)], [2 * x + torch.linspace(0, 1, 50, dtype=x.dtype)] * 3)


def test_a_cache_outside_the_model_is_refused():
    ramp = functools.cache(lambda length: torch.arange(length))
    with pytest.raises(fs.SlicingError, match="keeps a tensor between calls"):
        fs.layerwise(lambda x: x + ramp(x.shape[-1]))(randn(1, 1, 8, 8))


@either_way
def test_it_follows_changes_to_the_model(memory):
    model, x = small_net(), randn(1, 1, 60, 50)
    run = fs.layerwise(model, memory=memory)
    run(x)
    model.layers[0][1].running_mean += 1
    model.layers[3][2] = nn.Tanh()
    equal(run(x), model(x))


@pytest.mark.parametrize(
    "wrap", [lambda net: lambda x: net(x), lambda net: net.forward, nn.DataParallel, lambda net: torch.compile(net)]
)
def test_a_model_may_be_wrapped(wrap):
    model, x = small_net().requires_grad_(True), randn(1, 1, 60, 50)
    result = fs.layerwise(wrap(model), memory="100kB", device="cpu")(x)
    assert not result.requires_grad
    equal(result, model(x).detach())


def test_threads_share_it_and_it_can_be_pickled():
    model = ready(nn.Sequential(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 2, 3)))
    run, inputs = (
        pickle.loads(pickle.dumps(fs.layerwise(model, memory="100kB"))),
        [randn(1, 1, n, 40) for n in (9, 90) * 3],
    )
    with ThreadPoolExecutor(3) as pool:
        equal(list(pool.map(run, inputs)), list(map(model, inputs)))


def test_under_autocast():
    model, x = small_net(nn.InstanceNorm2d).float(), torch.randn(1, 1, 60, 50)
    with torch.autocast("cpu"):
        equal(fs.layerwise(model, memory="60kB")(x), model(x), 0.05)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_lazy_input_is_read_once_and_never_whole(norm):
    model = ready(Module(lambda x, net: net(x) + x, small_net(norm)))
    x = Lazy((values := randn(1, 1, 1500, 30)).numpy())
    close(fs.layerwise(model, memory="300kB")(x), model(values), 1e-9)
    assert max(x.reads) < values.numel() / 4
    assert sum(x.reads) == values.numel() + 1  # One cell shows the dtype.


def test_chunked_inputs(tmp_path, monkeypatch):
    model, x, reads = small_net(), randn(1, 1, 301, 30), []
    stored = zarr.create_array(tmp_path / "x.zarr", data=x.numpy().astype("float32"), chunks=(1, 1, 50, 16))
    expected, read = model(F.pad(x.float().double(), (0, 0, 0, 1)))[..., :301, :], zarr.Array.__getitem__
    close(fs.layerwise(model, memory="300kB")(dask.array.from_zarr(stored)), expected, 1e-9)
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda own, index: reads.append(index[2]) or read(own, index))
    close(fs.layerwise(model, memory="300kB")(stored), expected, 1e-9)
    assert {rows.start for rows in reads} == set(range(0, 301, 50))


@either_way
def test_finish_is_checked(memory):
    model, x = small_net(), randn(1, 1, 60, 50)
    equal(fs.layerwise(model, memory=memory, finish=labels)(x), labels(model(x)))
    with pytest.raises(fs.SlicingError, match="finish must keep the rank"):
        fs.layerwise(model, memory=memory, finish=lambda scores: scores.argmax(1))(x)
    x[0, 0, 40, 7] = torch.nan
    with pytest.raises(fs.SlicingError, match="the scores are NaN at cell"):
        fs.layerwise(model, memory=memory, finish=labels)(x)


@pytest.mark.parametrize("seed", [0, 1, 5])
@pytest.mark.parametrize("finish", [lambda x: x > 0.5 * x.max(), lambda x: x > x.mean()])
def test_a_threshold_that_follows_the_band_is_refused(finish, seed):
    """The first rows are sky, whose scores all lie far from the threshold."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))
    x = torch.tensor(skimage.data.camera())[None, None] / 255
    with pytest.raises(fs.SlicingError, match="must work cell by cell"):
        fs.layerwise(model, memory="2MB", finish=finish)(x)
    with pytest.raises(fs.SlicingError, match="must work cell by cell"):
        fs.sliced(model, fs.HaloSlicer((..., 8, 512), 2, finish=finish))(x)


def test_a_finish_that_needs_other_cells_is_refused():
    with pytest.raises(fs.SlicingError, match="must work cell by cell"):
        fs.layerwise(small_net(), memory="100kB", finish=lambda scores: scores / scores.max())(randn(1, 1, 60, 50))


@either_way
@pytest.mark.parametrize(
    ("last", "step", "start"),
    [(nn.Identity(), 1, 0), (nn.AvgPool2d(2), 2, 0.5), (nn.Upsample(None, 2), 0.5, -0.25), (nn.Conv2d(3, 3, 5), 1, 2)],
)
def test_a_metatensor_keeps_its_affine(last, step, start, memory):
    affine = torch.tensor([[2.0, 0, 0, 5], [0, 3, 0, 7], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=torch.float64)
    model, x = ready(nn.Sequential(small_net(), last)), MetaTensor(randn(1, 1, 61, 50), affine, {"name": "scan"})
    result = fs.layerwise(model, memory=memory)(x)
    assert isinstance(result, MetaTensor) and result.meta["name"] == "scan"
    moved = torch.tensor([[step, 0, 0, start], [0, step, 0, start], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=torch.float64)
    equal(result.affine, affine @ moved)


@pytest.mark.parametrize("fn", [lambda y: y[..., 6:, :], lambda y: F.pad(y, (1, 0)), lambda y: F.pad(y, (3, 3))])
def test_a_result_whose_place_is_unknown_gets_no_affine(fn):
    model, x = ready(nn.Sequential(small_net(), Module(fn))), randn(1, 1, 60, 50)
    result = fs.layerwise(model, memory="100kB")(MetaTensor(x))
    assert not isinstance(result, MetaTensor)
    equal(result, model(x))


def test_an_estimator_trains_on_patches_and_evaluates_it_layer_by_layer():
    model = fs.build(lambda: small_net().float().requires_grad_(True).train(), "adam")
    ops = [
        fs.ModelOp(model, "x", "scores", mode="train"),
        fs.ModelOp(fs.layerwise(model, memory="60kB"), "x", "scores", mode="!train"),
        fs.MeanSquaredError(("scores", "y"), "loss"),
        fs.UpdateOp(model, "loss"),
    ]
    small, large = ({"x": (x := torch.randn(2, 1, n, n)), "y": x.repeat(1, 3, 1, 1)} for n in (8, 60))
    network = fs.Network(ops)
    fs.Estimator(fs.Pipeline(train_data=[small], eval_data=[large]), network, epochs=2).fit()
    network.transform(small, "train")
    scores = network.transform(large, "eval")["scores"]
    assert model.training
    close(scores, model.eval()(large["x"]))


def test_a_loss_finds_the_classes_where_the_model_inside_has_them():
    model, batch = small_net(), {"x": randn(1, 1, 6, 6).numpy(), "y": np.arange(36).reshape(1, 6, 6) % 3}
    loss = fs.CrossEntropy(("scores", "y"), "loss", from_logits=True)
    networks = (fs.Network([fs.ModelOp(own, "x", "scores"), loss]) for own in (model, fs.layerwise(model)))
    close(*(network.transform(batch, "eval")["loss"] for network in networks))


def test_it_gives_no_gradients():
    head, run = fs.build(lambda: nn.Conv2d(3, 1, 1).double(), "adam"), fs.layerwise(small_net())
    rest = [fs.ModelOp(head, "features", "p"), fs.MeanSquaredError(("p", "x"), "loss"), fs.UpdateOp(head, "loss")]
    batch = {"x": randn(1, 1, 8, 8)}
    with pytest.raises(fs.SlicingError, match="layerwise gives no gradients"):
        fs.Network([fs.ModelOp(run, "x", "features"), *rest]).transform(batch, "train")
    assert fs.Network([fs.ModelOp(run, "x", "features", gradients=False), *rest]).transform(batch, "train")["loss"] > 0


def test_it_can_be_the_model_of_a_sliced_function():
    model, x = small_net(nn.InstanceNorm2d), randn(1, 1, 60, 50)
    flips = fs.FlipSlicer((2, 3))
    equal(fs.sliced(fs.layerwise(model, memory="100kB"), flips)(x), fs.sliced(model, flips)(x))


def test_for_models_refusal_of_a_norm_points_to_it():
    model = ready(nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.InstanceNorm2d(2)))
    with pytest.raises(fs.SlicingError, match=r"layerwise\(model\)"):
        fs.HaloSlicer.for_model(model, randn(1, 1, 40, 40), (..., 16, 16))


def test_progress_reaches_the_end(capsys):
    fs.layerwise(small_net(nn.InstanceNorm2d), memory="100kB", progress=True)(randn(1, 1, 60, 50))
    assert "100/100" in capsys.readouterr().err


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small_net().train(), r"BatchNorm2d\) is in training mode.*model.eval\(\) first\.$"),
        (lambda: Module(lambda x: x if x.sum() > 0 else -x), "branches on its input's values.*SlidingSlicer"),
        (lambda: Module(lambda x: x[x > 0]), "makes a number or a shape from the input's values.*SlidingSlicer"),
        (lambda: Module(lambda x: torch.from_numpy(np.tanh(x.numpy()))), "cannot be read.*SlidingSlicer"),
        (lambda: Module(lambda x: x.as_strided((3, 3), (1, 1))), "lies in memory"),
        (lambda: torch.jit.script(nn.ReLU()), "TorchScript.*SlidingSlicer"),
        (lambda: nn.LazyConv2d(2, 1), "lazy layers"),
        (lambda: Counting().eval(), "changes calls as it runs"),
        (lambda: nn.Conv2d(3, 2, 1), r"cannot be read for inputs of shape \[\(1, 1, 60, 50\)\]"),
        (lambda: Module(lambda x: setattr(y := x + 1, "data", x) or y), "assigns to a tensor's `data`"),
        (lambda: Module(lambda x: (x, torch.distributions.Normal(x, 1, False))), "returns a Normal"),
        (lambda: nn.Conv3d(2, 2, 1), "lack an axis for the batch"),
        (lambda: Module(lambda x: None), "gives no tensor"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.layerwise(make())(randn(1, 1, 60, 50))


@pytest.mark.parametrize(("model", "x"), [(jnp.tanh, jnp.ones((1, 1, 8, 8))), (np.tanh, np.ones((1, 1, 8, 8)))])
def test_a_function_of_another_framework_is_sent_to_the_slicers(model, x):
    with pytest.raises(fs.SlicingError, match="JAX, ONNX and NumPy models are cut with slicers"):
        fs.layerwise(model)(x)


def test_tiny_bands_are_warned_of():
    with pytest.warns(fs.SlicingWarning, match="tiny bands"):
        fs.layerwise(small_net(), memory="8kB").lazy(randn(1, 1, 600, 500))


def test_bad_arguments():
    model, x = small_net(), randn(1, 1, 20, 16)
    with pytest.raises(TypeError, match="cannot be called"):
        fs.layerwise("model.pt")
    with pytest.raises(TypeError, match="needs a dense array"):
        fs.layerwise(model)([1, 2])
    with pytest.raises(fs.SlicingError, match="has dtype int16: convert it"):
        fs.layerwise(model)(x.short())
    with pytest.raises(fs.SlicingError, match="no cells"):
        fs.layerwise(model)(x[:0])
    with pytest.raises(TypeError, match="masked array"):
        fs.layerwise(model)(np.ma.masked_less(x.numpy(), 0))
    with pytest.raises(fs.SlicingError, match="memory='1000B' is too small") as refusal:
        fs.layerwise(model, memory=1000)(x)
    enough = str(refusal.value).partition("at least memory='")[2].partition("'")[0]
    equal(fs.layerwise(model, memory=enough)(x), model(x))
