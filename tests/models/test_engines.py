"""Every way to run a network must agree with its torch modules under autograd."""

import gc
import weakref
from dataclasses import replace
from functools import cache, partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from freshrank.config import Settings
from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import take
from freshrank.models import registry
from freshrank.models.cpu.blocks import blocks_by_length
from freshrank.models.cpu.engine import CpuEngine
from freshrank.models.engines import graphs
from freshrank.models.engines.eager import GpuEngine
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.engines.tuned import TunedEngine
from freshrank.models.lanes import WIDTH
from freshrank.models.registry import build_model, build_network
from tests.models.cuda import Cuda
from tests.models.graphs import Operations, simulate_graphs
from tests.models.networks import HISTORY, gathered, random_batch, random_dfn, random_wide_deep

NETWORKS = {
    "wide-deep": random_wide_deep,
    "wide-deep, odd sizes": partial(random_wide_deep, embedding_size=11, layers=(9, 7, 5)),
    "wide-deep, no layers": partial(random_wide_deep, layers=()),
    "dfn": random_dfn,
    "dfn, odd sizes": partial(random_dfn, size=9, heads=3, attention_units=5),
    "dfn, in part": partial(random_dfn, clicks=False, external_attention=False),
}
both_models = pytest.mark.parametrize("name", ["wide-deep", "dfn"])
# At a usual rate, Adam would blow the rounding error of a gradient of 0 up to a whole step.
OPTIONS = DeepOptions(minibatch=70, learning_rate=1e-9, embedding_rows=1 << 12)
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=2e-5)


def batches():
    """Rows that fill no block; one row; candidates of a few users; users with no history."""
    candidates, newcomers = random_batch(70, seed=3), random_batch(5, seed=4)
    owners = np.repeat([0, 1, 2], [40, 3, 27])
    newcomers.views.history[:] = 0
    shared = candidates._replace(views=take(candidates.views, owners))
    return [random_batch(37, seed=1), random_batch(1, seed=2), shared, newcomers]


def run(engine):
    """Train on each batch in turn, predicting the next beside it. Return all that came of it."""
    random, results = np.random.default_rng(0), {}
    minibatches = [gathered(engine.network, batch) for batch in batches()]
    for turn, minibatch in enumerate(minibatches):
        logits, step = engine.forward([minibatch, *minibatches[turn + 1 : turn + 2]])
        step(random.standard_normal((len(minibatch.dense), logits.shape[1]), np.float32))
        results[f"logits {turn}"] = torch.tensor(logits)
        results[f"gradient {turn}"] = engine.adam.tables()["moments"].values[0, 0].clone()
    return results | {name: one.values for name, one in engine.network.embeddings.tables().items()}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_handwritten_passes_match_autograd(name):
    assert_close(*(run(kind(NETWORKS[name](), OPTIONS)) for kind in (CpuEngine, GpuEngine)))


def test_blocks_are_sorted_by_length_and_a_much_read_history_has_its_own():
    owner = np.repeat([0, 1, 2, 3], [2, WIDTH + 1, 1, 1])
    blocks = blocks_by_length(owner, np.array([4, 3, 4, 0]), 4)
    assert [sorted(set(block)) for block in blocks.tolist()] == [
        [WIDTH + 4],
        list(range(2, WIDTH + 2)),
        [WIDTH + 2],
        [0, 1, WIDTH + 3],
    ]


def weights(engine):
    return engine.adam.tables()["weights"].values.clone()


@both_models
def test_padded_graphs_match_the_eager_step_as_they_grow_and_after_a_load(monkeypatch, name):
    eager, graphed = (kind(NETWORKS[name](), OPTIONS) for kind in (GpuEngine, GraphedEngine))
    captures = simulate_graphs(monkeypatch, graphed.network.tables() | graphed.adam.tables())
    assert_close(run(graphed), run(eager))
    assert len(captures) == 2

    for engine in (eager, graphed):
        engine.adam.tables()["weights"].write(np.arange(1), -weights(engine).numpy())
        engine.network.whitening.step(gathered(engine.network, random_batch(9)).dense)
    assert_close(run(graphed), run(eager), atol=1e-3)
    assert len(captures) == 2


@both_models
@pytest.mark.parametrize("kind", [CpuEngine, GraphedEngine, TunedEngine])
def test_at_a_usual_rate_the_weights_move_as_the_eager_steps_move_them(monkeypatch, name, kind):
    """The tuned engine is in bfloat16 here, as on a GPU."""
    options = replace(OPTIONS, learning_rate=0.01)
    eager, other = (engine(NETWORKS[name](), options) for engine in (GpuEngine, kind))
    if kind is TunedEngine:
        other.bfloat16 = True
    simulate_graphs(monkeypatch, other.network.tables() | other.adam.tables())
    minibatch, first = gathered(eager.network, random_batch(37)), weights(eager)
    slopes = np.random.default_rng(0).standard_normal((37, eager.network.outputs), np.float32)

    def changes(engine):
        """Of the weights, and of the logits that they give."""
        logits = []
        for _ in range(4):
            found, step = engine.forward([minibatch])
            logits.append(torch.tensor(found))
            step(slopes)
        return weights(engine) - first, logits[-1] - logits[0]

    found, expected = changes(other), changes(eager)
    gradient = eager.adam.tables()["moments"].values[0, 0].reshape(first.shape)
    clear = gradient.abs() > 1e-4  # the others move by rounding errors alone
    assert expected[0][clear].abs().median() > options.learning_rate
    tolerance = 0.25 if kind is TunedEngine else 0.01
    assert (found[0] - expected[0])[clear].norm() < tolerance * expected[0][clear].norm()
    assert (found[1] - expected[1]).norm() < tolerance * expected[1].norm()


@both_models
def test_a_tuned_step_reads_nothing_back_and_uses_no_host_memory_in_its_graphs(name):
    """A meta tensor has no values, so to wait for one or to size anything by one is an error."""
    meta = torch.device("meta")
    network = build_network(Settings(model=name, history=HISTORY, deep=OPTIONS), meta)
    engine, minibatch = TunedEngine(network, OPTIONS), gathered(network, random_batch(9))
    assert engine.launch([minibatch, minibatch]).shape == (18, network.outputs)
    engine.step(np.ones((9, network.outputs), np.float32))
    network.whitening.step(minibatch.dense)

    with Operations() as replayed:
        engine._replay_forward()
        engine._replay_update()
    assert replayed.devices() == {"meta"}


@both_models
def test_bfloat16_is_close_and_spares_the_logits(name):
    exact, rounded = (TunedEngine(NETWORKS[name](), OPTIONS) for _ in range(2))
    rounded.bfloat16 = True
    expected, found = run(exact), run(rounded)
    for result in ("logits 0", "gradient 0"):
        assert 0 < (found[result] - expected[result]).norm() < 0.1 * expected[result].norm()
    assert (found["logits 0"] != found["logits 0"].bfloat16()).any()


def test_dfn_compiles_as_one_graph():
    eager, tuned = (kind(random_dfn(), OPTIONS) for kind in (GpuEngine, TunedEngine))
    tuned.compiled = torch.compile(tuned.network, fullgraph=True, backend="eager")
    minibatches = [gathered(eager.network, random_batch(9))]
    assert_close(tuned.forward(minibatches)[0], eager.forward(minibatches)[0])


@pytest.mark.parametrize(
    ("device", "tuned", "expected"),
    [("meta", False, GraphedEngine), ("meta", True, TunedEngine), ("cpu", True, CpuEngine)],
)
def test_only_a_gpu_takes_the_graphs_so_that_workers_can_share_the_setting(
    monkeypatch, device, tuned, expected
):
    monkeypatch.setattr(registry, "resolve_device", torch.device)
    settings = Settings(model="wide-deep", deep=DeepOptions(tuned_cuda=tuned, counter_rows=64))
    assert type(build_model(settings, device)._engine) is expected


def test_a_capture_keeps_cudas_rules_and_returns_replays(monkeypatch):
    cuda, device, random = Cuda(), torch.device("cuda"), torch.Generator()
    monkeypatch.setattr(graphs, "torch", cuda.as_torch())
    monkeypatch.setattr(graphs, "_side_stream", cache(graphs._side_stream.__wrapped__))
    in_a_cycle = [MagicMock()]
    in_a_cycle[0].itself = in_a_cycle[0]
    weakref.finalize(in_a_cycle[0], cuda.destroy_graph)
    gc.collect()  # it is now too old for a collection that begins by itself

    def warm_up():
        cuda.launch("warm-up")
        in_a_cycle.clear()

    def work(name):
        gc.collect()  # as Python may at any moment
        cuda.launch(name, random)

    for _ in range(2):
        cuda.launch("eager")
        works = [partial(work, name) for name in ("forward", "update")]
        replay_forward, replay_update = graphs.capture(device, warm_up, *works, random=random)
    cuda.launch("eager")
    assert set(cuda.done) == {"eager", "warm-up", "destroyed"}
    assert len(cuda.streams) == 2
    assert cuda.pools[0] is cuda.pools[1]
    assert all(workspace.captured for workspace in cuda.workspaces)
    assert cuda.workspaces[0] is not cuda.workspaces[2]

    monkeypatch.setattr(cuda, "launch", None)  # a replay does not run the work's Python again
    replay_forward()
    replay_update()
    assert cuda.done[-2:] == ["forward", "update"]
