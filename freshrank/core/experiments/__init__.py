"""Measures the feed and its arms: counts, tests between arms, and the trend."""
