"""NUMBA_BOUNDSCHECK=1 reaches every kind of helper, and the intrinsics that use raw addresses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from freshrank.kernels import jit
from freshrank.models import lanes
from freshrank.models.linear import pairs

SIZE = 16


def read(values, at):
    return values[at]


ROUTINE, INLINED = jit.routine(read), jit.inlined(read)
SUMMING, ALLOCATOR = jit.summing_routine(read), jit.allocator(read)

# The last element that each one touches is number `at`.
USES = {
    "kernel": jit.kernel(lambda values, _, at: values[at]),
    "loop": jit.loop(lambda values, _, at: values[at]),
    "routine": jit.loop(lambda values, _, at: ROUTINE(values, at)),
    "inlined": jit.loop(lambda values, _, at: INLINED(values, at)),
    "summing": jit.loop(lambda values, _, at: SUMMING(values, at)),
    "allocator": jit.kernel(lambda values, _, at: ALLOCATOR(values, at)),
    "copy from": jit.loop(lambda values, _, at: jit.copy(values, at - 1, values, 0, 2)),
    "copy to": jit.loop(lambda values, _, at: jit.copy(values, 0, values, at - 1, 2)),
    "pair": jit.loop(lambda values, _, at: pairs.load(values, at - 1)[0]),
    "lanes": jit.loop(lambda _, rows, at: lanes.total(lanes.load(rows, 0, at + 1 - lanes.RUN))),
    "row of lanes": jit.loop(lambda _, rows, at: lanes.total(lanes.load(rows, at - SIZE + 1, 0))),
}


def test_a_step_past_the_end_raises():
    command = [sys.executable, "-m", "tests.kernels.test_bounds_checks"]
    variables = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()) == (0, list(USES)), done.stderr


if __name__ == "__main__":
    values = np.zeros(2 * SIZE, np.float32)[:SIZE]  # so that an unchecked step harms nothing
    for name, use in USES.items():
        use(values, values.reshape(1, SIZE), SIZE - 1)
        try:
            use(values, values.reshape(1, SIZE), SIZE)
        except IndexError:
            print(name)
