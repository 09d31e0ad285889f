"""A step as a CUDA graph must agree with the host's."""

from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from benchmarks import gpu_rows
from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.tables import CHANGED, SHIPPED
from freshrank.models.engines import graphs
from freshrank.models.nn.tensors import leaves
from freshrank.models.unirec.engines import Engine, GraphedEngine, engine_for
from freshrank.models.unirec.inputs import NO_SLOT
from freshrank.models.unirec.model import UniRec
from freshrank.models.unirec.sampling import largest_shapes
from freshrank.models.unirec.vectors import INITIAL_SPREAD, ItemVectors
from tests.models.graphs import Operations, simulate_graphs

HISTORY, CPU = 6, torch.device("cpu")
# At a usual rate, Adam would blow the rounding error of a gradient of 0 up to a whole step.
SMALL = UniRecOptions(
    size=8, time_size=4, minibatch=16, negatives=32, learning_rate=1e-9, curriculum_clicks=40
)
OPTIONS = {
    "default": SMALL,
    "two blocks, both views": replace(SMALL, blocks=2, train_both_views=True),
    "no enhancement": replace(SMALL, item_enhancement=False, sequence_enhancement=False),
    "no time": replace(SMALL, interval_view=False, calendar_view=False),
}


def clicks(count, longest=HISTORY, seed=0):
    batch, _ = gpu_rows.rows(count, HISTORY, seed)
    lengths = np.random.default_rng(seed).integers(longest + 1, size=(count, 1, 1))
    batch.views.history[:] *= np.arange(HISTORY) < lengths
    return gpu_rows.clicks(batch)


def model_of(options, engine, device=CPU):
    model = UniRec(options, gpu_rows.Items(), HISTORY, 0, device, engine)
    model.read_attributes_from(gpu_rows.attributes)
    return model


def trained(model):
    """With nothing left to chance, as each engine has draws of its own."""
    model.vectors.begin_on_host(np.arange(gpu_rows.ITEMS), np.random.default_rng(0))
    for block in model._encoder.blocks:
        block.attention.noise.data.zero_()
    for seed, (count, longest) in enumerate([(3, 0), (32, HISTORY), (5, 2), (1, HISTORY)]):
        model.learn(clicks(count, longest, seed))
        model.flush()
    return {name: torch.as_tensor(table.values) for name, table in model.tables().items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_graph_learns_what_the_host_does(monkeypatch, name):
    model = model_of(OPTIONS[name], GraphedEngine)
    captures = simulate_graphs(monkeypatch, model.tables())
    expected = trained(model_of(OPTIONS[name], Engine))
    torch.testing.assert_close(trained(model), expected, rtol=1e-3, atol=2e-5)
    assert len(captures) == 1


def test_a_step_that_cannot_be_captured_runs_without_a_graph(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "capture", MagicMock(side_effect=graphs.UncapturableError("no")))
    found, expected = (trained(model_of(SMALL, kind)) for kind in (GraphedEngine, Engine))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
    assert caplog.messages == ["UniRec trains without a CUDA graph, and so more slowly: no"]


def test_a_graph_begins_and_marks_the_items_that_it_reads_and_no_others(monkeypatch):
    model = model_of(replace(SMALL, embedding_rate=1e-9, attribute_rate=0), GraphedEngine)
    simulate_graphs(monkeypatch, model.tables())
    model.learn(clicks(48))
    vectors, sums, _ = model.vectors.tables().values()
    read = vectors.dirty == CHANGED
    assert (read == vectors.values.any(1).numpy()).all() and (read == sums.host.astype(bool)).all()
    assert not read[NO_SLOT]
    assert vectors.values[read].std() == pytest.approx(INITIAL_SPREAD, rel=0.1)
    assert len(vectors.values[read].unique(dim=0)) == read.sum() > 100


def test_a_graph_reads_nothing_back_and_uses_no_host_memory():
    """A meta tensor has no values, so to wait for one or to size anything by one is an error."""
    options = replace(OPTIONS["two blocks, both views"], dropout=0.3)
    model = model_of(options, GraphedEngine, torch.device("meta"))
    model.learn(clicks(16))
    with Operations() as graph:
        model.engine._replay()
    assert graph.devices() == {"meta"}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_most_varied_batch_fits_the_largest_shapes(name):
    options, random = OPTIONS[name], np.random.default_rng(0)
    varied = gpu_rows.clicks(gpu_rows.rows(options.minibatch, HISTORY, 0)[0])
    for keys in (varied.item, varied.before.keys, varied.before.passed):
        keys[:] = random.integers(1, gpu_rows.ITEMS, keys.shape)
    varied.before.times_s[:] = -np.sort(-random.uniform(0, 1e10, varied.before.keys.shape))
    model = model_of(options, Engine)
    for uniform in (False, True):
        varied.before.uniform[:] = uniform
        batch = model._sampler.sample(varied, model.prior(), 0.5, random)
        for column, shape in zip(leaves(batch), largest_shapes(options, HISTORY), strict=True):
            assert np.less_equal(column.shape, shape).all()


def test_training_ignores_the_callers_grad_mode_and_keeps_its_threads():
    model, threads = model_of(SMALL, Engine), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with torch.no_grad():
            model.learn(clicks(16))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert model.engine.adam.tables()["moments"].values.any()


def test_a_gpu_takes_the_graph():
    chosen = [engine_for(torch.device(name)) for name in ("cpu", "cuda")]
    assert chosen == [Engine, GraphedEngine]


def test_the_hosts_copy_of_the_vectors_fetches_only_the_rows_that_changed():
    vectors, slots = ItemVectors(6, 2, 0.1, CPU), np.array([1, 4])
    table = vectors.tables()["vectors"]
    vectors.begin_on_host(slots, np.random.default_rng(0))
    table.write(np.array([2]), np.ones((1, 2), np.float32))
    table.dirty[:] = SHIPPED
    assert np.array_equal(table.mirrored(), table.values)
    table.values[[3, 4]] = 7
    vectors.mark(np.array([4]))
    vectors.reset(np.array([1]))
    assert table.mirrored()[:5, 0].tolist() == [0, 0, 1, 0, 7]
