"""UniRec (arXiv 2406.18470), which retrieves. `docs/retrieval.md` lists our departures from it.

The formulas rest on a third party's summary of the paper, whose full text was not available.
"""
