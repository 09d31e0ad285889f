import numpy as np
import pytest

from freshrank.kernels.tables import DroppedUpdates
from freshrank.models.linear import stacking
from freshrank.models.linear.blocks import Block
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation, Schedule


def walk(stacker, inputs, labels, on_time=1.0):
    """Show each row and learn its label. Return what was added to the others' logits, all 0."""
    logged, logits = np.zeros((len(inputs), stacking.WIDTH), np.float32), np.zeros((len(inputs), 1))
    logged[:, : inputs.shape[1]] = inputs
    operation = np.resize(np.int8([Operation.PREDICT, Operation.LEARN]), 2 * len(inputs))
    row = np.arange(len(inputs)).repeat(2)
    targets = Targets.plain(Schedule(operation, row, np.float32(labels)[row, None]))
    targets.on_time[:] = on_time
    stacker.walk(targets, logits, logged)
    return logits[:, 0]


def new_stacker(dropped=None):
    return stacking.Stacker(Block("p_like", (0,)), 0, dropped or DroppedUpdates())


def test_one_label_moves_the_logit_as_a_kalman_filter_would():
    variance = 0.01 * (3**2 + 1)  # of the logit, with the intercept
    added = walk(new_stacker(), np.full((2, 1), 3), [1, 1])
    assert added == pytest.approx([0, 0.5 * variance / (1 + variance / 4)])


def test_it_finds_a_signal_between_two_close_inputs_and_drops_it_when_labels_are_late():
    random, stacker = np.random.default_rng(0), new_stacker()
    common, signal = 10 * random.normal(size=20_000), random.normal(size=20_000)
    inputs = np.column_stack([common + signal, common])
    labels = random.random(20_000) < 1 / (1 + np.exp(-signal))
    assert np.abs(walk(stacker, inputs, labels) - signal)[-2000:].mean() < 0.12
    assert np.abs(walk(stacker, inputs, 0 * labels, on_time=0))[-2000:].max() < 1e-3


def test_an_input_that_is_not_finite_is_dropped_and_counted():
    stacker = new_stacker(dropped := DroppedUpdates())
    assert walk(stacker, np.array([[np.nan], [1]]), [1, 1])[1] == 0
    assert dropped.values[0] == 1
