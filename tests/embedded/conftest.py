from contextlib import ExitStack

import pytest

from freshrank import Learner
from tests.driver import small_settings


@pytest.fixture
def new_learner():
    """With the linear model alone and a window of ten seconds, unless a test says otherwise."""
    with ExitStack() as stack:

        def start(**given):
            plain = {"model": "ftrl", "learned_retrieval": False, "window": "10s"}
            return stack.enter_context(Learner(small_settings(**plain | given)))

        yield start


@pytest.fixture
def learner(new_learner):
    return new_learner()
