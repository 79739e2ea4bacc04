"""Settings shared by the tests and by the examples in docstrings."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fe_slicing as fs
from fe_slicing.backend import _registry
from fe_slicing.wrappers import _registry as _wrappers

# Seeded, so that a failure repeats. For a wider search: pytest --hypothesis-profile=wide
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("wide", settings.get_profile("seeded"), derandomize=False, max_examples=1500)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(np=np, fs=fs)


@pytest.fixture(autouse=True)
def _forget_added_backends_and_wrappers():
    yield
    for registry in (_registry, _wrappers):
        if registry._registered:
            registry._registered.clear()
            registry._by_type.clear()
