"""NUMBA_BOUNDSCHECK=1 reaches every kind of helper, and the intrinsics that use raw addresses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from freshrank.kernels import jit
from freshrank.models.linear import vectors

SIZE = 16


def reader():
    """A new function each time, since a decorator registers the very one that it is given."""

    def read(values, at):
        return values[at]

    return read


ROUTINE, INLINED = jit.routine(reader()), jit.inlined(reader())
SPLICED = jit.spliced(reader())
SUMMING = jit.summing_routine(reader())

# The last element that each one touches is number `at`.
USES = {
    "kernel": jit.kernel(lambda values, at: values[at]),
    "loop": jit.loop(lambda values, at: values[at]),
    "routine": jit.loop(lambda values, at: ROUTINE(values, at)),
    "inlined": jit.loop(lambda values, at: INLINED(values, at)),
    "spliced": jit.loop(lambda values, at: SPLICED(values, at)),
    "summing": jit.loop(lambda values, at: SUMMING(values, at)),
    "copy from": jit.loop(lambda values, at: jit.copy(values, at - 1, values, 0, 2)),
    "copy to": jit.loop(lambda values, at: jit.copy(values, 0, values, at - 1, 2)),
    "vector": jit.loop(
        lambda values, at: vectors.load(values, at - 1, vectors.lanes_for((0, 1), 0.0))[0]
    ),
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
        use(values, SIZE - 1)
        try:
            use(values, SIZE)
        except IndexError:
            print(name)
