"""A factorisation of clicks against unclicks: the ranker's collaborative signal."""
