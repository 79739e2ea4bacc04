"""Helpers for the tests of layerwise."""

import torch

import fe_slicing as fs
from fe_slicing.layers._job import Job


class Module(torch.nn.Module):
    """A function of the inputs and of some layers, as a module."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.fn(*inputs, *self.layers)


def ready(model):
    """In float64 and eval mode, with norms that do something."""
    for part in model.modules():
        if "Norm" in type(part).__name__:
            for weight in (*part.parameters(), *part.buffers()):
                if weight.is_floating_point():
                    weight.data.uniform_(0.5, 1.5)
    return model.double().eval().requires_grad_(False)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def small_net(norm=torch.nn.BatchNorm2d, channels=8):
    """A U-Net with one level below the top, for lengths that are even."""

    def block(before, stride=1):
        return torch.nn.Sequential(torch.nn.Conv2d(before, channels, 3, stride, 1), norm(channels), torch.nn.ReLU(True))

    def forward(x, first, down, up, last, head):
        skip = first(x)
        return head(last(torch.cat([skip, up(down(skip))], 1)))

    up, head = torch.nn.ConvTranspose2d(channels, channels, 2, 2), torch.nn.Conv2d(channels, 3, 1)
    return ready(Module(forward, block(1), block(channels, 2), up, block(2 * channels), head))


def plan_of(model, *inputs, memory):
    run = fs.layerwise(model, memory=memory)
    with torch.no_grad():
        return Job(run._options, dict(enumerate(inputs)), run._memory).plan


def passes_in(plan):
    return [step for step in (*plan.steps, *plan.last_steps) if step.sweep]


def equal(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
