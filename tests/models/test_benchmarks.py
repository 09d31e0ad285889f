from benchmarks import sequences


def test_dfn_beats_wide_deep_where_feedback_follows_the_sequences():
    results = sequences.compare(24_000, 0, ["wide-deep", "dfn"])
    truth, wide_deep, dfn = (figures[0] for figures in results.values())
    assert truth > dfn > wide_deep + 0.03
