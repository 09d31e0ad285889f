from contextlib import contextmanager

import pytest

from benchmarks import closed_loop, sequences
from freshrank.config import load_settings
from freshrank.demo import loop


def test_dfn_beats_wide_deep_where_feedback_follows_the_sequences():
    results = sequences.compare(24_000, 0, ["wide-deep", "dfn"])
    truth, wide_deep, dfn = (figures[0] for figures in results.values())
    assert truth > dfn > wide_deep + 0.03


@pytest.mark.parametrize("told", [True, False])
def test_the_closed_loop_counts_the_dislikes_that_it_withholds(monkeypatch, told):
    rounds, learned = [], []

    def play(*arguments):
        rounds.extend(loop.play(*arguments))
        return rounds

    @contextmanager
    def in_process(settings):
        with loop.in_process(settings) as service:
            yield service
            service.engine.drain()
            learned.append(service.engine.trainer.tally.learned)

    monkeypatch.setattr(closed_loop, "play", play)
    monkeypatch.setattr(closed_loop, "in_process", in_process)
    settings = load_settings(model="ftrl", learned_retrieval=False)
    found = closed_loop.rates(settings, 10, 20, told=told)

    shown, clicks, dislikes = map(sum, zip(*rounds[5:], strict=True))
    assert clicks > dislikes > 0
    assert found.tolist() == [clicks / shown, dislikes / shown]
    _, clicks, dislikes = map(sum, zip(*rounds, strict=True))
    assert (learned[0].clicks, learned[0].dislikes) == (clicks, dislikes if told else 0)
