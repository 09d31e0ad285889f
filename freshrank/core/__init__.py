"""The core: batches in; state changes, examples and scores out. No Kafka and no clock."""
