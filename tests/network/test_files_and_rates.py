"""Files of weights and optimizers load whatever wrapped the model, and groups of weights keep their rates apart."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fe_slicing as fs
from tests.network.models import weights_of
from tests.support import close, same


class Holder(nn.Module):
    """Its own part has the name that DataParallel gives to what it wraps."""

    def __init__(self):
        super().__init__()
        self.module, self.norm = nn.Linear(3, 2), nn.BatchNorm1d(2)


def compiled(model):
    return torch.compile(model, backend="eager")


def partly_compiled(model):
    model.norm = compiled(model.norm)
    return model


WRAPPERS = [
    lambda model: model,
    compiled,
    nn.DataParallel,
    lambda model: compiled(nn.DataParallel(model)),
    lambda model: nn.DataParallel(partly_compiled(model)),
]


@pytest.mark.parametrize("loaded_in", WRAPPERS)
@pytest.mark.parametrize("saved_in", WRAPPERS)
def test_weights_load_with_any_wrapper(saved_in, loaded_in, tmp_path):
    saved = saved_in(Holder())
    torch.save(saved.state_dict(), tmp_path / "with prefixes.pt")
    for path in (fs.save_model(saved, tmp_path), tmp_path / "with prefixes.pt"):
        fs.load_model(fresh := loaded_in(Holder()), path)
        same(weights_of(fresh), weights_of(saved))
        same(weights_of(fs.build(lambda: loaded_in(Holder()), None, path)), weights_of(saved))
    (plain := Holder()).load_state_dict(torch.load(fs.save_model(saved, tmp_path)))
    same(weights_of(plain), weights_of(saved))


def test_the_weights_of_another_model_do_not_load(tmp_path):
    with pytest.raises(RuntimeError, match="Missing key"):
        fs.load_model(compiled(Holder()), fs.save_model(nn.Linear(3, 2), tmp_path))


@pytest.mark.parametrize("rate", [np.float64(0.25), np.float32(0.25), np.int64(2)])
def test_an_optimizer_with_numpy_numbers_loads(rate, tmp_path):
    model = fs.build(Holder, lambda weights: torch.optim.SGD(weights, rate, np.float64(0.5)))
    path, allowed = fs.save_model(model, tmp_path, "net", save_optimizer=True), torch.serialization.get_safe_globals()
    assert torch.load(tmp_path / "net_opt.pt")["param_groups"][0]["lr"] == rate
    for _ in range(2):
        fs.load_model(fresh := fs.build(Holder, "sgd"), path, load_optimizer=True)
        assert [fresh.optimizer.param_groups[0][name] for name in ("lr", "momentum")] == [rate, 0.5]
        torch.save(model.optimizer.state_dict(), tmp_path / "net_opt.pt")  # With the NumPy numbers left in.
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("other", [Holder(), np.str_("text"), np.ones(2)])
def test_nothing_else_is_unpickled(other, tmp_path):
    torch.save({"lr": np.float64(1), "other": other}, tmp_path / "net.pt")
    with pytest.raises(pickle.UnpicklingError):
        fs.load_model(Holder(), tmp_path / "net.pt")


def two_groups(rates, epochs, traces=()):
    """The gradient of both weights is 1 at each of an epoch's two steps, so each ends at minus the sum of its rates."""

    def optimizer(weights):
        return torch.optim.SGD([{"params": [own], "lr": rate} for own, rate in zip(weights, rates, strict=True)])

    model = fs.build(lambda: nn.Linear(1, 1), optimizer, model_name="line")
    for weight in model.parameters():
        nn.init.zeros_(weight)
    network = fs.Network([fs.ModelOp(model, "x", "loss"), fs.UpdateOp(model, "loss")])
    schedule = fs.LRScheduler(model, lambda step: [0, 1, 2, 0, 4, 8][step - 1])
    pipeline = fs.Pipeline(fs.NumpyDataset({"x": np.ones((2, 1))}), batch_size=1)
    summary = fs.Estimator(pipeline, network, epochs, traces=[schedule, *traces], log_steps=1).fit("run")
    return weights_of(model), list(summary.history["train"]["line_lr"].values())


@pytest.mark.parametrize(
    ("rates", "shares"),
    [((1e-4, 1e-2), (0.01, 1)), ((torch.tensor(0.5), 0.125), (1, 0.25)), ((0, 0.1), (0, 1)), ((0, 0), (1, 1))],
)
def test_groups_keep_their_ratios_through_a_rate_of_zero(rates, shares):
    weights, logged = two_groups(rates, 3)
    close(weights, -15 * np.array(shares))
    assert logged == [0, 1, 2, 0, 4, 8]


def test_groups_keep_their_ratios_through_a_checkpoint_at_a_rate_of_zero(tmp_path):
    two_groups((1e-4, 1e-2), 2, [fs.RestoreWizard(tmp_path)])
    close(two_groups((1e-4, 1e-2), 3, [fs.RestoreWizard(tmp_path)])[0], np.array([-0.15, -15]))
