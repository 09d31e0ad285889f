"""The catalogue, and each item's counts and co-clicks."""
