"""A torch module that was left in training mode is refused before it changes."""

import functools

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import close, noise, same

X = torch.from_numpy(noise(2, 3, 16))
WINDOWS = fs.SlidingSlicer((-1, -1, 4))
MODELS = {}


def from_the_globals(x):
    return MODELS["net"](x)


class Holder:
    def __init__(self, net):
        self.parts = {"nets": [net]}

    def predict(self, x):
        return self.parts["nets"][0].forward(x)

    __call__ = predict


class StochasticDepth(torch.nn.Module):
    def forward(self, x):
        return x * torch.rand(()).round() if self.training else x


WAYS_IN = {
    "directly": lambda net: net,
    "closure": lambda net: lambda x: net(x).relu(),
    "default": lambda net: lambda x, net=net: net(x),
    "global": lambda net: lambda x: from_the_globals(x),
    "partial": lambda net: functools.partial(lambda net, x: net(x), net),
    "method": lambda net: Holder(net).predict,
    "object": Holder,
    "decorated": lambda net: torch.no_grad()(lambda x: net(x)),
    "inner sliced": lambda net: fs.sliced(net, fs.FlipSlicer(2)),
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "scripted": lambda net: (lambda scripted: lambda x: scripted(x))(torch.jit.script(net)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("way", WAYS_IN)
def test_batch_norm_is_refused_however_it_is_reached(way, monkeypatch):
    net = torch.nn.Sequential(torch.nn.Conv1d(3, 3, 1), norm := torch.nn.BatchNorm1d(3))
    monkeypatch.setitem(MODELS, "net", net)
    with pytest.raises(fs.SlicingError, match=r"\(BatchNorm1d\) is in training mode.*model.eval\(\).*gradients=True"):
        fs.sliced(WAYS_IN[way](net), WINDOWS)(X)
    assert (norm.num_batches_tracked, norm.training, len(norm._forward_pre_hooks)) == (0, True, 0)


@pytest.mark.parametrize("options", [{"slices_per_call": 2}, {"workers": 2}, {"memory": "1MB"}])
def test_on_every_path_and_in_a_later_call(options):
    tiled = fs.sliced(lambda x: norm(x), WINDOWS, **options)
    norm = torch.nn.BatchNorm1d(3).eval()
    close(tiled(X), norm(X))
    norm.train()
    for call in (tiled, tiled.verify, functools.partial(tiled.store, np.empty(X.shape))):
        with pytest.raises(fs.SlicingError, match="training mode"):
            call(X)
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Dropout(),
        torch.nn.InstanceNorm1d(3, track_running_stats=True),
        torch.nn.RReLU(),
        torch.nn.GRU(4, 4, 2, dropout=0.5),
        StochasticDepth(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_other_layers_that_act_on_the_mode(layer):
    with pytest.raises(fs.SlicingError, match="training mode"):
        fs.sliced(torch.nn.Sequential(layer), WINDOWS)(X)


def test_layers_that_do_not_and_modules_that_are_not_called():
    layers = [torch.nn.Dropout(0), torch.nn.InstanceNorm1d(3), torch.nn.BatchNorm1d(3, track_running_stats=False)]
    net = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(4, 1, dropout=0, batch_first=True))
    close(fs.sliced(net, WINDOWS)(X), fs.sliced(net.eval(), WINDOWS)(X), 1e-4)
    parts = {"used": torch.nn.Tanh(), "unused": torch.nn.BatchNorm1d(3)}
    close(fs.sliced(lambda x: parts["used"](x), WINDOWS)(X), X.tanh())


def test_a_function_that_calls_eval_itself():
    norm = torch.nn.BatchNorm1d(3)
    close(fs.sliced(lambda x: norm.eval()(x), WINDOWS)(X), norm(X))


def test_an_eval_model_may_have_its_dropout_on_but_not_its_batch_norm():
    net = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(3), dropout := torch.nn.Dropout()).eval()
    dropout.train()
    for model in (net, torch.nn.Sequential(net), lambda x: dropout(net(x))):
        assert (fs.sliced(model, WINDOWS)(X) == 0).any()
    norm.train()
    with pytest.raises(fs.SlicingError, match="running statistics would change"):
        fs.sliced(net, WINDOWS)(X)


def test_gradients_allow_training_with_no_extra_call():
    norm = torch.nn.BatchNorm1d(3)
    fs.sliced(fs.sliced(lambda x: norm(x), fs.ConcatSlicer(2)), WINDOWS, gradients=True, slices_per_call=2)(X)
    assert norm.num_batches_tracked == 4
    with pytest.raises(fs.SlicingError, match="workers=1"):
        fs.sliced(norm, WINDOWS, gradients=True, workers=2)(X)
    same(norm.num_batches_tracked, np.int64(4))


def test_for_model_refuses_a_function_around_a_model_in_training_mode():
    model = torch.nn.BatchNorm1d(1)
    with pytest.raises(fs.SlicingError, match=r"BatchNorm1d is in training mode.*model.eval\(\)"):
        fs.HaloSlicer.for_model(lambda x: model(x).relu(), torch.rand(1, 1, 64), (..., 16))
    assert model.num_batches_tracked == 0
