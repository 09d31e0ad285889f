"""The `recapture` case of `benchmarks.gpu`: graphs that are made and destroyed beside others.

Three models take turns in one process while their sequences grow, so that the rankers capture
again and again. Before each round a fourth is trained and left to the garbage collector, which runs
in the middle of each capture of a ranker. The memory that they free is then overwritten.
"""

import gc
from collections.abc import Iterator

import torch

from benchmarks.gpu_cases import (
    CPU,
    FLOAT32,
    Outcome,
    Ranking,
    Retriever,
    changes_from,
    ranker_weights,
    unirec_weights,
)
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.unirec import engines

_FULLNESS = (0, 0.1, 0.2, 0.5, 1)
_LEAST_CAPTURES = 10  # of forward passes, by the two rankers


def check(device: torch.device) -> Iterator[list[str]]:
    captures = 0

    def collect_if_capturing(*_: object) -> None:
        nonlocal captures
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            captures += 1
            gc.collect()

    def train(
        ranking: type[Engine], retrieving: type[engines.Engine], where: torch.device
    ) -> dict[str, Outcome]:
        cases, retriever = [Ranking("wide-deep"), Ranking("dfn")], Retriever()
        rankers = [(case, *case.build(ranking, where)) for case in cases]
        unirec = retriever.without_draws(retrieving, where)
        for _, _, engine in rankers:
            engine.ranker.register_forward_hook(collect_if_capturing)

        def take_turns() -> None:
            for seed, full in enumerate(_FULLNESS):
                _leave_garbage(ranking, where)
                for case, model, _ in rankers:
                    case.learn(model, 2, seed, full, capped=0.3)()
                    model.flush()  # a minibatch that is not full
                    _overwrite_free_memory(where)
                unirec.learn(retriever.clicks(1, seed))

        weights = [table for *_, engine in rankers for table in ranker_weights(engine)]
        changes = changes_from(take_turns, *weights, *unirec_weights(unirec))
        return {
            case.model: case.outcome(model, engine, changes[2 * at : 2 * at + 2])
            for at, (case, model, engine) in enumerate(rankers)
        } | {"unirec": retriever.outcome(unirec, changes[-2:])}

    expected = train(Engine, engines.Engine, CPU)
    gc.disable()  # or the garbage might be gone before a capture
    try:
        found = train(GraphedEngine, engines.GraphedEngine, device)
    finally:
        gc.enable()
    assert device == CPU or captures >= _LEAST_CAPTURES, f"only {captures} captures were made"
    for name, outcome in found.items():
        yield ["", f"{name}, graphs", "", "", *outcome.check(expected[name], FLOAT32)]


def _leave_garbage(kind: type[Engine], device: torch.device) -> None:
    case = Ranking("wide-deep")
    model, _ = case.build(kind, device)
    case.learn(model, 1, seed=0)()
    cycle: list[object] = [model]
    cycle.append(cycle)


def _overwrite_free_memory(device: torch.device) -> None:
    """A graph that still reads what was freed then fails, or computes with NaN."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.full((1 << 26,), torch.nan, device=device)
