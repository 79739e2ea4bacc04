"""Helpers for the tests of layerwise."""

import contextlib
import logging
import re

import torch

import fe_slicing as fs
from fe_slicing.layers import _job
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
        if isinstance(part, torch.nn.modules.batchnorm._NormBase | torch.nn.GroupNorm | torch.nn.LayerNorm):
            for weight in (*part.parameters(), *part.buffers()):
                if weight.is_floating_point():
                    weight.data.uniform_(0.5, 1.5)
    return model.double().eval().requires_grad_(False)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def job_of(model, *inputs, memory):
    run = fs.layerwise(model, memory=memory)
    with torch.no_grad():
        return Job(run._options, dict(enumerate(inputs)), run._memory)


def steps_of(job):
    return [*job.plan.steps, *job.plan.last_steps]


@contextlib.contextmanager
def in_bands(monkeypatch, rows=None):
    """Never make the whole call. With `rows`, bands are that low whatever the budget."""
    with monkeypatch.context() as patch:
        patch.setattr(_job, "whole_call_bytes", lambda layers: float("inf"))
        yield


def equal(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
