"""The neural rankers: the class that they all extend, the built-in ones, and how one is built."""
