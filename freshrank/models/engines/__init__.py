"""The networks on a GPU: torch modules under autograd. All of it also runs on a CPU, for tests."""
