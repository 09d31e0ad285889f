"""The graphs must compute what the plain engine does."""

import gc
import threading
import warnings
import weakref
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from benchmarks.gpu_rankers import Normalised
from freshrank.kernels.columns import take
from freshrank.models.engines import graphs
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.graphed import GraphedEngine
from tests.models.cuda import Cuda
from tests.models.graphs import Operations, simulate_graphs
from tests.models.networks import gathered, new_engine, outcomes, random_batch, random_engine, step

ROWS = 70
RANKERS = {
    "wide-deep": {"model": "wide-deep"},
    "dfn": {"model": "dfn"},
    "dfn, odd": {
        "model": "dfn",
        "dfn": {"size": 9, "heads": 3, "attention_units": 5, "clicks": False},
        "feedback": {"like": {}},
    },
    "BatchNorm": {"model": Normalised},
}
every_ranker = pytest.mark.parametrize("name", RANKERS)
both_models = pytest.mark.parametrize("name", ["wide-deep", "dfn"])
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def engine_of(name, kind, rate=1e-9, sizes=1):
    """At a usual rate, Adam would blow the rounding error of a gradient of 0 up to a whole step."""
    deep = {"minibatch": ROWS, "max_minibatch": sizes * ROWS, "learning_rate": rate}
    return random_engine(kind=kind, deep=deep, **RANKERS[name])


def simulated(monkeypatch, engine):
    trained = engine.adam.tables() | engine.reader.embeddings.tables()
    return simulate_graphs(monkeypatch, trained | {"buffers": engine.buffers.table})


def batches():
    """Users with no history; a short minibatch; one row; a few users' candidates; any rows."""
    newcomers, candidates = random_batch(ROWS, seed=4), random_batch(ROWS, seed=3)
    newcomers.views.history[:] = 0
    shared = candidates._replace(views=take(candidates.views, np.repeat([0, 1, 2], [40, 3, 27])))
    return [newcomers, random_batch(37, 1), random_batch(1, 2), shared, random_batch(ROWS, 5)]


def run(engine):
    """Train on each batch in turn. Return all that came of it."""
    results = {}
    for number, batch in enumerate(batches()):
        results[f"logits {number}"] = torch.tensor(step(engine, batch, number))
        results[f"gradient {number}"] = engine.adam.moments.values[0, 0].clone()
    embeddings = {name: one.values for name, one in engine.reader.embeddings.tables().items()}
    return results | embeddings | dict(engine.ranker.named_buffers())


@every_ranker
def test_padded_graphs_match_the_plain_engine_as_they_grow_and_after_a_load(monkeypatch, name):
    plain, graphed = (engine_of(name, kind) for kind in (Engine, GraphedEngine))
    captures = simulated(monkeypatch, graphed)
    assert_close(run(graphed), run(plain))
    assert (count := len(captures)) > 1

    for engine in (plain, graphed):
        engine.adam.weights.write(np.arange(1), -engine.adam.weights.host)
    assert_close(run(graphed), run(plain), atol=1e-3)
    assert len(captures) == count


@both_models
def test_grown_short_and_sampled_minibatches_step_as_far_in_the_graphs(monkeypatch, name):
    plain, graphed = (engine_of(name, kind, 1e-4, sizes=3) for kind in (Engine, GraphedEngine))
    simulated(monkeypatch, graphed)
    monkeypatch.setattr(graphs, "on_stream", None)  # no step may leave the graphs
    assert graphed.may_grow(2 * ROWS, 0, 1000) and not graphed.may_grow(3 * ROWS, 0, 1000)

    def moved(engine, rows, stands_for):
        before, given = engine.adam.weights.values.clone(), outcomes(engine, rows)
        given = given._replace(weights=stands_for * given.weights)
        engine.learn(gathered(engine, random_batch(rows)), given)
        return engine.adam.weights.values - before

    for case in (3 * ROWS, 1), (5, 1), (ROWS, 2), (2 * ROWS, 1):
        found, expected = moved(graphed, *case), moved(plain, *case)
        clear = plain.adam.moments.values[:, 0].abs() > 1e-4
        assert (found - expected)[clear].norm() < 0.02 * expected[clear].norm()


def test_logits_outlast_later_launches_and_a_new_capture(monkeypatch):
    plain, graphed = (engine_of("dfn", kind) for kind in (Engine, GraphedEngine))
    simulated(monkeypatch, graphed)
    found, expected = (
        engine.collect([engine.launch(gathered(engine, batch)) for batch in batches()])
        for engine in (graphed, plain)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("kind", [Engine, GraphedEngine])
def test_a_prediction_between_the_two_halves_of_a_step_does_not_spoil_it(monkeypatch, kind):
    direct, interrupted, batch = (
        engine_of("dfn", Engine),
        engine_of("dfn", kind),
        random_batch(ROWS),
    )
    simulated(monkeypatch, interrupted)
    step(direct, batch)
    minibatch = gathered(interrupted, batch)
    interrupted.predict(minibatch, to_learn=True)
    interrupted.predict(gathered(interrupted, random_batch(ROWS, seed=1)))
    interrupted.learn(minibatch, outcomes(interrupted, ROWS))
    assert_close(interrupted.adam.moments.values, direct.adam.moments.values)


@both_models
@pytest.mark.parametrize("bfloat16", [False, True])
def test_at_a_usual_rate_the_graphs_move_the_weights_as_the_plain_engine_does(
    monkeypatch, name, bfloat16
):
    plain, graphed = (engine_of(name, kind, rate=0.01) for kind in (Engine, GraphedEngine))
    graphed.bfloat16, first = bfloat16, plain.adam.weights.values.clone()
    simulated(monkeypatch, graphed)

    def changes(engine):
        """Of the weights, and of the logits that they give."""
        logits = [torch.tensor(step(engine, random_batch(ROWS))) for _ in range(4)]
        return engine.adam.weights.values - first, logits[-1] - logits[0], logits[0]

    found, expected = changes(graphed), changes(plain)
    clear = plain.adam.moments.values[:, 0].abs() > 1e-4  # the others move by rounding alone
    assert expected[0][clear].abs().median() > 0.01
    tolerance = 0.25 if bfloat16 else 0.01
    assert (found[0] - expected[0])[clear].norm() < tolerance * expected[0][clear].norm()
    assert (found[1] - expected[1]).norm() < tolerance * expected[1].norm()
    assert torch.allclose(found[2], expected[2], atol=1e-4) != bfloat16
    assert (found[2] != found[2].bfloat16()).any()  # the last layer keeps its precision


@every_ranker
def test_the_graphs_read_nothing_back_and_use_no_host_memory(monkeypatch, name):
    """A meta tensor has no values, so to wait for one or to size anything by one is an error."""
    monkeypatch.setattr("freshrank.models.nn.optimisers.adam", MagicMock())  # meta has none
    engine = new_engine(device=torch.device("meta"), deep={"minibatch": 9}, **RANKERS[name])
    assert type(engine) is GraphedEngine
    minibatch = gathered(engine, random_batch(9))
    engine.learn(minibatch, outcomes(engine, 9))
    with Operations() as replayed:
        for work in engine._captured[-3:]:
            work()
    assert replayed.devices() == {"meta"}


def test_dfn_compiles_as_one_graph():
    plain, tuned = (engine_of("dfn", kind) for kind in (Engine, GraphedEngine))
    tuned.compiled = torch.compile(tuned.ranker, fullgraph=True, backend="eager")
    assert_close(*(step(engine, random_batch(ROWS)) for engine in (tuned, plain)))


def test_a_ranker_that_cannot_be_captured_trains_without_graphs(monkeypatch, caplog):
    def refuse(device, warm_up, *works, stream):
        warm_up()
        raise graphs.UncapturableError("it waits")

    monkeypatch.setattr(graphs, "capture", refuse)
    plain, graphed = (engine_of("BatchNorm", kind) for kind in (Engine, GraphedEngine))
    assert_close(run(graphed), run(plain))
    assert caplog.messages == [
        "Normalised trains without CUDA graphs, and so more slowly: it waits"
    ]


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(graphs, "torch", cuda.as_torch())
    return cuda


def test_a_capture_keeps_cudas_rules_and_returns_replays(monkeypatch, cuda):
    device, random, in_a_cycle = torch.device("cuda"), torch.Generator(), [MagicMock()]
    in_a_cycle[0].itself = in_a_cycle[0]
    weakref.finalize(in_a_cycle[0], cuda.destroy_graph)

    def warm_up():
        cuda.launch("warm-up")
        in_a_cycle.clear()

    def work(name):
        gc.collect()  # as Python may at any moment
        cuda.launch(name, random)

    cuda.launch("eager")
    works = [partial(work, name) for name in ("forward", "update")]
    replay_forward, replay_update = graphs.capture(device, warm_up, *works, random=random)
    cuda.launch("eager")
    assert set(cuda.done) == {"eager", "warm-up", "destroyed"}
    assert cuda.pools[0] is cuda.pools[1]

    monkeypatch.setattr(cuda, "launch", None)  # a replay does not run the work's Python again
    replay_forward()
    replay_update()
    assert cuda.done[-2:] == ["forward", "update"]


def test_live_graphs_never_share_a_stream_though_torch_hands_out_the_same_ones(cuda):
    device, work = torch.device("cuda"), partial(cuda.launch, "work")
    kept = graphs.capture(device, work, work)
    others = [graphs.own_stream(device) for _ in range(31)]
    assert len({cuda.captured_on[0], *(stream.cuda_stream for stream in others)}) == 32
    with pytest.raises(graphs.UncapturableError, match="other models"):
        graphs.capture(device, work, work)
    kept.clear()
    graphs.capture(device, work, work)
    assert cuda.captured_on[1] == cuda.captured_on[0]


def test_work_that_waits_for_the_device_is_refused_before_any_capture(cuda):
    with warnings.catch_warnings(), pytest.raises(graphs.UncapturableError, match="waits"):
        warnings.simplefilter("ignore")
        graphs.capture(torch.device("cuda"), cuda.synchronise, cuda.synchronise)
    assert (cuda.pools, cuda.sync_debug_mode) == ([], 0)


def test_another_threads_wait_for_the_device_refuses_no_capture(cuda):
    def warm_up():
        cuda.launch("work")
        other = threading.Thread(target=cuda.synchronise)
        other.start()
        other.join()

    assert graphs.capture(torch.device("cuda"), warm_up, partial(cuda.launch, "work"))
