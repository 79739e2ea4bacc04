"""`layerwise` on a device."""

import numpy as np
import pytest
import torch
from monai.networks import nets
from torch import nn

import fe_slicing as fs
from tests.device.support import DEVICE, measuring

NETWORKS = {
    "UNet": lambda: nets.UNet(2, 1, 3, (4, 8, 8), (2, 2), num_res_units=1),
    "SegResNet": lambda: nets.SegResNet(2, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)),
    "circular": lambda: nn.Sequential(*(nn.Conv2d(n, 8, 3, padding=1, padding_mode="circular") for n in (1, 8))),
    "pooled": lambda: nn.Sequential(nn.Conv2d(1, 16, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 2)),
}
X = np.random.default_rng(0).normal(size=(1, 1, 200, 32))


def built(name):
    torch.manual_seed(0)
    model = NETWORKS[name]().double().eval()
    return model, model(torch.tensor(X)).detach()


@pytest.mark.parametrize("memory", ["500kB", "1GB"])
@pytest.mark.parametrize("name", NETWORKS)
def test_it_gives_the_whole_calls_result_and_leaves_the_model_where_it_is(name, memory):
    model, expected = built(name)
    np.testing.assert_allclose(fs.layerwise(model, memory=memory, device=DEVICE)(X), expected, atol=1e-9)
    assert all(weight.is_cpu for weight in model.parameters())


def test_a_model_and_an_input_on_the_device_give_a_result_there():
    model, expected = built("UNet")
    result = fs.layerwise(model.to(DEVICE), memory="300kB")(torch.tensor(X).to(DEVICE))
    assert result.device == torch.device(DEVICE)
    np.testing.assert_allclose(result.cpu(), expected, atol=1e-9)


def test_store_and_lazy(tmp_path):
    model, expected = built("UNet")
    run = fs.layerwise(model, memory="500kB", device=DEVICE)
    np.testing.assert_allclose(run.store(tmp_path / "out.zarr", X)[...], expected, atol=1e-9)
    np.testing.assert_allclose(run.lazy(X)[:, :, 50:120], expected[:, :, 50:120], atol=1e-9)


def test_rows_that_wait_are_not_on_the_device():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.InstanceNorm2d(16))]
    model, x = nn.Sequential(*layers).bfloat16().eval(), torch.randn(1, 16, 4000, 16)
    with measuring() as cost:
        result = fs.layerwise(model, memory="1MB", device=DEVICE)(x)
    assert cost.peak < 1e6 < result.nbytes
    torch.testing.assert_close(result, model(x.bfloat16()), atol=0.1, rtol=0.05)
