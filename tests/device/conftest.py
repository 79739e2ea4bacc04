"""These tests change their process for good, and so run on their own: `pytest tests/device`."""

import gc
from pathlib import Path

import pytest


def pytest_collect_file(parent):
    """It runs before any test module is imported, and so before the devices are installed."""
    here, config = Path(__file__).parent, parent.config
    asked = ((config.invocation_params.dir / own.partition("::")[0]).resolve() for own in config.args)
    if not all(path.is_relative_to(here.resolve()) for path in asked):
        pytest.exit("tests/device would leak its devices into other tests. Run it in a pytest of its own.", 4)


@pytest.fixture(autouse=True)
def _no_races():
    from tests.device.support import ledger

    ledger.races.clear()
    yield
    assert not ledger.races


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    gc.freeze()  # Or each collection walks through every framework's objects.
