from benchmarks import closed_loop, sequences
from freshrank.config import load_settings


def test_dfn_beats_wide_deep_where_feedback_follows_the_sequences():
    results = sequences.compare(24_000, 0, ["wide-deep", "dfn"])
    truth, wide_deep, dfn = (figures[0] for figures in results.values())
    assert truth > dfn > wide_deep + 0.03


def test_the_closed_loop_counts_the_dislikes_that_it_withholds():
    settings = load_settings(model="ftrl", learned_retrieval=False)
    told, untold = (closed_loop.rates(settings, 10, 20, told=told) for told in (True, False))
    assert told.all() and untold.all() and (told != untold).any()
