"""`replay --compare`, `--baseline` and `--report`: contenders on one log, on equal terms."""
