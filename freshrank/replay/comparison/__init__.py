"""`replay --compare` and `--report`: the models and their baselines on one log, on equal terms."""
