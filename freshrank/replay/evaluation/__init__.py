"""Off-policy evaluation: what a contender would have got, from a log with propensities."""
