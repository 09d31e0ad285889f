"""Runs a ranker and its optimisers: one operation at a time, or on a GPU as CUDA graphs."""
