"""Compiled building blocks: Numba's set-up, columns, tables of rows, a hash index, heaps, trees."""
