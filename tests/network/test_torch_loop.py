"""Several steps through a Network equal the plain torch loop, over the set-ups that people really use."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fe_slicing as fs
from tests.network.models import weights_of
from tests.support import close, noise, same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
IMAGES, TOKENS = (
    torch.from_numpy(noise(6, 5, 5, 3)).permute(0, 3, 1, 2),
    torch.from_numpy(noise(6, 4, dtype="int64") % 9),
)
ROWS = torch.from_numpy(noise(6, 3))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1))


def layers():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def tied():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 9))
    model[1].weight = model[0].weight
    return model


def frozen():
    model = layers()
    model[0].requires_grad_(False)
    return model


def hooked():
    model = layers()
    model[0].weight.register_hook(lambda gradient: gradient * 3)
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5) is None or None)
    return model


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant, input_has_gradient=True):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.block, self.reentrant, self.input_has_gradient = block, reentrant, input_has_gradient

    def forward(self, x):
        x = x.clone().requires_grad_(self.input_has_gradient)
        for number, block in enumerate([*self.blocks, self.blocks[0]][: 2 + (self.block == "tied")]):
            is_checkpointed = self.training and number == (0 if self.block == "tied" else self.block)
            x = (checkpoint(block, x, use_reentrant=self.reentrant) if is_checkpointed else block(x)).tanh()
        return x


def sgd(weights):
    return torch.optim.SGD(weights, 0.1, momentum=0.9)


SET_UPS = {
    "fused AdamW on HWC images": (convolutions, lambda w: torch.optim.AdamW(w, 0.01, fused=True), IMAGES),
    "fused SGD on HWC images": (convolutions, lambda w: torch.optim.SGD(w, 0.1, 0.9, fused=True), IMAGES),
    "foreach Adam": (convolutions, lambda w: torch.optim.Adam(w, 0.01, foreach=True, weight_decay=0.1), IMAGES),
    "channels last": (
        lambda: convolutions().to(memory_format=torch.channels_last),
        lambda w: torch.optim.Adam(w, 0.01, fused=True),
        IMAGES.contiguous(),
    ),
    "tied": (tied, sgd, TOKENS),
    "frozen": (frozen, lambda w: torch.optim.AdamW(w, 0.01), ROWS),
    "sparse embedding": (lambda: nn.Embedding(9, 3, sparse=True), lambda w: torch.optim.SparseAdam(list(w)), TOKENS),
    "sparse and dense": (lambda: nn.Sequential(nn.Embedding(9, 3, sparse=True), layers()), sgd, TOKENS),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), sgd, ROWS),
    "hooks": (hooked, sgd, ROWS),
    "reentrant checkpoint first": (lambda: Checkpointed(0, True), sgd, ROWS),
    "reentrant checkpoint last": (lambda: Checkpointed(1, True), sgd, ROWS),
    "reentrant checkpoint tied": (lambda: Checkpointed("tied", True), sgd, ROWS),
    "checkpoint": (lambda: Checkpointed(0, False, False), sgd, ROWS),
    "scripted": (lambda: torch.jit.script(layers()), sgd, ROWS),
    "traced": (lambda: torch.jit.trace(layers(), ROWS), sgd, ROWS),
    "exported": (
        lambda: torch.export.export(layers(), (ROWS,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module(),
        sgd,
        ROWS,
    ),
    "compiled": (lambda: torch.compile(layers(), backend="aot_eager"), sgd, ROWS),
    "data parallel": (lambda: nn.DataParallel(layers()), sgd, ROWS),
}


def network_for(model, size, *middle):
    ops = [fs.ModelOp(model, "x", "p"), *middle, fs.MeanSquaredError(("p", "y"), "loss")]
    slicers = [fs.ConcatSlicer(size, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")] if size else None
    return fs.Network([*ops, fs.UpdateOp(model, "loss", merge_grad="batch" if size else 1)], slicers=slicers)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", SET_UPS)
def test_a_network_trains_as_the_plain_loop_does(name, size):
    make, make_optimizer, x = SET_UPS[name]
    torch.manual_seed(0)
    plain = make()
    torch.manual_seed(0)
    model, optimizer = fs.build(make, make_optimizer), make_optimizer(plain.parameters())
    network, y, start = network_for(model, size), torch.randn_like(plain(x)), weights_of(plain)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(plain(x), y)).backward()
        optimizer.step()
        close(network.transform({"x": x, "y": y}, "train")["loss"], loss)
        network.transform({"x": x, "y": y}, "eval")
    close(weights_of(model), weights_of(plain))
    assert abs(weights_of(model) - start).max() > 1e-3


@pytest.mark.parametrize("size", [None, 4])
def test_a_weight_that_only_the_optimizer_has_is_trained(size):
    plain, gains, y = layers(), [nn.Parameter(torch.ones(3)) for _ in range(2)], ROWS.flip(0)
    model = fs.build(lambda: copy.deepcopy(plain), lambda weights: sgd([*weights, gains[0]]))
    network = network_for(model, size, fs.LambdaOp(lambda p: p * gains[0], "p", "p"))
    optimizer = sgd([*plain.parameters(), gains[1]])
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(ROWS) * gains[1], y).backward()
        optimizer.step()
        network.transform({"x": ROWS, "y": y}, "train")
    close(*gains)
    assert (gains[0] != 1).all()


def test_a_checkpoint_that_cuts_its_block_off_is_refused():
    model = fs.build(lambda: Checkpointed(0, True, False), sgd)
    with pytest.warns(UserWarning), pytest.raises(fs.SlicingError, match="blocks.0.weight would never.*use_reentrant"):
        network_for(model, None).transform({"x": ROWS, "y": ROWS}, "train")


def test_a_checkpoint_leaves_no_gradient_on_another_model():
    model, other = fs.build(lambda: Checkpointed(0, True), sgd), layers()
    network_for(model, None, fs.ModelOp(other, "p", "p")).transform({"x": ROWS, "y": ROWS}, "train")
    assert [weight.grad for weight in other.parameters()] == [None] * 4


def test_ready_made_gradients_get_their_weights_layout():
    plain = nn.Linear(3, 2, bias=False)
    model = fs.build(lambda: copy.deepcopy(plain), lambda weights: torch.optim.SGD(weights, 1, fused=True))
    network = fs.Network([fs.LambdaOp(lambda g: [g.T], "g", "gs"), fs.UpdateOp(model, "loss", gradients="gs")])
    network.transform({"g": noise(3, 2)}, "train")
    close(model.weight, fs.to_number(plain.weight) - noise(3, 2).T)
    with pytest.raises(fs.SlicingError, match=r"shape \(1, 3\) for a weight of shape \(2, 3\)"):
        network.transform({"g": noise(3, 1)}, "train")


class OneList(nn.Module):
    def forward(self, xs: list[torch.Tensor]):
        return xs[0] - xs[1]


class Two(nn.Module):
    def forward(self, a, b):
        return a - b


@pytest.mark.parametrize(("kind", "example"), [(OneList, ([ROWS, ROWS + 1],)), (Two, (ROWS, ROWS + 1))])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, example: torch.jit.script(model),
        lambda model, example: torch.jit.freeze(torch.jit.script(model.eval())),
        torch.jit.trace,
        lambda model, example: torch.export.export(model, example).module(),
        lambda model, example: torch.compile(model, backend="eager"),
        lambda model, example: nn.DataParallel(torch.compile(model, backend="eager")),
    ],
)
def test_a_wrapped_model_gets_its_inputs_in_its_own_form(kind, example, wrap):
    network = fs.Network([fs.ModelOp(wrap(kind(), example), ("a", "b"), "c")])
    for mode in ("train", "infer"):
        same(network.transform({"a": 3 * ROWS, "b": ROWS}, mode)["c"], 3 * ROWS - ROWS)


def test_a_scripted_model_that_is_left_in_training_is_refused():
    with pytest.raises(fs.SlicingError, match="is in training mode"):
        fs.sliced(torch.jit.script(nn.Sequential(nn.Dropout())), fs.ConcatSlicer(2))(ROWS)


def test_a_class_weighted_loss_needs_its_own_weight():
    weights, y = torch.tensor([1.0, 9.0]), torch.tensor([0, 0, 0, 1])

    def update(size, **options):
        model = fs.build(lambda: nn.Linear(1, 2, bias=False), lambda weights: torch.optim.SGD(weights, 1))
        nn.init.zeros_(model.weight)
        ops = [
            fs.ModelOp(model, "x", "p"),
            fs.LambdaOp(nn.CrossEntropyLoss(weights), ("p", "y"), "loss"),
            fs.LambdaOp(lambda y: weights[y].sum(), "y", "mass"),
            fs.UpdateOp(model, "loss", merge_grad="batch", **options),
        ]
        slicers = [fs.ConcatSlicer(size, slice=("x", "y"), unslice=None), fs.MeanUnslicer(("loss", "mass"))]
        fs.Network(ops, slicers=slicers).transform({"x": np.ones((4, 1)), "y": y}, "train")
        return model.weight[1, 0].item()

    with pytest.raises(fs.SlicingError, match="`weight`"):
        update(2)
    assert 0 < update(4) == pytest.approx(update(2, weight="mass"))


@pytest.mark.parametrize("merge_grad", [1, "batch"])
@pytest.mark.parametrize("updated", [1, 2])
def test_two_models_that_share_an_optimizer_step_once(merge_grad, updated):
    plain = nn.Sequential(layers(), layers())
    ours = copy.deepcopy(plain)
    shared, optimizer = (torch.optim.Adam(model.parameters(), 0.1) for model in (ours, plain))
    models = fs.build(lambda: list(ours), lambda weights: shared)
    ops = [fs.ModelOp(models[0], "x", "h"), fs.ModelOp(models[1], "h", "p"), fs.MeanSquaredError(("p", "x"), "e")]
    network = fs.Network([*ops, *(fs.UpdateOp(m, "e", merge_grad=merge_grad, defer=True) for m in models[:updated])])
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(ROWS), ROWS).backward()
        optimizer.step()
        network.transform({"x": ROWS}, "train")
    close(weights_of(ours), weights_of(plain))


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_through_a_model_that_has_stepped_names_defer(fused):
    first, second = fs.build(lambda: [layers(), layers()], lambda weights: torch.optim.SGD(weights, 0.1, fused=fused))
    ops = [fs.ModelOp(first, "x", "h"), fs.ModelOp(second, "h", "p"), fs.MeanSquaredError(("p", "x"), "e")]
    with pytest.raises(RuntimeError, match="defer=True"):
        fs.Network([*ops, fs.UpdateOp(second, "e"), fs.UpdateOp(first, "e")]).transform({"x": ROWS}, "train")


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(fs.SlicingError, match="LBFGS needs a closure"):
        network_for(fs.build(layers, torch.optim.LBFGS), None).transform({"x": ROWS, "y": ROWS}, "train")


def test_an_optimizer_of_some_other_model_is_refused():
    with pytest.raises(fs.SlicingError, match="holds none of the model's weights"):
        network_for(fs.build(layers, lambda _: sgd(layers().parameters())), None).transform(
            {"x": ROWS, "y": ROWS}, "train"
        )
