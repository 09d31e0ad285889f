import pytest

from freshrank.models.engines.devices import torch_threads


@pytest.fixture(autouse=True)
def _one_thread():
    """As the engines have. On a busy machine, torch's threads spend their time waiting."""
    with torch_threads(1):
        yield
