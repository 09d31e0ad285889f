"""A real Kafka broker on this machine, for trials and tests."""
