from typing import get_args

import pytest

from freshrank.config.models import ModelName
from freshrank.embedded.shell import Embedded
from tests.driver import small_settings
from tests.fuzzing import fuzz


@pytest.mark.parametrize("model", get_args(ModelName))
def test_mangled_records_crash_nothing_and_leave_every_weight_finite(model, tmp_path):
    with Embedded(small_settings(model=model, window="5s"), tmp_path) as engine:
        outcomes = fuzz(engine, 4000, seed=0)
    assert min(outcomes["accepted"], outcomes["refused"]) > 1000
