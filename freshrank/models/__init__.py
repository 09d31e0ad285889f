"""The learning models. They import only torch, numpy and numba."""
